import type { PageLayout } from '../../common/page-layout.ts';
import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';
import type { Deletion, RemoteReset } from '../../kv-cache/offload/deletion.ts';
import {
  type DeleteRequest,
  type DurabilityCheck,
  MIN_LOAD_TOKENS,
  type Prefix,
  type PrefixDeleteRequest,
  type RemoteDeletion,
  type TransferChannel,
  type TransferJob,
} from '../../kv-cache/offload/protocol.ts';
import { type SavedRange, selectSavedPositions } from '../../kv-cache/offload/select-checkpoints.ts';
import type { TierStats } from '../../kv-cache/offload/tier.ts';
import type { Runner } from '../../runner/runner.ts';
import type { LoadedTokens } from '../engine.ts';
import type { RequestState } from '../request-state.ts';
import type { Sequence } from '../sequence.ts';
import { COPY_POLL_MS, flushPageCopies, type KvConnector, type RecomputeCost } from './kv-connector.ts';
import { getLoadEndPosition, KvTransferClient } from './kv-transfer-client.ts';
import { RemoteDeletionHandler } from './remote-deletion-handler.ts';

interface PendingSave {
  readonly request: RequestState;
  readonly prefix: Prefix;
  readonly range: SavedRange;
}

/**
 * Loads prefixes from the disk and remote tiers at admission, and saves computed KV and lease records to them.
 */
export class OffloadingConnector implements KvConnector {
  private readonly runner: Runner;
  private readonly kvCache: KvCacheManager;
  private readonly layout: PageLayout;
  private readonly transferClient: KvTransferClient;
  private readonly remoteDeletionHandler: RemoteDeletionHandler;
  /** The sequences whose prefill will add at least one full page to the pool. */
  private readonly prefillsToSave = new Set<Sequence>();
  /** With cache groups. A sequence takes its last checkpoint only after `onSequenceReleased`. */
  private readonly pendingSaves: PendingSave[] = [];
  private readonly remoteResets: RemoteReset[];
  private readonly onRemoteDeletion: (deletion: Deletion) => void;

  constructor(
    runner: Runner,
    kvCache: KvCacheManager,
    channel: TransferChannel,
    onRemoteDeletion: (deletion: Deletion) => void,
  ) {
    const { storedLeases, remoteResets = [] } = channel;
    this.runner = runner;
    this.kvCache = kvCache;
    this.onRemoteDeletion = onRemoteDeletion;
    this.layout = runner.transfer!.layout;
    this.transferClient = new KvTransferClient(channel, kvCache, runner);
    this.remoteDeletionHandler = new RemoteDeletionHandler(kvCache);
    this.remoteResets = [...remoteResets];
    if (!storedLeases) return;
    kvCache.leases.enableLeasePersistence({
      storedLeases,
      remoteResets,
      vocabularySize: runner.limits.vocabularySize,
      write: (change) => this.transferClient.submitJob({ type: 'storeLease', ...change }),
    });
  }

  getPollDelayMs(): number | undefined {
    return this.transferClient.hasPendingCopies ? COPY_POLL_MS : undefined;
  }

  onRequestAdded(request: RequestState): void {
    this.remoteDeletionHandler.checkNewRequest(request);
  }

  onSequenceAdmitted(sequence: Sequence, cost: RecomputeCost, onLoaded: (loadedTokens: LoadedTokens) => void): void {
    const scope = this.getOffloadScope(sequence);
    const cachedLength = sequence.allocation.length;
    if (!sequence.hasOutputTokens && this.alignToPage(sequence.length) > cachedLength)
      this.prefillsToSave.add(sequence);
    // While other sequences run, a load takes at least one step, so fewer than `pageSize` tokens are recomputed instead.
    const minLoadTokens = Math.max(MIN_LOAD_TOKENS, cost.hasRunningSequences ? this.kvCache.pageSize : 0);
    if (scope === undefined || !cost.mayLoad || getLoadEndPosition(sequence) - cachedLength < minLoadTokens)
      onLoaded({});
    else this.transferClient.loadPrefix(sequence, scope, cost.prefillMsPerToken, onLoaded);
  }

  onSequenceReleased(sequence: Sequence): void {
    this.transferClient.cancelLoad(sequence);
    this.prefillsToSave.delete(sequence);
    this.saveSequence(sequence, sequence.allocation.length);
  }

  onToolCall(): void {}

  onStepStart(openRequests: ReadonlyMap<number, RequestState>): void {
    this.transferClient.processMessages((deletions) => this.applyRemoteDeletions(deletions, openRequests));
  }

  onStepEnd(): void {
    flushPageCopies(this.kvCache, this.runner);
    this.transferClient.acknowledgeCopies();
    this.kvCache.leases.persistChangedLeases();
    // The full pages of a prompt are saved right after prefill, so that other replicas need not wait for the output.
    for (const sequence of this.prefillsToSave) {
      if (!sequence.hasOutputTokens) continue;
      this.prefillsToSave.delete(sequence);
      const { length, groups } = sequence.allocation;
      this.saveSequence(sequence, groups ? length : this.alignToPage(length));
    }
    this.submitPendingSaves();
  }

