import type { Batch } from './batch.ts';

/** A step with fewer tokens per sequence is mostly decoding or overhead, which cost more per token. */
const MIN_TOKENS_PER_SEQUENCE = 16;

/** The time to prefill a whole pool with the server's recent prompts. */
export class PrefillCostEstimator {
  private readonly poolTokens: number;
  /** Both decay by a factor of e per pool of tokens. */
  private tokenCount = 0;
  private elapsedMs = 0;

  constructor(poolTokens: number) {
    this.poolTokens = poolTokens;
  }

  /** 0 until a prefill has been measured. */
  get poolPrefillMs(): number {
    return this.tokenCount > 0 ? (this.poolTokens * this.elapsedMs) / this.tokenCount : 0;
  }

  recordStep({ tokenCount, entries }: Batch, elapsedMs: number): void {
    if (tokenCount < MIN_TOKENS_PER_SEQUENCE * entries.length) return;
    const decay = Math.exp(-tokenCount / this.poolTokens);
    this.tokenCount = decay * this.tokenCount + tokenCount;
    this.elapsedMs = decay * this.elapsedMs + elapsedMs;
  }
}
