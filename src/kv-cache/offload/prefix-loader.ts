import type { FaultTolerantTier } from './fault-tolerant-tier.ts';
import type { PageKeys } from './page-keys.ts';
import type { TransferContext } from './page-saver.ts';
import type { LoadJob } from './protocol.ts';
import { raceTimeout } from './timeout.ts';

/** Loading leaves the model free for other requests, so it may be this much slower than prefill. */
const DEFAULT_LOAD_MARGIN_MS = 10;
/** A load times out after the estimated prefill time, clamped to these bounds. */
const [MIN_LOAD_TIMEOUT_MS, MAX_LOAD_TIMEOUT_MS] = [3000, 30_000];

/** Runs one `LoadJob`, within a timeout and only from tiers that are faster than prefill. */
export abstract class PrefixLoader {
  protected readonly context: TransferContext;
  protected readonly jobId: number;
  protected readonly job: LoadJob;
  protected readonly keys: PageKeys;
  protected loadedLength: number;
  protected isStopped = false;

  constructor(context: TransferContext, jobId: number, job: LoadJob, keys: PageKeys) {
    this.context = context;
    this.jobId = jobId;
    this.job = job;
    this.keys = keys;
    this.loadedLength = job.startPosition;
  }

  /** Reads nothing until `ready` resolves. */
  async run(ready: Promise<unknown>): Promise<void> {
    const timeoutMs = Math.min(
      MAX_LOAD_TIMEOUT_MS,
      Math.max(MIN_LOAD_TIMEOUT_MS, this.estimatePrefillMs(this.job.endPosition)),
    );
    await raceTimeout(
      timeoutMs,
      ready.then(() => this.loadFromTiers()),
    );
    this.isStopped = true;
  }

  private estimatePrefillMs(end: number): number {
    return (end - this.loadedLength) * this.job.prefillMsPerToken;
  }

  protected shouldSkipLoad(tier: FaultTolerantTier, loadMs: number, end: number): boolean {
    const isSlower = loadMs > this.estimatePrefillMs(end) + (this.context.loadMarginMs ?? DEFAULT_LOAD_MARGIN_MS);
    if (isSlower) tier.totals.declinedLoads++;
    return isSlower;
  }

  protected abstract loadFromTiers(): Promise<void>;
}
