import { ATTENTION_CROSSOVER_POSITION } from './cost-model.ts';

const MAX_INTER_TOKEN_LATENCY_MS = 250;
/** Step times vary, so the target is below the limit. */
const TARGET_STEP_MS = 0.95 * MAX_INTER_TOKEN_LATENCY_MS;
const MIN_PREFILL_TOKENS = 16;

/**
 * Estimates from measured step times how many tokens fit in `TARGET_STEP_MS`. It bounds both the token count and the
 * cost, which grows with position, so that the first chunk after a long cached prefix is already small enough.
 */
export class AdaptiveTokenBudget {
  /** A moving average over the steps that are large enough to be prefills. Infinity until there has been one. */
  prefillMsPerToken = Infinity;
  private maxTokens = 4 * MIN_PREFILL_TOKENS;
  private maxCost = this.maxTokens * ATTENTION_CROSSOVER_POSITION;

  /**
   * The token budget of a step with a prefill chunk at `prefillPosition`, which delays `batchedSequenceCount`
   * sequences. Prefill is never starved: it gets at least as many tokens as there are such sequences.
   */
  getMaxTokens(batchedSequenceCount: number, prefillPosition: number): number {
    if (batchedSequenceCount === 0) return Infinity;
    const costPerToken = ATTENTION_CROSSOVER_POSITION + prefillPosition;
    const budget = Math.floor(Math.min(this.maxTokens, this.maxCost / costPerToken));
    return Math.max(budget, batchedSequenceCount + Math.max(batchedSequenceCount, MIN_PREFILL_TOKENS));
  }

  recordStep(tokenCount: number, cost: number, elapsedMs: number): void {
    if (tokenCount >= 2 * MIN_PREFILL_TOKENS) {
      const [average, sample] = [this.prefillMsPerToken, elapsedMs / tokenCount];
      this.prefillMsPerToken = average === Infinity ? sample : (average + sample) / 2;
    }
    const scaledTokens = (tokenCount * TARGET_STEP_MS) / elapsedMs;
    const scaledCost = (cost * TARGET_STEP_MS) / elapsedMs;
    // A small step is mostly fixed overhead, so a step within the target gives only a lower bound.
    const isWithinTarget = elapsedMs <= TARGET_STEP_MS;
    this.maxTokens = isWithinTarget ? Math.max(this.maxTokens, scaledTokens) : scaledTokens;
    this.maxCost = isWithinTarget ? Math.max(this.maxCost, scaledCost) : scaledCost;
  }
}
