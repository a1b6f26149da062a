import type { AST } from '@eslint-community/regexpp';
import { LRUCache } from 'lru-cache';
import type { WorkBudget } from '../work-budget.ts';

/** Ascending code points at which membership toggles: `[48, 58]` is the digits. */
export type CharSet = readonly number[];
export type CharElement = AST.Character | AST.CharacterClass | AST.CharacterSet | AST.ExpressionCharacterClass;

export const CODE_POINT_COUNT = 0x110000;
export const SURROGATES = [0xd800, 0xe000] as const;
export const ALL_CHARS: CharSet = [0, CODE_POINT_COUNT];
export const NON_NEWLINE_CHARS: CharSet = [0, 0x0a, 0x0b, 0x0d, 0x0e, 0x2028, 0x202a, CODE_POINT_COUNT];
export const NON_LINE_FEED_CHARS: CharSet = [0, 0x0a, 0x0b, CODE_POINT_COUNT];
export const WORD_CHARS: CharSet = [0x30, 0x3a, 0x41, 0x5b, 0x5f, 0x60, 0x61, 0x7b];
const DIGITS: CharSet = [0x30, 0x3a];
const CASED_CLASS = String.raw`[\p{Cased}\p{Changes_When_Casemapped}]`;
const SCAN_UNITS = 100_000;

const scannedSets = new LRUCache<string, CharSet>({ max: 512 });
/** Every code point in order, as the text before the surrogates and the text after them. */
let unicodeTexts: readonly string[] | undefined;
let casedText: string | undefined;

/** The number of `values` that are at most `target`. */
export function findUpperBound(values: readonly number[], target: number): number {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (values[middle]! <= target) low = middle + 1;
    else high = middle;
  }
  return low;
}

export function hasChar(set: CharSet, codePoint: number): boolean {
  return findUpperBound(set, codePoint) % 2 === 1;
}

/** Converts the character elements of patterns to sets. */
export class CharSetReader {
  private readonly chargedSources = new Set<string>();
  private readonly tenant: string;

  constructor(tenant: string) {
    this.tenant = tenant;
  }

  read(element: CharElement | AST.CharacterClassElement, ignoresCase: boolean, budget: WorkBudget): CharSet {
    if (ignoresCase) return this.readIgnoringCase(element, budget);
    if (element.type === 'Character') return [element.value, element.value + 1];
    if (element.type === 'CharacterClassRange') return [element.min.value, element.max.value + 1];
    if (element.type === 'CharacterClass') {
      const members = element.elements.map((member) => {
        const set = this.read(member, false, budget);
        budget.consume(4 * set.length);
        return set;
      });
      return element.negate ? complementCharSet(computeCharSetUnion(members)) : computeCharSetUnion(members);
    }
    if (element.type === 'CharacterSet' && (element.kind === 'digit' || element.kind === 'word')) {
      const set = element.kind === 'digit' ? DIGITS : WORD_CHARS;
      return element.negate ? complementCharSet(set) : set;
    }
    return this.scan(element.raw, budget);
  }

  /** Case folding changes the membership of cased characters only, so only those are tested. */
  private readIgnoringCase(element: CharElement | AST.CharacterClassElement, budget: WorkBudget): CharSet {
    const cased = this.scan(CASED_CLASS, budget);
    casedText ??= cased
      .map((start, index) => (index % 2 === 0 ? joinCodePoints(start, cased[index + 1]!) : ''))
      .join('');
    const source = element.type === 'Character' ? `\\u{${element.value.toString(16)}}` : element.raw;
    budget.consume(element.type === 'Character' ? 4 * cased.length : SCAN_UNITS / 2);
    const matches = [...casedText.matchAll(new RegExp(source, 'giu'))].map(([char]) => char.codePointAt(0)!);
    const uncased = complementCharSet(
      computeCharSetUnion([complementCharSet(this.read(element, false, budget)), cased]),
    );
    return computeCharSetUnion([uncased, ...matches.map((codePoint) => [codePoint, codePoint + 1])]);
  }

  /** Runs the runtime's own matcher over all code points, so that the Unicode version is the validator's. */
  private scan(source: string, budget: WorkBudget): CharSet {
    if (!this.chargedSources.has(source)) budget.consume(SCAN_UNITS);
    this.chargedSources.add(source);
    const key = `${this.tenant}\0${source}`;
    let set = scannedSets.get(key);
    if (set) return set;
    unicodeTexts ??= [joinCodePoints(0, SURROGATES[0]), joinCodePoints(SURROGATES[1], CODE_POINT_COUNT)];
    const runs = unicodeTexts.flatMap((text) => [...text.matchAll(new RegExp(`${source}{1,4096}`, 'gu'))]);
    set = computeCharSetUnion(
      runs.map(([run]) => [run.codePointAt(0)!, [...run.slice(-2)].at(-1)!.codePointAt(0)! + 1]),
    );
    scannedSets.set(key, set);
    return set;
  }
}

function joinCodePoints(start: number, end: number): string {
  const chunks: string[] = [];
  for (let first = start; first < end; first += 4096) {
    const codePoints: number[] = [];
    for (let codePoint = first; codePoint < Math.min(first + 4096, end); codePoint++) codePoints.push(codePoint);
    chunks.push(String.fromCodePoint(...codePoints));
  }
  return chunks.join('');
}

function computeCharSetUnion(sets: readonly CharSet[]): CharSet {
  const ranges: [number, number][] = [];
  for (const set of sets) {
    for (let index = 0; index < set.length; index += 2) ranges.push([set[index]!, set[index + 1]!]);
  }
  const union: number[] = [];
  for (const [start, end] of ranges.sort(([first], [second]) => first - second)) {
    if (union.length > 0 && start <= union.at(-1)!) union.push(Math.max(union.pop()!, end));
    else union.push(start, end);
  }
  return union;
}

function complementCharSet(set: CharSet): CharSet {
  const toggled = set[0] === 0 ? set.slice(1) : [0, ...set];
  return toggled.at(-1) === CODE_POINT_COUNT ? toggled.slice(0, -1) : [...toggled, CODE_POINT_COUNT];
}
