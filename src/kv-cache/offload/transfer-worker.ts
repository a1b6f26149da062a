import { BufferPool } from './buffer-pool.ts';
import { CheckpointLoader } from './checkpoint-loader.ts';
import { saveCheckpoint } from './checkpoint-saver.ts';
import { ChildPageIndex } from './child-page-index.ts';
import { DeletionLog } from './deletion-log.ts';
import type { DeletionSync } from './deletion-sync.ts';
import { FaultTolerantTier } from './fault-tolerant-tier.ts';
import type { LeaseStore } from './lease-store.ts';
import { PageKeys } from './page-keys.ts';
import { PageLoader } from './page-loader.ts';
import { PageSaver, type TransferContext } from './page-saver.ts';
import type {
  CopyRequest,
  DurabilityCheck,
  FromTransferWorker,
  Prefix,
  SaveJob,
  ToTransferWorker,
  TransferConfig,
  TransferJob,
} from './protocol.ts';
import type { Tier, TierStats } from './tier.ts';
import { TierDeleter } from './tier-deleter.ts';

/** State that persists across restarts. */
export interface TransferStores {
  readonly leases?: LeaseStore;
  readonly deletionLog?: DeletionLog;
  /** Present if there is a remote tier. It uses `deletionLog`. */
  readonly deletionSync?: DeletionSync;
}

/** Runs the engine's `TransferJob`s against the tiers. It does all hashing and I/O, on its own thread. */
export class KvTransferWorker {
  private readonly config: TransferConfig;
  private readonly send: (message: FromTransferWorker) => void;
  private readonly stores: TransferStores;
  private readonly context: TransferContext;
  private readonly saveContext: TransferContext;
  private readonly saver: PageSaver;
  private readonly pendingCopies = new Map<number, (succeeded: boolean) => void>();
  private readonly deletionLog: DeletionLog;
  private readonly deleter: TierDeleter;

  constructor(
    config: TransferConfig,
    tiers: readonly Tier[],
    send: (message: FromTransferWorker) => void,
    stores: TransferStores = {},
  ) {
    this.config = config;
    this.send = send;
    this.stores = stores;
    const { layout, staging, tierConfig, fingerprint } = config;
    const { deletionSync } = stores;
    this.context = {
      tiers: tiers.map(
        (tier) =>
          new FaultTolerantTier(tier, tier === deletionSync?.tier ? (key) => deletionSync.isKeyUsable(key) : undefined),
      ),
      layout,
      loadMarginMs: tierConfig.loadMarginMs,
      childIndex: new ChildPageIndex(tierConfig.maxRetentionMs),
      buffers: new BufferPool(staging.subarray(0, staging.length / 2)),
      requestCopy: (request) => this.requestCopy(request),
    };
    // Saves use a separate buffer pool, so that a backlog of saves cannot block a load.
    this.saveContext = { ...this.context, buffers: new BufferPool(staging.subarray(staging.length / 2)) };
    this.saver = new PageSaver(this.saveContext);
    this.deletionLog = stores.deletionLog ?? new DeletionLog({ fingerprint, pageTokens: layout.pageSize });
    this.deleter = new TierDeleter(this.context.tiers, this.saver, this.deletionLog, deletionSync);
    const unapplied = this.deletionLog.pending.filter(({ isApplied }) => !isApplied);
    if (unapplied.length > 0) void this.deleter.applyLocally(unapplied);
    if (deletionSync) deletionSync.onReceive = (deletions) => send({ type: 'deletions', deletions });
  }

  getStats(): TierStats[] {
    const { leases, deletionSync } = this.stores;
    const recordFailureCount = (leases?.failureCount ?? 0) + this.deletionLog.failureCount;
    return this.context.tiers.map(({ stats, tier }) => {
      if (tier !== deletionSync?.tier) {
        return stats.name === 'disk' ? { ...stats, failures: stats.failures + recordFailureCount } : stats;
      }
      return {
        ...stats,
        pendingDeleteCount: this.deletionLog.pending.filter(({ isPublished }) => !isPublished).length,
      };
    });
  }

  receive(message: ToTransferWorker): void {
    if (message.type === 'copied') {
      this.pendingCopies.get(message.offset)!(message.succeeded);
      return;
    }
    const { id } = message;
    void this.runJob(id, message).then((error) => this.send({ type: 'done', id, stats: this.getStats(), error }));
  }

  /** Resolves to an error message, if the job has one. */
  private async runJob(id: number, job: TransferJob): Promise<string | undefined> {
    const { context, deleter, deletionLog } = this;
    const { leases, deletionSync } = this.stores;
    switch (job.type) {
      case 'save':
        await this.save(id, job);
        break;
      case 'load': {
        const Loader = context.layout.groups ? CheckpointLoader : PageLoader;
        await new Loader(context, id, job, this.createPageKeys(job)).run(deleter.localDeletes);
        break;
      }
      case 'delete':
        await deleter.deletePages(job.deleteRequest);
        break;
      case 'applyDeletions':
        await deleter.applyLocally(job.deletionIds.map((deletionId) => deletionLog.entries.get(deletionId)!));
        deletionSync?.acknowledge();
        break;
      case 'storeLease':
        return leases?.write(job);
      case 'flush':
        return this.flush(job.check);
      case 'close':
        await this.flush(undefined);
        await deletionSync?.close();
        await Promise.all([deletionLog.flush(), ...context.tiers.map((tier) => tier.close())]);
    }
    return undefined;
  }

  private save(id: number, { scope, tokens, checkpointPositions }: SaveJob): Promise<unknown> {
    if (!checkpointPositions) return this.saver.save(id, this.createPageKeys({ scope, tokens }));
    return this.saver.runExclusive(async () => {
      for (const position of checkpointPositions) {
        const keys = this.createPageKeys({ scope, tokens: tokens.subarray(0, position) });
        await saveCheckpoint(this.saveContext, id, keys, position);
      }
    });
  }

  private async flush(check: DurabilityCheck | undefined): Promise<string | undefined> {
    const { leases } = this.stores;
    await this.saver.runExclusive(async () => {});
    if (!check) return void (await Promise.all([leases?.flush(), this.deleter.flush(undefined)]));
    const { tenant, leaseId } = check;
    if (leaseId !== undefined) return leases?.flush((change) => change.tenant === tenant && change.leaseId === leaseId);
    const leaseError = await leases?.flush((change) => !change.lease && change.tenant === (tenant ?? change.tenant));
    return leaseError ?? this.deleter.flush(tenant);
  }

  private createPageKeys(prefix: Prefix): PageKeys {
    return new PageKeys(this.config.fingerprint, this.config.layout.pageSize, prefix);
  }

  private requestCopy(request: CopyRequest): Promise<boolean> {
    this.send(request);
    return new Promise((resolve) => this.pendingCopies.set(request.offset, resolve));
  }
}
