import { CAUSE_FIXES, createWarning } from './advice.ts';
import {
  CACHE_REASONS,
  type CacheDiagnosis,
  type CacheReason,
  type CauseReport,
  type Explanation,
  type MissCause,
  type RankedCause,
  type WarningKind,
} from './explanation.ts';
import { computeReadSavings, type Prices } from './prices.ts';

export type RequestSummary = CacheDiagnosis & Pick<Explanation, 'id' | 'tokens' | 'cost' | 'warnings'>;

export function getMissCause({ reason, divergence }: CacheDiagnosis): MissCause | undefined {
  return reason === 'hit' || reason === 'first_seen' || reason === 'diverged' ? divergence?.cause : reason;
}

/** Running totals of diagnoses. It stores no prompt text. */
export class CacheMissStats {
  private readonly causes = new Map<MissCause, RankedCause>();
  private readonly warnings = new Map<WarningKind, number>();
  private readonly byReason = Object.fromEntries(CACHE_REASONS.map((reason) => [reason, 0])) as Record<
    CacheReason,
    number
  >;
  private readonly tokens = { prompt: 0, reused: 0, written: 0, output: 0 };
  private readonly cost = { withCache: 0, withoutCache: 0, withoutLosses: 0 };
  private readonly totals = { requests: 0, lostTokens: 0, savedMs: 0 };

  addRequest(request: RequestSummary, prices: Prices, savedMs: number): void {
    const { id, reason, lostTokens, tokens, cost } = request;
    this.totals.requests++;
    this.totals.lostTokens += lostTokens;
    this.totals.savedMs += savedMs;
    this.byReason[reason]++;
    for (const kind of ['prompt', 'reused', 'written', 'output'] as const) this.tokens[kind] += tokens[kind];
    this.cost.withCache += cost.withCache;
    this.cost.withoutCache += cost.withoutCache;
    this.cost.withoutLosses += cost.withCache - computeReadSavings(lostTokens, prices);
    for (const { kind } of request.warnings) this.warnings.set(kind, (this.warnings.get(kind) ?? 0) + 1);
    const cause = getMissCause(request);
    if (!cause) return;
    const previous = this.causes.get(cause) ?? { requests: 0, lostTokens: 0 };
    const counts = { requests: previous.requests + 1, lostTokens: previous.lostTokens + lostTokens };
    this.causes.set(cause, { cause, ...counts, fix: CAUSE_FIXES[cause], example: id });
  }

  getReport(): CauseReport {
    const { tokens, byReason } = this;
    const hitRate = tokens.prompt && tokens.reused / tokens.prompt;
    return {
      causes: [...this.causes.values()].sort((first, second) => second.lostTokens - first.lostTokens),
      warnings: [...this.warnings].map(([kind, requests]) => ({ ...createWarning(kind), requests })),
      totals: { ...this.totals, byReason: { ...byReason }, tokens: { ...tokens }, hitRate },
      cost: { ...this.cost },
    };
  }
}
