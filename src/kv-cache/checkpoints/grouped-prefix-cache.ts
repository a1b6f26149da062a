import { type CacheGroups, countFullPages } from '../../common/cache-groups.ts';
import { evictPlaceholder } from '../eviction/evict-page.ts';
import type { EvictionPolicy } from '../eviction/eviction-policy.ts';
import type { AllocationRequest, KvAllocation, SequenceSummary } from '../kv-allocation.ts';
import { PrefixCache } from '../prefix-cache.ts';
import { type MatchResult, matchPrefix, matchPrefixInScopes, truncateMatch } from '../prefix-match.ts';
import { PUBLIC_SCOPE } from '../scope.ts';
import type { BlockAllocator } from './block-allocator.ts';
import {
  discountCheckpoints,
  findLastCheckpoint,
  listBlocks,
  type ResumePoint,
  SEQUENCE_START,
  type StateBlock,
} from './checkpoint.ts';
import { CheckpointPlan, FORK_PROBABILITY } from './checkpoint-plan.ts';
import { CheckpointStore } from './checkpoint-store.ts';
import { findResumePoint } from './resume-point.ts';
import { SequenceState } from './sequence-state.ts';
import { SequenceWindow } from './sequence-window.ts';

/**
 * The prefix cache of a model with sliding-window or recurrent layers. `PrefixCache` manages the full-attention pages
 * as for any model; this class shortens each match to a position where the other groups can resume, and takes checkpoints.
 */
export class GroupedPrefixCache extends PrefixCache implements BlockAllocator {
  override readonly cacheGroups: CacheGroups;
  readonly store: CheckpointStore;

  constructor(pageCount: number, pageSize: number, policy: EvictionPolicy, cacheGroups: CacheGroups) {
    super(pageCount, pageSize, policy);
    this.cacheGroups = cacheGroups;
    this.store = new CheckpointStore(this.pool);
    this.tree.checkpoints = this.store;
    this.tree.hasPlaceholderPages = !cacheGroups.hasFullAttention;
  }

  /** The longest prefix of `tokens`, up to `maxLength`, at which every group can resume. Has no side effects. */
  findResumePoint(scope: string | undefined, tokens: Int32Array, maxLength: number): ResumePoint {
    const [own, publicPoint] = this.matchScopes(scope, tokens, maxLength).map((match) => this.getResumePoint(match));
    return publicPoint!.position > own!.position ? publicPoint! : own!;
  }

  /** The longest prefix of `tokens`, up to `maxLength`, that has full-attention pages in `scope`. Has no side effects. */
  matchOwnScope(scope: string, tokens: Int32Array, maxLength: number): MatchResult | undefined {
    return this.matchScopes(scope, tokens, maxLength)[0];
  }

  override getMatchLength(scope: string | undefined, tokens: Int32Array, maxLength: number): number {
    return this.findResumePoint(scope, tokens, maxLength).position;
  }

  override getMatchedPages(request: AllocationRequest): number[] {
    return super.getMatchedPages({ ...request, maxMatchLength: this.selectResumePoint(request).position });
  }

  /** Only a pinned checkpoint guarantees that the pinned pages before it can be shared. */
  override countPinnedMatchPages(request: AllocationRequest): number {
    if (!this.cacheGroups.hasFullAttention) return 0;
    const { position } = this.selectResumePoint(request);
    const pinnedPositions = this.matchScopes(request.scope, request.tokens, position).map(
      (match) => (match && findLastCheckpoint(match.node, match.length, ({ pinCount }) => pinCount > 0))?.position ?? 0,
    );
    const pages = super.getMatchedPages({ ...request, maxMatchLength: Math.max(...pinnedPositions) });
    return pages.filter((page) => this.pool.isPinned(page)).length;
  }

