import type { Batch } from './scheduler/batch.ts';

interface TimedStep {
  readonly tokenCount: number;
  readonly cost: number;
  readonly elapsedMs: number;
}

/** Measures the device time of steps that run one after another, and predicts when the oldest of them ends. */
export class StepTimer {
  /** By the bit length of the token count, the most recent step. */
  private readonly recentSteps: (TimedStep | undefined)[] = [];
  private previousEndMs = -Infinity;

  /** Returns the device time of a step that ended at `endMs`, without the time that it was queued behind another. */
  recordEnd({ tokenCount, cost }: Batch, submitTimeMs: number, endMs: number): number {
    const elapsedMs = endMs - this.getStartMs(submitTimeMs);
    this.previousEndMs = endMs;
    this.recentSteps[getSizeClass(tokenCount)] = { tokenCount, cost, elapsedMs };
    return elapsedMs;
  }

  /** When `fraction` of the step will have run, at the earliest. Undefined until a step of similar size has been timed. */
  predictTimeMs({ tokenCount, cost }: Batch, submitTimeMs: number, fraction: number): number | undefined {
    const recent = this.recentSteps[getSizeClass(tokenCount)];
    if (!recent) return undefined;
    const scale = Math.min(1, tokenCount / recent.tokenCount, cost / recent.cost);
    return this.getStartMs(submitTimeMs) + fraction * scale * recent.elapsedMs;
  }

  private getStartMs(submitTimeMs: number): number {
    return Math.max(submitTimeMs, this.previousEndMs);
  }
}

function getSizeClass(tokenCount: number): number {
  return 32 - Math.clz32(tokenCount);
}
