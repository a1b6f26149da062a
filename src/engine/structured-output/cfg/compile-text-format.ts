import { RequestError } from '../../../common/errors.ts';
import type { TextFormat } from '../grammar-source.ts';
import type { Dfa } from '../regex/dfa.ts';
import { PatternCompiler } from '../regex/pattern-compiler.ts';
import { BudgetExceededError, MAX_COMPILE_UNITS, WorkBudget } from '../work-budget.ts';
import { type ContextFreeGrammar, type Expression, GrammarError } from './expression.ts';
import { GbnfParser } from './gbnf-parser.ts';
import { GrammarAutomaton } from './grammar-automaton.ts';
import { LarkParser } from './lark-parser.ts';
import { RuleNetwork } from './rule-network.ts';

const GBNF_RULE = /^[ \t\ufeff]*[\w-]+\s*::=/m;
const LARK_STATEMENT = /^[ \t\ufeff]*(?:%|[?!]{0,2}[\w.-]+[ \t]*:(?!:))/m;
const MAX_DFA_UNITS = 2_000_000;
const MAX_REASON_LENGTH = 200;

/** Throws a RequestError that names the line and the cause if `format` is malformed, unsatisfiable or too complex. */
export function compileTextFormat(
  format: TextFormat,
  tenant: string,
  budget = new WorkBudget(MAX_COMPILE_UNITS),
): GrammarAutomaton {
  let progress = { line: 1 };
  try {
    const parser = createParser(format, budget);
    progress = parser;
    const network = new RuleNetwork(parser.parseGrammar(), new PatternCompiler(budget, tenant), budget);
    progress = network;
    network.build();
    progress = { line: network.lines[network.start]! };
    return new GrammarAutomaton(network, budget);
  } catch (error) {
    throw createFormatError(format, error instanceof GrammarError ? error.line : progress.line, describeError(error));
  }
}

/** Returns undefined if `format` is invalid, or if its DFA is infinite or too large. */
export function compileTextFormatDfa(format: TextFormat, tenant: string, parentBudget: WorkBudget): Dfa | undefined {
  const budget = new WorkBudget(MAX_DFA_UNITS, parentBudget);
  try {
    return compileTextFormat(format, tenant, budget).buildDfa(budget);
  } catch (error) {
    if (error instanceof RequestError || error instanceof BudgetExceededError) return undefined;
    throw error;
  }
}

export function createFormatError({ syntax, field }: TextFormat, line: number, reason: string): RequestError {
  const location = syntax === 'choice' || syntax === 'regex' ? '' : ` at line ${line}`;
  return new RequestError('invalid_request', `In '${field}'${location}, ${reason}.`, field);
}

function createParser({ syntax, definition }: TextFormat, budget: WorkBudget) {
  if (syntax === 'regex') return wrapExpression({ kind: 'pattern', source: definition, line: 1 });
  if (syntax === 'choice') {
    const members = (JSON.parse(definition) as string[]).map((text) => ({ kind: 'text', text, line: 1 }) as const);
    return wrapExpression({ kind: 'choice', members, line: 1 });
  }
  const isLark = syntax === 'lark' || (!GBNF_RULE.test(definition) && LARK_STATEMENT.test(definition));
  return new (isLark ? LarkParser : GbnfParser)(definition, budget);
}

function wrapExpression(start: Expression): { line: number; parseGrammar(): ContextFreeGrammar } {
  return { line: start.line, parseGrammar: () => ({ start, rules: new Map() }) };
}

/** Rethrows an error that the grammar's text did not cause. */
function describeError(error: unknown): string {
  if (error instanceof GrammarError) return error.message;
  // The message quotes the entire pattern before its last colon.
  if (error instanceof SyntaxError)
    return `the regular expression is invalid: ${error.message.split(': ').at(-1)!.slice(0, MAX_REASON_LENGTH)}`;
  // A RangeError is a stack overflow.
  if (!(error instanceof BudgetExceededError || error instanceof RangeError)) throw error;
  return 'the compile budget is exceeded. Use smaller repeat counts, or fewer patterns or alternatives';
}