  override getMissingPageCount(request: AllocationRequest, headroomPageCount: number): number {
    const { slidingWindow, recurrent } = this.cacheGroups;
    const point = this.selectResumePoint(request);
    let pageCount = headroomPageCount + (recurrent?.pagesPerState ?? 0);
    if (slidingWindow) {
      pageCount += SequenceWindow.countNewPages(slidingWindow, this.pageSize, point.position, request.tokenCount);
    }
    for (const block of listBlocks(point))
      if (block.refCount === 0 && !block.pinCounts) pageCount += block.pages.length;
    const sharedPages = super.getMatchedPages({ ...request, maxMatchLength: point.position });
    return this.countMissingPages(request.tokenCount, pageCount, sharedPages);
  }

  override allocate(request: AllocationRequest, headroomPageCount = 0): KvAllocation | undefined {
    for (;;) {
      if (this.getMissingPageCount(request, headroomPageCount) > 0) return undefined;
      const point = this.selectResumePoint(request);
      const allocation = this.resume(request, point);
      // Allocating may have evicted the checkpoint of a lease before `point`, which must then be recomputed.
      if (this.getMaxResumePosition(request, point.position) === point.position) return allocation;
      this.tree.touchPath(this.matchAllocation(allocation, request.tokens, allocation.length), []);
      this.release(allocation);
    }
  }

  override growAllocation(allocation: KvAllocation, tokenCount: number): boolean {
    const { window, state } = allocation.groups ?? {};
    const capacity = allocation.pages.length * this.pageSize;
    const fullPageCount = Math.max(0, countFullPages(this, tokenCount) - countFullPages(this, capacity));
    const pageCount = fullPageCount + (window?.countMissingPages(tokenCount) ?? 0) + (state?.missingPageCount ?? 0);
    if (pageCount > this.availablePageCount) return false;
    super.growAllocation(allocation, tokenCount);
    window?.reserve(tokenCount);
    state?.reserve();
    return true;
  }

  override commit(allocation: KvAllocation, tokens: Int32Array, length: number): void {
    const { window, state, plan } = allocation.groups!;
    const start = allocation.length;
    super.commit(allocation, tokens, length);
    this.store.tick += length - start;
    if (allocation.scope !== undefined) {
      window?.publish(allocation, start);
      for (const position of plan.listPositions(length)) {
        const probability = plan.take(position);
        if (position >= start) this.addCheckpoint(allocation, tokens, position, probability);
      }
    }
    window?.slide(length);
    state?.commit(length);
  }

  /** The sequence's window and state become a checkpoint, from which its next turn or its next admission resumes. */
  override free(allocation: KvAllocation, tokens: Int32Array, summary?: SequenceSummary): void {
    const { scope, length, groups } = allocation;
    // Until the first commit, the copy of a partial window block may not have been executed.
    if (scope !== undefined && length > groups!.resumePosition) {
      this.addCheckpoint(allocation, tokens, length, FORK_PROBABILITY);
    }
    super.free(allocation, tokens, summary);
  }

  tryAllocate(pageCount: number): StateBlock | undefined {
    if (pageCount > this.availablePageCount) return undefined;
    const pages = this.withholdPages(pageCount);
    return { pages, refCount: 1, checkpointCount: 0, treePage: undefined, pinCounts: undefined };
  }

  copy(source: StateBlock): StateBlock {
    const block = this.tryAllocate(source.pages.length)!;
    for (const [index, from] of source.pages.entries()) this.pageCopies.push({ from, to: block.pages[index]! });
    return block;
  }

  protected override release(allocation: KvAllocation): void {
    super.release(allocation);
    allocation.groups!.window?.free();
    allocation.groups!.state?.free();
  }

  /** A tree page has one window block, so a page cannot be extended in place while its block is copied. */
  protected override getWritablePage(match: MatchResult, isOwnScope: boolean): number {
    const { hasFullAttention, slidingWindow } = this.cacheGroups;
    return hasFullAttention ? super.getWritablePage(match, isOwnScope && !slidingWindow) : this.allocatePage();
  }

  protected override allocatePage(): number {
    if (this.cacheGroups.hasFullAttention) return super.allocatePage();
    evictPlaceholder(this.tree);
    return this.pool.allocatePlaceholder();
  }

