import { quoteValue } from '../../../common/errors.ts';
import type { WorkBudget } from '../work-budget.ts';
import { type ContextFreeGrammar, type Expression, GrammarError } from './expression.ts';

const MAX_GROUP_DEPTH = 200;
const MAX_CODE_POINT = 0x10ffff;
const OPERATOR_BOUNDS: Record<string, [number, number]> = { '?': [0, 1], '*': [0, Infinity], '+': [1, Infinity] };
const CONTROL_ESCAPES: Record<string, string> = { n: '\n', r: '\r', t: '\t', f: '\f' };

export const ESCAPE_PATTERN = /\\(?:x\p{AHex}{2}|u\p{AHex}{4}|U\p{AHex}{8}|.)/gsu;

/** Parses what GBNF and Lark have in common: alternatives, sequences, groups and repetition. */
export abstract class RuleParser {
  protected readonly rules = new Map<string, Expression>();
  /** The line of the last token that was read or tested for. */
  line = 1;
  private readonly text: string;
  private readonly skipPattern: RegExp;
  private readonly budget: WorkBudget;
  private position = 0;
  private groupDepth = 0;

  /** `skipPattern` matches whitespace or one comment. It is sticky, like all patterns that the methods take. */
  constructor(text: string, skipPattern: RegExp, budget: WorkBudget) {
    this.text = text;
    this.skipPattern = skipPattern;
    this.budget = budget;
  }

  abstract parseGrammar(): ContextFreeGrammar;
  protected abstract parseAtom(): Expression;
  protected abstract isAtStatement(): boolean;

  protected peekToken(pattern: RegExp): RegExpExecArray | null {
    for (let skipped = this.match(this.skipPattern); skipped; skipped = this.match(this.skipPattern)) {
      this.advancePosition(skipped[0]);
    }
    return this.match(pattern);
  }

  protected readToken(pattern: RegExp): RegExpExecArray | null {
    const match = this.peekToken(pattern);
    if (match) this.advancePosition(match[0]);
    return match;
  }

  protected isAtEnd(): boolean {
    return this.peekToken(/$/y) !== null;
  }

  protected throwExpected(expected: string): never {
    const found = this.isAtEnd() ? 'the end of the grammar' : quoteValue(this.peekToken(/.{0,30}/uy)![0]);
    throw new GrammarError(this.line, `expected ${expected}, but found ${found}`);
  }

  protected parseChoice(): Expression {
    const members = [this.parseSequence()];
    while (this.readToken(/\|/y)) members.push(this.parseSequence());
    return members.length === 1 ? members[0]! : { kind: 'choice', members, line: members[0]!.line };
  }

  protected parseSequence(): Expression {
    const { line } = this;
    const members: Expression[] = [];
    while (!this.peekToken(/[|)\]]|->|$/y) && !this.isAtStatement()) members.push(this.parseRepeat());
    return members.length === 1 ? members[0]! : { kind: 'sequence', members, line };
  }

  /** Parses what follows an opening bracket. */
  protected parseGroup(closingBracket: ')' | ']'): Expression {
    const { line } = this;
    if (++this.groupDepth > MAX_GROUP_DEPTH) throw new GrammarError(line, `groups nest over ${MAX_GROUP_DEPTH} deep`);
    const body = this.parseChoice();
    this.groupDepth--;
    if (this.readToken(closingBracket === ')' ? /\)/y : /\]/y)) return body;
    return this.throwExpected(`'${closingBracket}' to close the group of line ${line}`);
  }

  /** Reads a repetition operator, if one is next. */
  protected readBounds(): [min: number, max: number] | undefined {
    const [, operator, min, comma, max] = this.readToken(/([?*+])|\{\s*(?=[\d,])(\d*)\s*(?:(,)\s*(\d*)\s*)?\}/y) ?? [];
    if (min === undefined) return operator ? OPERATOR_BOUNDS[operator] : undefined;
    return [Number(min), Number(comma ? max || Infinity : min)];
  }

  /** Decodes a match of `ESCAPE_PATTERN`. Returns undefined unless it is a code point or a control character. */
  protected decodeEscape(sequence: string): string | undefined {
    if (sequence.length <= 3) return CONTROL_ESCAPES[sequence[1]!];
    const codePoint = Number.parseInt(sequence.slice(2), 16);
    if (codePoint > MAX_CODE_POINT) throw new GrammarError(this.line, `${sequence} is not a Unicode code point`);
    return String.fromCodePoint(codePoint);
  }

  protected getStartRule(name: string): Expression {
    const rule = this.rules.get(name);
    if (!rule) throw new GrammarError(1, `the grammar has no rule '${name}', at which the output starts`);
    return { kind: 'reference', name, line: rule.line };
  }

  private parseRepeat(): Expression {
    let body = this.parseAtom();
    while (!this.isAtStatement()) {
      const bounds = this.readBounds();
      if (!bounds) break;
      const [min, max] = bounds;
      if (min > max) throw new GrammarError(this.line, `a repetition's minimum ${min} exceeds its maximum ${max}`);
      body = { kind: 'repeat', body, min, max, line: body.line };
    }
    return body;
  }

  private match(pattern: RegExp): RegExpExecArray | null {
    pattern.lastIndex = this.position;
    return pattern.exec(this.text);
  }

  private advancePosition(token: string): void {
    this.budget.consume(10);
    this.position += token.length;
    this.line += token.match(/\r\n?|\n/g)?.length ?? 0;
  }
}
