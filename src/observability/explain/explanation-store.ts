import { CacheMissAnalyzer } from './cache-miss-analyzer.ts';
import { CacheMissStats } from './cache-miss-stats.ts';
import type { TokenDecodeFunction } from './divergence.ts';
import type { Explanation } from './explanation.ts';
import type { PromptRecord } from './prompt-history.ts';

export const MAX_STORED_EXPLANATIONS = 1000;
const EMPTY_EXCERPT = { shared: '', previous: '', current: '' };

export interface ExplanationRecord {
  readonly promptRecord: PromptRecord;
  /** Arrival time of the earlier prompt that the excerpt quotes. */
  readonly excerptSourceAtMs?: number;
  /** Absent until the request ends. */
  explanation?: Explanation;
}

/** One tenant's explanations, statistics and prompt history. */
export class ExplanationStore {
  readonly analyzer: CacheMissAnalyzer;
  readonly stats = new CacheMissStats();
  /** Request counts by named cache id. */
  readonly namedCacheReads = new Map<string, number>();
  /** By response id, oldest first. */
  private readonly records = new Map<string, ExplanationRecord>();

  constructor(decode: TokenDecodeFunction, maxHistoryTokens: number) {
    this.analyzer = new CacheMissAnalyzer(decode, maxHistoryTokens);
  }

  getRecord(id: string): ExplanationRecord | undefined {
    return this.records.get(id);
  }

  /** Adds or replaces `record`, as the newest. */
  addRecord(record: ExplanationRecord): void {
    this.records.delete(record.promptRecord.id);
    this.records.set(record.promptRecord.id, record);
    if (this.records.size > MAX_STORED_EXPLANATIONS) this.records.delete(this.records.keys().next().value!);
  }

  /** Returns the explanations with a higher sequence number than `sequence`, newest first. */
  listExplanationsAfter(sequence: number): Explanation[] {
    const explanations = [...this.records.values()].flatMap(({ explanation }) => explanation ?? []);
    return explanations.filter((explanation) => explanation.sequence > sequence).reverse();
  }

  expire(cutoffMs: number): void {
    this.analyzer.expire(cutoffMs);
    for (const [id, record] of this.records) {
      const { explanation, excerptSourceAtMs = Infinity } = record;
      if (record.promptRecord.atMs <= cutoffMs) this.records.delete(id);
      else if (explanation && excerptSourceAtMs <= cutoffMs) record.explanation = redactExcerpt(explanation);
    }
  }
}

export function redactExcerpt(explanation: Explanation): Explanation {
  const { divergence } = explanation;
  return divergence ? { ...explanation, divergence: { ...divergence, excerpt: EMPTY_EXCERPT } } : explanation;
}
