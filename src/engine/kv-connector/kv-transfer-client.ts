import { type CopyFence, getPageBytes } from '../../common/page-layout.ts';
import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';
import { getPartBytes } from '../../kv-cache/offload/checkpoint-parts.ts';
import type {
  CopyInRequest,
  CopyRequest,
  Prefix,
  RemoteDeletion,
  SaveJob,
  TransferChannel,
  TransferJob,
} from '../../kv-cache/offload/protocol.ts';
import type { TierStats } from '../../kv-cache/offload/tier.ts';
import type { Runner } from '../../runner/runner.ts';
import type { LoadedTokens } from '../engine.ts';
import type { Sequence } from '../sequence.ts';
import { CheckpointCopier } from './checkpoint-copier.ts';
import { flushPageCopies } from './kv-connector.ts';

/** Saves beyond this backlog are dropped, so that a slow tier cannot make the queue grow without bound. */
const MAX_QUEUED_SAVE_TOKENS = 2 ** 22;

interface JobCallbacks {
  /** Starts copying one page to or from `stagingBuffer`, and returns whether it did. */
  onCopy?(request: CopyRequest, stagingBuffer: Uint8Array): boolean;
  onDone?(error?: string): void;
}

interface PendingCopy {
  readonly offset: number;
  readonly succeeded: boolean;
  readonly fence: CopyFence;
}

/** A state cannot be rewound, so a restored lease, which needs no logits, is loaded through its last token. */
export function getLoadEndPosition({ request, allocation, length, firstLogitsPosition }: Sequence): number {
  const isRestoringLease = request.params.maxTokens === 0 && request.leaseRequests.some(({ restored }) => restored);
  return allocation.groups && isRestoringLease ? length : firstLogitsPosition;
}

/** Submits jobs to the transfer worker. The only work on the engine thread is starting and polling page copies. */
export class KvTransferClient {
  tierStats: readonly TierStats[];
  private readonly channel: TransferChannel;
  private readonly kvCache: KvCacheManager;
  private readonly runner: Runner;
  private readonly checkpointCopier: CheckpointCopier;
  private readonly pendingJobs = new Map<number, JobCallbacks>();
  private readonly loadJobIds = new Map<Sequence, number>();
  /** Oldest first. The worker leaves a copy's staging buffer alone until it is acknowledged. */
  private readonly pendingCopies: PendingCopy[] = [];
  private nextJobId = 0;
  private queuedSaveTokens = 0;

  constructor(channel: TransferChannel, kvCache: KvCacheManager, runner: Runner) {
    this.channel = channel;
    this.kvCache = kvCache;
    this.runner = runner;
    this.checkpointCopier = new CheckpointCopier(kvCache, runner.transfer!);
    this.tierStats = channel.stats;
  }

  get hasPendingCopies(): boolean {
    return this.pendingCopies.length > 0;
  }

  /** Returns the job id. */
  submitJob(job: TransferJob, callbacks: JobCallbacks = {}): number {
    this.pendingJobs.set(this.nextJobId, callbacks);
    this.channel.send({ ...job, id: this.nextJobId });
    return this.nextJobId++;
  }

  /** Handles all received messages. Copies are acknowledged at the end, so the staging buffers bound their number. */
  processMessages(onDeletions: (deletions: readonly RemoteDeletion[]) => void): void {
    const transfer = this.runner.transfer!;
    for (let message = this.channel.poll(); message; message = this.channel.poll()) {
      if (message.type === 'copyIn' || message.type === 'copyOut') {
        const { id, offset, part } = message;
        const { layout } = transfer;
        const byteLength = part ? getPartBytes(layout, part) : getPageBytes(layout);
        const buffer = this.channel.staging.subarray(offset, offset + byteLength);
        const succeeded = this.pendingJobs.get(id)?.onCopy?.(message, buffer) ?? false;
        this.pendingCopies.push({ offset, succeeded, fence: transfer.createFence() });
        continue;
      }
      if (message.type === 'deletions') onDeletions(message.deletions);
      else this.tierStats = message.stats;
      if (message.type === 'done') this.finishJob(message.id, message.error);
    }
    this.acknowledgeCopies();
  }

