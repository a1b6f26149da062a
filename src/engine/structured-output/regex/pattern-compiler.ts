import { type AST, RegExpParser } from '@eslint-community/regexpp';
import { LRUCache } from 'lru-cache';
import { normalizePattern } from '../pattern-syntax.ts';
import { FORMAT_PATTERNS, MAX_HOSTNAME_LENGTH } from '../string-formats.ts';
import { WorkBudget } from '../work-budget.ts';
import { type CharElement, type CharSet, CharSetReader, NON_LINE_FEED_CHARS } from './char-sets.ts';
import { ANY_TEXT, buildDfa, type Dfa, intersectDfas } from './dfa.ts';
import { type Branches, PatternGraph } from './pattern-graph.ts';
import { SubsetAutomaton } from './subset-automaton.ts';

/** The strings that `dfa` accepts and whose length in code points is within the bounds. */
export interface PatternLanguage {
  readonly dfa: Dfa;
  readonly minLength: number;
  readonly maxLength: number;
  /** False if this is a superset of what the pattern matches. */
  readonly isExact: boolean;
}

/** Less than a request's budget, so that one pattern that a non-strict tool drops leaves some for the other tools. */
const MAX_UNITS_PER_PATTERN = 7_000_000;
const formatLanguages = new LRUCache<string, PatternLanguage>({ max: 256 });

/** Compiles each distinct pattern of a request once. */
export class PatternCompiler {
  private readonly languages = new Map<string, PatternLanguage>();
  private readonly charSets: CharSetReader;
  private readonly tenant: string;
  private readonly budget: WorkBudget;

  constructor(budget: WorkBudget, tenant: string) {
    this.charSets = new CharSetReader(tenant);
    this.tenant = tenant;
    this.budget = budget;
  }

  /** Throws a SyntaxError or a BudgetExceededError. */
  compile(pattern: string): PatternLanguage {
    return this.languages.getOrInsertComputed(pattern, () => {
      const budget = new WorkBudget(MAX_UNITS_PER_PATTERN, this.budget);
      return this.build(parsePattern(pattern, budget), budget);
    });
  }

  /** Like `compile`, for a pattern that must match the entire text. As in Python and Rust, `.` excludes only `\n`. */
  compileFullMatch(pattern: string): PatternLanguage {
    const { alternatives, raw } = parsePattern(pattern, this.budget);
    const { elements } = alternatives[0]!;
    // One alternative gets no group and no second anchor, which would hide its length bounds.
    const anchored =
      alternatives.length > 1
        ? `^(?:${raw})$`
        : `${elements[0]?.raw === '^' ? '' : '^'}${raw}${elements.at(-1)?.raw === '$' ? '' : '$'}`;
    return this.build(parsePattern(anchored, this.budget), this.budget, NON_LINE_FEED_CHARS);
  }

  /** `source` is one character class. */
  compileClass(source: string): CharSet {
    const [element] = parsePattern(source, this.budget).alternatives[0]!.elements;
    return this.charSets.read(element as CharElement, false, this.budget);
  }

  /** Undefined for a format that is only an annotation. */
  compileFormat(format: string): PatternLanguage | undefined {
    const pattern = FORMAT_PATTERNS.get(format);
    if (pattern === undefined) return undefined;
    const key = `${this.tenant}\0${format}`;
    let language = formatLanguages.get(key);
    if (language) return language;
    language = new PatternCompiler(new WorkBudget(Infinity), this.tenant).compile(pattern);
    if (format === 'hostname') language = { ...language, maxLength: MAX_HOSTNAME_LENGTH };
    formatLanguages.set(key, language);
    return language;
  }

  private build(tree: AST.Pattern, budget: WorkBudget, dotChars?: CharSet): PatternLanguage {
    const language = { dfa: ANY_TEXT, minLength: 0, maxLength: Infinity, isExact: true };
    for (const branches of splitConjuncts(tree)) {
      const { minLength, maxLength } = extractLengthBounds(branches);
      const graph = new PatternGraph(branches, this.charSets, budget, dotChars);
      language.dfa = intersectDfas(language.dfa, buildDfa(new SubsetAutomaton(graph, budget), budget), budget);
      language.minLength = Math.max(language.minLength, minLength);
      language.maxLength = Math.min(language.maxLength, maxLength);
      language.isExact &&= graph.isExact;
    }
    return language;
  }
}

function parsePattern(pattern: string, budget: WorkBudget): AST.Pattern {
  budget.consume(20 * pattern.length);
  // The runtime builds a Unicode property's set each time that it parses one.
  budget.consume(10_000 * (pattern.match(/\\p\{/gi)?.length ?? 0));
  const source = normalizePattern(pattern);
  return new RegExpParser().parsePattern(source, 0, source.length, { unicode: true });
}

/** Splits `^(?=a)(?!b)c` into `^a`, `^(?!b)` and `^c`: a product of automata is cheaper than one subset construction. */
function splitConjuncts(pattern: AST.Pattern): Branches[] {
  const [start, ...elements] = pattern.alternatives[0]!.elements;
  if (pattern.alternatives.length > 1 || start?.raw !== '^') return [pattern];
  const prependAnchor = (rest: readonly AST.Element[]) => ({ elements: [start, ...rest] });
  const conjuncts: Branches[] = [];
  for (const element of elements) {
    if (element.type !== 'Assertion' || element.kind !== 'lookahead') break;
    const alternatives = element.negate
      ? [prependAnchor([element])]
      : element.alternatives.map((alternative) => prependAnchor(alternative.elements));
    conjuncts.push({ alternatives });
  }
  return [...conjuncts, { alternatives: [prependAnchor(elements.slice(conjuncts.length))] }];
}

/** Rewrites `^ab[c-z]{m,n}$` to `^ab[c-z]*$` and returns the lengths, which cost no states however large they are. */
function extractLengthBounds({ alternatives }: Branches): { minLength: number; maxLength: number } {
  const { elements } = alternatives[0]!;
  const isAnchored = alternatives.length === 1 && elements[0]?.raw === '^' && elements.at(-1)!.raw === '$';
  const [repeat, ...others] = elements.slice(1, -1).filter((element) => !isChar(element));
  if (!isAnchored || others.length > 0 || repeat?.type !== 'Quantifier' || !isChar(repeat.element)) {
    return { minLength: 0, maxLength: Infinity };
  }
  const fixedCount = elements.length - 3;
  const lengths = { minLength: fixedCount + repeat.min, maxLength: fixedCount + repeat.max };
  Object.assign(repeat, { min: 0, max: Infinity });
  return lengths;
}

function isChar({ type }: AST.Element): boolean {
  return type === 'Character' || type === 'CharacterClass' || type === 'CharacterSet';
}