  /** The matches in `scope` and in `PUBLIC_SCOPE`. The shorter one may have the later checkpoint. */
  private matchScopes(scope: string | undefined, tokens: Int32Array, maxLength: number): (MatchResult | undefined)[] {
    return [scope, PUBLIC_SCOPE].map((key) => {
      const root = scope === undefined ? undefined : this.tree.roots.get(key!);
      return root && matchPrefix(root, 0, tokens, maxLength);
    });
  }

  private getResumePoint(match: MatchResult | undefined): ResumePoint {
    return findResumePoint(this.tree, this.cacheGroups, match);
  }

  private selectResumePoint(request: AllocationRequest): ResumePoint {
    const { scope, tokens, maxMatchLength } = request;
    let point = this.findResumePoint(scope, tokens, maxMatchLength);
    const maxPosition = this.getMaxResumePosition(request, point.position);
    if (maxPosition < point.position) point = this.findResumePoint(scope, tokens, maxPosition);
    return point;
  }

  /** A state cannot be rewound, so a sequence must not resume beyond a lease that has no checkpoint yet. */
  private getMaxResumePosition({ scope, tokens, leasePositions = [] }: AllocationRequest, position: number): number {
    const lacksCheckpoint = (leasePosition: number) =>
      leasePosition < position &&
      this.getResumePoint(this.matchScopes(scope, tokens, leasePosition)[0]).position < leasePosition;
    return Math.min(position, ...leasePositions.filter(lacksCheckpoint));
  }

  /** The pages must be available. */
  private resume(request: AllocationRequest, point: ResumePoint): KvAllocation {
    const { scope, tokens, tokenCount, maxMatchLength } = request;
    const { slidingWindow, recurrent } = this.cacheGroups;
    const { position } = point;
    const { own, longest } = matchPrefixInScopes(this.tree.roots, scope, tokens, maxMatchLength);
    const matchLength = longest?.length ?? 0;
    if (own) discountCheckpoints(own.node, Math.min(own.length, position));
    // The references keep the blocks from being evicted while the rest is allocated.
    const blocks = listBlocks(point).map((block) => this.store.retain(block));
    this.touchCheckpoints(request, position);
    const allocation = this.createAllocation(request, matchPrefixInScopes(this.tree.roots, scope, tokens, position));
    allocation.groups = {
      resumePosition: position,
      matchLength,
      plan: new CheckpointPlan(request, position, matchLength),
      window: slidingWindow && new SequenceWindow(this, slidingWindow, point),
      state: recurrent && new SequenceState(this, recurrent.pagesPerState, position, point.state),
    };
    for (const block of blocks) this.store.release(block);
    this.growAllocation(allocation, tokenCount);
    this.touchCheckpoints(request, position);
    return allocation;
  }

  /** Records an access to the checkpoints that `request` names before `position`, and to the one at `position`. */
  private touchCheckpoints(request: AllocationRequest, position: number): void {
    const { scope, tokens, checkpointPositions = [], leasePositions = [] } = request;
    const [own, publicMatch] = this.matchScopes(scope, tokens, position);
    for (const length of [...checkpointPositions, ...leasePositions, position]) {
      const match = own && length <= own.length ? truncateMatch(own, length) : undefined;
      const point = this.getResumePoint(match);
      // A window that is cached only in loose blocks becomes a checkpoint here.
      if (point !== SEQUENCE_START && point.position === length) this.store.add(match!.node, point, FORK_PROBABILITY);
    }
    const publicCheckpoint = publicMatch && findLastCheckpoint(publicMatch.node, publicMatch.length);
    if (publicCheckpoint) this.store.add(publicCheckpoint.node, publicCheckpoint, 0);
  }

  private addCheckpoint(allocation: KvAllocation, tokens: Int32Array, position: number, probability: number): void {
    const { window, state } = allocation.groups!;
    const stateBlock = state?.getBlock(position);
    const match = this.matchAllocation(allocation, tokens, allocation.length);
    if ((state && !stateBlock) || match.length < position) return;
    const point = { position, windowBlocks: window?.getBlocks(position) ?? [], state: stateBlock };
    this.store.add(match.node, point, probability);
  }
}
