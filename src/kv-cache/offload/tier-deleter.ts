import { DeletedKeyFinder } from './deleted-key-finder.ts';
import type { DeletionLog, LogEntry } from './deletion-log.ts';
import type { DeletionSync } from './deletion-sync.ts';
import type { FaultTolerantTier } from './fault-tolerant-tier.ts';
import type { PageSaver } from './page-saver.ts';
import type { DeleteRequest } from './protocol.ts';

/** Applies deletions to the tiers, serialized with saves. */
export class TierDeleter {
  private readonly saver: PageSaver;
  private readonly log: DeletionLog;
  private readonly sync: DeletionSync | undefined;
  /** Resolves once each local tier has attempted every deletion so far. Loads wait for it. */
  localDeletes: Promise<unknown> = Promise.resolve();
  private allDeletes: Promise<unknown> = Promise.resolve();
  private readonly localTiers: readonly FaultTolerantTier[];

  constructor(tiers: readonly FaultTolerantTier[], saver: PageSaver, log: DeletionLog, sync: DeletionSync | undefined) {
    this.saver = saver;
    this.log = log;
    this.sync = sync;
    this.localTiers = tiers.filter(({ tier }) => tier !== sync?.tier);
  }

  /** Resolves after one attempt on every tier. An incomplete deletion is persisted if possible, and retried. */
  deletePages(deleteRequest: DeleteRequest): Promise<void> {
    const entry = this.log.addLocal(deleteRequest);
    const attempt = this.applyLocally([entry]).then(async () => {
      await this.sync?.publishPending();
      if (!entry.isApplied) await this.log.update(entry, {});
    });
    this.allDeletes = Promise.all([this.allDeletes, attempt]).then(() => {});
    return attempt;
  }

  /** Resolves after one attempt on each local tier. */
  async applyLocally(entries: readonly LogEntry[]): Promise<void> {
    const deletions = entries.map(({ deletion }) => deletion);
    let remainingCount = this.localTiers.length + 1;
    let recorded: Promise<unknown> | undefined;
    const onDeleted = () => {
      if (--remainingCount > 0) return;
      recorded = Promise.all(entries.map((entry) => this.log.update(entry, { isApplied: true })));
    };
    const deleteFromTier = (localTier: FaultTolerantTier) =>
      localTier.deleteWithRetry((tier) => new DeletedKeyFinder(tier).findKeys(deletions), onDeleted);
    this.localDeletes = this.saver.runExclusive(() => Promise.all(this.localTiers.map(deleteFromTier)).then(onDeleted));
    await this.localDeletes;
    await recorded;
  }

  /** Waits for the deletions in progress. Resolves to an error message if one of `tenant`'s could still be lost. */
  async flush(tenant: string | undefined): Promise<string | undefined> {
    // A deletion that starts during the wait is still in progress after it, and is not the caller's.
    const entries = this.log.pending.filter(({ deletion }) => tenant === undefined || deletion.tenant === tenant);
    await this.allDeletes;
    if (!entries.some((entry) => this.log.isVolatile(entry))) return undefined;
    return 'The deletion has not reached every cache tier, and could not be recorded in a data directory. Retry the request.';
  }
}
