import { quoteValue } from '../../../common/errors.ts';
import type { WorkBudget } from '../work-budget.ts';
import { type ContextFreeGrammar, type Expression, GrammarError } from './expression.ts';
import { COMMON_TERMINALS } from './lark-terminals.ts';
import { ESCAPE_PATTERN, RuleParser } from './rule-parser.ts';

/** The prefixes and the priority affect only the parse tree. */
const RULE_HEAD = /[?!]{0,2}([A-Za-z_][\w-]*)(?:\.-?\d+)?[ \t]*:/y;
const NAME = /[A-Za-z_](?:\w|-(?!>))*/y;
const STRING = /"((?:[^"\\\n]|\\.)*)"(i\b)?/y;
const IGNORE_RULE = '%ignore';

const isTerminalName = (name: string) => /^_*[A-Z]/.test(name);

/** Parses Lark's notation. There is no lexer: a terminal may match any text of its language, not only the longest. */
export class LarkParser extends RuleParser {
  private readonly ignored: Expression[] = [];

  constructor(text: string, budget: WorkBudget) {
    super(text, /\s+|(?:#|\/\/)[^\r\n]*|\\(?=[ \t]*\r?\n)/y, budget);
  }

  parseGrammar(): ContextFreeGrammar {
    while (!this.isAtEnd()) this.parseStatement();
    const { rules, ignored } = this;
    const start = this.getStartRule('start');
    if (ignored.length === 0) return { start, rules };
    for (const [name, rule] of rules) if (!isTerminalName(name)) rules.set(name, allowIgnoredText(rule));
    const { line } = ignored[0]!;
    const body: Expression = { kind: 'choice', members: ignored, line };
    rules.set(IGNORE_RULE, { kind: 'repeat', body, min: 0, max: Infinity, line });
    const members: Expression[] = [{ kind: 'reference', name: IGNORE_RULE, line }, start];
    return { start: { kind: 'sequence', members, line: start.line }, rules };
  }

  protected isAtStatement(): boolean {
    return (this.peekToken(RULE_HEAD) ?? this.peekToken(/%/y)) !== null;
  }

  protected override parseSequence(): Expression {
    const sequence = super.parseSequence();
    // An alias only names a node of the parse tree.
    this.readToken(/->[ \t]*\w+/y);
    return sequence;
  }

  protected override readBounds(): [min: number, max: number] | undefined {
    const [, min, max = min] = this.readToken(/~\s*(\d+)(?:\s*\.\.\s*(\d+))?/y) ?? [];
    return min === undefined ? super.readBounds() : [Number(min), Number(max)];
  }

  protected parseAtom(): Expression {
    const { line } = this;
    const name = this.readToken(NAME)?.[0];
    if (name) return { kind: 'reference', name, line };
    if (this.peekToken(STRING)) return this.parseString();
    const [, source, flags = ''] = this.readToken(/\/((?:[^/\\\n]|\\.)+)\/([imslux]*)/y) ?? [];
    if (flags.includes('x')) throw new GrammarError(line, "the regular expression flag 'x' is not supported");
    const modifiers = flags.replace(/[lu]/g, '');
    if (source) return { kind: 'pattern', source: modifiers ? `(?${modifiers})${source}` : source, line };
    if (this.readToken(/\(/y)) return this.parseGroup(')');
    if (this.readToken(/\[/y)) return { kind: 'repeat', body: this.parseGroup(']'), min: 0, max: 1, line };
    if (this.peekToken(/["/]/y)) throw new GrammarError(line, 'a string or a regular expression is not closed');
    return this.throwExpected('a name, a string, a regular expression or a group');
  }

  private parseStatement(): void {
    if (this.readToken(/%ignore\b/y)) this.ignored.push(this.parseChoice());
    else if (this.readToken(/%import\b/y)) this.parseImport();
    // llama.cpp requires this header on a Lark grammar.
    else if (!this.readToken(/%llguidance\s*\{\s*\}/y)) {
      const directive = this.peekToken(/%\w*/y)?.[0];
      if (directive) throw new GrammarError(this.line, `the directive ${quoteValue(directive)} is not supported`);
      const [, name] = this.readToken(RULE_HEAD) ?? this.throwExpected("a rule such as 'start: …'");
      const { line } = this;
      this.defineRule(name!, { kind: 'sequence', members: [this.parseChoice()], line });
    }
  }

  private parseImport(): void {
    const { line } = this;
    const [, name, alias, list] =
      this.readToken(/common(?:\.(\w+)(?:[ \t]*->[ \t]*(\w+))?|[ \t]*\(([\w\s,]+)\))/y) ??
      this.throwExpected("an import from 'common', such as 'common.INT'");
    for (const importedName of name ? [name] : (list!.match(/\w+/g) ?? [])) {
      const source = COMMON_TERMINALS.get(importedName);
      if (!source) throw new GrammarError(line, `'common' has no terminal ${quoteValue(importedName)}`);
      this.defineRule(alias ?? importedName, { kind: 'pattern', source, line });
    }
  }

  private defineRule(name: string, rule: Expression): void {
    if (this.rules.has(name)) throw new GrammarError(rule.line, `the rule ${quoteValue(name)} is defined twice`);
    this.rules.set(name, rule);
  }

  /** Parses a string, or a range such as `"a".."z"`. */
  private parseString(): Expression {
    const { line } = this;
    const [, literal, ignoresCase] = this.readToken(STRING)!;
    const text = this.decodeText(literal!);
    if (ignoresCase) return { kind: 'pattern', source: `(?i:${RegExp.escape(text)})`, line };
    if (!this.readToken(/\.\./y)) return { kind: 'text', text, line };
    const last = this.decodeText((this.readToken(STRING) ?? this.throwExpected("a string after '..'"))[1]!);
    if ([...text].length !== 1 || [...last].length !== 1)
      throw new GrammarError(line, 'each end of a range must be one character');
    return { kind: 'class', source: `[${RegExp.escape(text)}-${RegExp.escape(last)}]`, line };
  }

  /** As in Python, an unknown escape sequence keeps its backslash. */
  private decodeText(text: string): string {
    return text.replace(
      ESCAPE_PATTERN,
      (sequence) => this.decodeEscape(sequence) ?? sequence.replace(/\\(["\\])/, '$1'),
    );
  }
}

/** Allows the text of `%ignore` after each terminal. */
function allowIgnoredText(expression: Expression): Expression {
  if ('members' in expression) return { ...expression, members: expression.members.map(allowIgnoredText) };
  if (expression.kind === 'repeat') return { ...expression, body: allowIgnoredText(expression.body) };
  if (expression.kind === 'reference' && !isTerminalName(expression.name)) return expression;
  const { line } = expression;
  return { kind: 'sequence', members: [expression, { kind: 'reference', name: IGNORE_RULE, line }], line };
}
