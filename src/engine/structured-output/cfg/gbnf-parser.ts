import { quoteValue } from '../../../common/errors.ts';
import type { WorkBudget } from '../work-budget.ts';
import { type ContextFreeGrammar, type Expression, GrammarError } from './expression.ts';
import { ESCAPE_PATTERN, RuleParser } from './rule-parser.ts';

const RULE_HEAD = /([\w-]+)\s*::=/y;
const CLASS_CHAR = `${ESCAPE_PATTERN.source}|.`;
/** An escape that stands for a set, or a character and the optional end of its range. */
const CLASS_MEMBER = new RegExp(String.raw`(\\[dDsSwW]|\\[pP]\{[\w=]+\})|(${CLASS_CHAR})(?:-(${CLASS_CHAR}))?`, 'gsu');

/** Parses llama.cpp's GBNF. As in XGrammar, a name may have underscores and a rule may continue on the next line. */
export class GbnfParser extends RuleParser {
  constructor(text: string, budget: WorkBudget) {
    super(text, /\s+|#[^\r\n]*/y, budget);
  }

  parseGrammar(): ContextFreeGrammar {
    while (!this.isAtEnd()) {
      const [, name] = this.readToken(RULE_HEAD) ?? this.throwExpected("a rule such as 'root ::= …'");
      const { line } = this;
      // llama.cpp too keeps the last of several definitions.
      this.rules.set(name!, { kind: 'sequence', members: [this.parseChoice()], line });
    }
    return { start: this.getStartRule('root'), rules: this.rules };
  }

  protected isAtStatement(): boolean {
    return this.peekToken(RULE_HEAD) !== null;
  }

  protected parseAtom(): Expression {
    const { line } = this;
    const name = this.readToken(/[\w-]+/y)?.[0];
    if (name) return { kind: 'reference', name, line };
    const literal = this.readToken(/"((?:[^"\\]|\\.)*)"/sy)?.[1];
    if (literal !== undefined) return { kind: 'text', text: this.decodeText(literal), line };
    const [, negation, members] = this.readToken(/\[(\^?)((?:[^\]\\]|\\.)*)\]/sy) ?? [];
    if (members !== undefined) return { kind: 'class', source: `[${negation}${this.translateClass(members)}]`, line };
    if (this.readToken(/\./y)) return { kind: 'class', source: '[^]', line };
    if (this.readToken(/\(/y)) return this.parseGroup(')');
    const token = this.peekToken(/!?<[^>\s]*>/y)?.[0];
    if (token) throw new GrammarError(line, `the token reference ${quoteValue(token)} is not supported`);
    if (this.peekToken(/["[]/y)) throw new GrammarError(line, 'a string or a character class is not closed');
    return this.throwExpected('a rule name, a string, a character class or a group');
  }

  private decodeText(text: string): string {
    return text.replace(ESCAPE_PATTERN, (sequence) => {
      const char = this.decodeEscape(sequence);
      if (char !== undefined || /\\[^a-z\d]/i.test(sequence)) return char ?? sequence.slice(1);
      throw new GrammarError(this.line, `the escape sequence ${sequence} is unknown or incomplete`);
    });
  }

  private translateClass(members: string): string {
    const getCodePoint = (char: string) => this.decodeText(char).codePointAt(0)!;
    return members.replace(CLASS_MEMBER, (member, set: string | undefined, first: string, last = first) => {
      if (set) return set;
      const [start, end] = [getCodePoint(first), getCodePoint(last)];
      if (start > end) throw new GrammarError(this.line, `the range ${quoteValue(member)} is in descending order`);
      return `\\u{${start.toString(16)}}-\\u{${end.toString(16)}}`;
    });
  }
}