  onCacheDeleted(deleteRequest: DeleteRequest): void {
    const leasedPrefixes = 'tokens' in deleteRequest ? this.listAffectedLeases(deleteRequest) : [];
    this.submitDeletion({ type: 'delete', deleteRequest }, leasedPrefixes);
  }

  flush(check: DurabilityCheck | undefined, onFlushed: (error?: string) => void): void {
    this.kvCache.leases.persistChangedLeases();
    this.submitPendingSaves();
    this.transferClient.submitJob({ type: 'flush', check }, { onDone: onFlushed });
  }

  getTierStats(): readonly TierStats[] {
    return this.transferClient.tierStats;
  }

  takeRemoteResets(): readonly RemoteReset[] {
    return this.remoteResets.splice(0);
  }

  close(onClosed: () => void): void {
    this.submitPendingSaves();
    this.transferClient.submitJob({ type: 'close' }, { onDone: onClosed });
  }

  /** Without prefix caching, a scope is private to one request, so nothing is loaded or saved. */
  private getOffloadScope({ allocation }: Sequence): string | undefined {
    return this.kvCache.isPrefixCachingEnabled ? allocation.scope : undefined;
  }

  private alignToPage(length: number): number {
    return length - (length % this.kvCache.pageSize);
  }

  private saveSequence(sequence: Sequence, length: number): void {
    const scope = this.getOffloadScope(sequence);
    const { request, allocation } = sequence;
    if (scope === undefined || request.isStale) return;
    const prefix = { scope, tokens: sequence.tokens.slice(0, length) };
    if (!allocation.groups) {
      this.savePages(prefix);
      return;
    }
    const { checkpointPositions, promptTokenIds } = request;
    const start = allocation.groups.resumePosition;
    const range = { start, end: length, promptLength: promptTokenIds.length, checkpointPositions };
    this.pendingSaves.push({ request, prefix, range });
  }

  private savePages(prefix: Prefix): void {
    if (prefix.tokens.length >= MIN_LOAD_TOKENS) this.transferClient.savePrefix(prefix);
  }

  private submitPendingSaves(): void {
    for (const { request, prefix, range } of this.pendingSaves.splice(0)) {
      if (!request.isStale) this.saveCheckpoints(prefix, range);
    }
  }

  private saveCheckpoints({ scope, tokens }: Prefix, range: SavedRange): void {
    const checkpoints = this.kvCache.checkpoints!.listCheckpoints({ scope, tokens });
    const checkpointPositions = selectSavedPositions(this.layout, checkpoints, range);
    if (checkpointPositions.length > 0) this.transferClient.savePrefix({ scope, tokens, checkpointPositions });
  }

  private saveLeasedPrefix(prefix: Prefix): void {
    const end = prefix.tokens.length;
    if (!this.kvCache.checkpoints) this.savePages(prefix);
    else this.saveCheckpoints(prefix, { start: end, end, promptLength: end, checkpointPositions: [] });
  }

  /** With cache groups, a deletion also removes other prompts' checkpoints that end in its first page. */
  private listAffectedLeases({ scope, tokens, retainedLength }: PrefixDeleteRequest): Prefix[] {
    const length = this.kvCache.checkpoints ? this.alignToPage(retainedLength) : tokens.length;
    return this.kvCache.listLeasedPrefixes({ scope, tokens: tokens.subarray(0, length) });
  }

  private applyRemoteDeletions(
    deletions: readonly RemoteDeletion[],
    openRequests: ReadonlyMap<number, RequestState>,
  ): void {
    const leasedPrefixes = deletions.flatMap((deletion) =>
      this.remoteDeletionHandler.applyDeletion(deletion, openRequests.values()),
    );
    for (const { deletion, cutoffMs } of deletions) {
      this.onRemoteDeletion(deletion);
      if (!deletion.prefix) this.remoteResets.push({ tenant: deletion.tenant, cutoffMs });
    }
    const deletionIds = deletions.map(({ deletion }) => deletion.id);
    this.submitDeletion({ type: 'applyDeletions', deletionIds }, leasedPrefixes);
  }

  /** The tiers do not track leases, so the `leasedPrefixes` that `job` deletes are saved again afterwards. */
  private submitDeletion(job: TransferJob, leasedPrefixes: readonly Prefix[]): void {
    // A save that followed the deletion would write the deleted tokens to the child lists again.
    this.submitPendingSaves();
    const onDone = () => {
      for (const prefix of leasedPrefixes) this.saveLeasedPrefix(prefix);
    };
    this.transferClient.submitJob(job, { onDone });
  }
}
