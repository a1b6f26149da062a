import type { IntegerTexts } from '../schema/parse-schema.ts';
import type { Scalar } from '../schema/value-set.ts';

/** Larger counts are reported as Infinity, because no output can exhaust them. */
export const MAX_COUNT = 4096;
const MAX_COUNT_DEPTH = 64;

/** Values of one JSON type that the matcher can generate. */
export interface Domain {
  /** Until planning ends, this reflects the plans that are known to be satisfiable so far. */
  isSatisfiable(counter: ValueCounter): boolean;
  /** May overestimate. */
  count(counter: ValueCounter): number;
  has(value: unknown): boolean;
}

/** Memoizes counts, which `uniqueItems` and unique keys need to detect that no value is left. */
export class ValueCounter {
  private readonly counts = new WeakMap<Domain, number>();
  private depth = 0;

  get(domain: Domain): number {
    const cachedCount = this.counts.get(domain);
    if (cachedCount !== undefined || this.depth >= MAX_COUNT_DEPTH) return cachedCount ?? Infinity;
    // A domain that contains itself is infinite.
    this.counts.set(domain, Infinity);
    this.depth++;
    const count = domain.count(this);
    this.depth--;
    if (count <= MAX_COUNT) this.counts.set(domain, count);
    return this.counts.get(domain)!;
  }
}

/** For plans that are complete. */
export const VALUE_COUNTS = new ValueCounter();

/** What the matcher may generate for one schema node. */
export class ValuePlan implements Domain {
  literals: ReadonlySet<Scalar> = new Set();
  domains: readonly Domain[] = [];
  isProvenSatisfiable = false;
  readonly path: string;
  private readonly integerTexts: IntegerTexts;

  constructor(path: string, integerTexts: IntegerTexts) {
    this.path = path;
    this.integerTexts = integerTexts;
  }

  /** The JSON texts that stand for one of `literals`. */
  listLiteralTexts(value: Scalar): string[] {
    return [...(this.integerTexts.get(value) ?? [JSON.stringify(value)])];
  }

  /** A plan with the matching domains of this complete plan, and no literals. */
  selectDomains(predicate: (domain: Domain) => boolean): ValuePlan {
    const selection = new ValuePlan(this.path, this.integerTexts);
    selection.domains = this.domains.filter(predicate);
    selection.isProvenSatisfiable = selection.domains.length > 0;
    return selection;
  }

  isSatisfiable(counter: ValueCounter): boolean {
    return this.literals.size > 0 || this.domains.some((domain) => domain.isSatisfiable(counter));
  }

  count(counter: ValueCounter): number {
    if (!this.isProvenSatisfiable) return 0;
    return this.domains.reduce(
      (sum, domain) => sum + (domain.isSatisfiable(counter) ? counter.get(domain) : 0),
      this.literals.size,
    );
  }

  has(value: unknown): boolean {
    return this.literals.has(value as Scalar) || this.domains.some((domain) => domain.has(value));
  }

  /** The values of `excluded` must be distinct. */
  hasValueOutside(excluded: readonly unknown[]): boolean {
    if (excluded.length === 0) return this.isProvenSatisfiable;
    return (
      this.domains.some((domain) => hasValueOutside(domain, excluded)) || !this.literals.isSubsetOf(new Set(excluded))
    );
  }
}

export function hasValueOutside(domain: Domain, excluded: readonly unknown[]): boolean {
  if (excluded.length === 0) return true;
  const count = VALUE_COUNTS.get(domain);
  return count > excluded.length || count > excluded.filter((value) => domain.has(value)).length;
}