  /** Acknowledges the copies that have ended. */
  acknowledgeCopies(): void {
    while (this.pendingCopies[0]?.fence.isComplete()) {
      const { offset, succeeded } = this.pendingCopies.shift()!;
      this.channel.send({ type: 'copied', offset, succeeded });
    }
  }

  /** References no page: each is looked up by its tokens when it is copied, and skipped if it has been evicted. */
  savePrefix(job: SaveJob): void {
    const { scope, tokens } = job;
    const { length } = tokens;
    if (this.queuedSaveTokens + length > MAX_QUEUED_SAVE_TOKENS) return;
    this.queuedSaveTokens += length;
    this.submitJob(
      { type: 'save', ...job },
      {
        onCopy: ({ end, part }, buffer) =>
          part
            ? this.checkpointCopier.copyOut({ scope, tokens: tokens.subarray(0, end) }, part, buffer)
            : this.copyOut(job, end, buffer),
        onDone: () => {
          this.queuedSaveTokens -= length;
        },
      },
    );
  }

  /** Loads KV from the tiers into the uncomputed pages of `sequence.allocation`. */
  loadPrefix(
    sequence: Sequence,
    scope: string,
    prefillMsPerToken: number,
    onLoaded: (loadedTokens: LoadedTokens) => void,
  ): void {
    const loadedTokens: LoadedTokens = {};
    const tokens = sequence.tokens.slice(0, sequence.length);
    const range = { startPosition: sequence.allocation.length, endPosition: getLoadEndPosition(sequence) };
    const leasePositions = sequence.allocation.groups?.plan.leasePositions.toSorted((first, second) => first - second);
    const matchLength = this.kvCache.checkpoints?.getMatchLength({ scope, tokens });
    const copyIn = (request: CopyInRequest, buffer: Uint8Array) => {
      const { allocation } = sequence;
      const previousLength = allocation.length;
      const succeeded = request.part
        ? this.checkpointCopier.copyIn(sequence, request, buffer)
        : this.copyIn(sequence, request.end, buffer);
      const tokenCount = allocation.length - previousLength;
      if (tokenCount > 0) loadedTokens[request.tier] = (loadedTokens[request.tier] ?? 0) + tokenCount;
      return succeeded;
    };
    const id = this.submitJob(
      { type: 'load', scope, tokens, ...range, leasePositions, matchLength, prefillMsPerToken },
      {
        onCopy: (request, buffer) => request.type === 'copyIn' && copyIn(request, buffer),
        onDone: () => {
          this.loadJobIds.delete(sequence);
          onLoaded(loadedTokens);
        },
      },
    );
    this.loadJobIds.set(sequence, id);
  }

  /** Finishes the load of `sequence`, if any, with the pages that have been copied so far. */
  cancelLoad(sequence: Sequence): void {
    const id = this.loadJobIds.get(sequence);
    if (id !== undefined) this.finishJob(id);
  }

  private finishJob(id: number, error?: string): void {
    const callbacks = this.pendingJobs.get(id);
    this.pendingJobs.delete(id);
    callbacks?.onDone?.(error);
  }

  private copyOut({ scope, tokens }: Prefix, end: number, target: Uint8Array): boolean {
    const page = this.kvCache.findLastPage(scope, tokens, end);
    if (page === undefined) return false;
    flushPageCopies(this.kvCache, this.runner);
    this.runner.transfer!.read(page, target);
    return true;
  }

  private copyIn({ allocation, tokens }: Sequence, end: number, source: Uint8Array): boolean {
    const { pageSize } = this.kvCache;
    const pageIndex = Math.floor(allocation.length / pageSize);
    if (end <= allocation.length || end > (pageIndex + 1) * pageSize) return false;
    const page = allocation.pages[pageIndex]!;
    this.kvCache.pages.prepareWrites(() => [page]);
    this.runner.transfer!.write(page, source);
    this.kvCache.commit(allocation, tokens, end);
    return true;
  }
}
