import type { PagePool } from '../page-pool.ts';
import { truncateMatch } from '../prefix-match.ts';
import type { RadixNode } from '../radix-node.ts';
import { type Checkpoint, listBlocks, type ResumePoint, type StateBlock } from './checkpoint.ts';

const isCached = ({ checkpointCount, treePage }: StateBlock) => checkpointCount > 0 || treePage !== undefined;

/**
 * The checkpoints of a radix tree, and the lifetimes of all `StateBlock`s. A block's pages return to the pool once no
 * sequence, checkpoint or tree page refers to it.
 */
export class CheckpointStore {
  /** The unpinned checkpoints, in no order. */
  readonly evictable: Checkpoint[] = [];
  count = 0;
  /** The pages of the blocks that belong to a checkpoint. */
  pageCount = 0;
  /** The pages that have become part of a checkpoint so far. */
  addedPageCount = 0;
  evictedCount = 0;
  /** The clock of checkpoint eviction: the number of tokens committed so far. */
  tick = 0;
  private readonly pool: PagePool;
  private readonly windowBlocksByTreePage = new Map<number, StateBlock>();
  /** Window blocks that only a tree page refers to, oldest first. They are cached only while the pool has free pages. */
  private readonly looseBlocks = new Set<StateBlock>();

  constructor(pool: PagePool) {
    this.pool = pool;
  }

  retain(block: StateBlock): StateBlock {
    if (block.refCount++ > 0) return block;
    for (const page of block.pages) this.pool.retain(page);
    this.looseBlocks.delete(block);
    return block;
  }

  release(block: StateBlock): void {
    if (--block.refCount > 0) return;
    for (const page of block.pages) this.pool.release(page);
    this.updateLooseBlocks(block);
  }

  getWindowBlock(treePage: number): StateBlock | undefined {
    return this.windowBlocksByTreePage.get(treePage);
  }

  /** `block` must hold the same tokens as `treePage`. Neither may be attached yet. */
  attachWindowBlock(treePage: number, block: StateBlock): void {
    this.windowBlocksByTreePage.set(treePage, block);
    this.changeOwners(block, treePage, 0);
  }

  detachWindowBlock(treePage: number): void {
    const block = this.windowBlocksByTreePage.get(treePage);
    if (!block) return;
    this.windowBlocksByTreePage.delete(treePage);
    this.changeOwners(block, undefined, 0);
  }

  /** Deletes the unpinned checkpoints and detaches the window blocks that contain one of `pages`. */
  deletePages(pages: ReadonlySet<number>): void {
    const isDeleted = (block: StateBlock) => block.pages.some((page) => pages.has(page));
    for (const checkpoint of this.evictable.filter((other) => listBlocks(other).some(isDeleted)))
      this.delete(checkpoint);
    for (const [treePage, block] of this.windowBlocksByTreePage) if (isDeleted(block)) this.detachWindowBlock(treePage);
  }

  /** Frees the oldest window block that no sequence or checkpoint needs. Returns false if there is none. */
  evictLooseBlock(): boolean {
    const [oldest] = this.looseBlocks;
    if (oldest) this.detachWindowBlock(oldest.treePage!);
    return oldest !== undefined;
  }

  /** Adds a checkpoint on the path to `lastNode`, or records an access to the one that is already there. */
  add(lastNode: RadixNode, point: ResumePoint, reuseProbability: number): void {
    const { position, windowBlocks, state } = point;
    const { node } = truncateMatch({ node: lastNode, length: lastNode.end }, position);
    node.checkpoints ??= [];
    const index = node.checkpoints.findLastIndex((other) => other.position <= position);
    const lastAccessTick = this.tick;
    const existing = node.checkpoints[index];
    if (existing?.position === position) {
      existing.reuseProbability = Math.max(existing.reuseProbability, reuseProbability);
      existing.lastAccessTick = lastAccessTick;
      return;
    }
    const usage = { reuseProbability, lastAccessTick, pinCount: 0, evictableIndex: this.evictable.length };
    const checkpoint = { position, windowBlocks, state, node, creationPageCount: this.addedPageCount, ...usage };
    node.checkpoints.splice(index + 1, 0, checkpoint);
    this.evictable.push(checkpoint);
    this.count++;
    for (const block of listBlocks(checkpoint)) this.changeOwners(block, block.treePage, 1);
  }

  /** `checkpoint` must be unpinned. */
  delete(checkpoint: Checkpoint): void {
    const checkpoints = checkpoint.node.checkpoints!;
    checkpoints.splice(checkpoints.indexOf(checkpoint), 1);
    this.removeFromEvictable(checkpoint);
    this.count--;
    for (const block of listBlocks(checkpoint)) this.changeOwners(block, block.treePage, -1);
  }

  /** Deletes the checkpoints of `node` that depend on tokens from position `length` on. */
  deleteAfter({ checkpoints }: RadixNode, length: number): void {
    while (checkpoints?.length && checkpoints.at(-1)!.position > length) this.delete(checkpoints.at(-1)!);
  }

  /** To be called after `upper` was split off the start of `lower`. */
  moveToUpperNode(lower: RadixNode, upper: RadixNode): void {
    const movedCount = (lower.checkpoints?.findLastIndex(({ position }) => position <= upper.end) ?? -1) + 1;
    if (movedCount === 0) return;
    upper.checkpoints = lower.checkpoints!.splice(0, movedCount);
    for (const checkpoint of upper.checkpoints) checkpoint.node = upper;
  }

  /**
   * Pins or unpins `checkpoint`, whose node must be pinned meanwhile. Returns the change in the pinned pages of its scope: a block
   * that several scopes pin counts for each, so that each tenant's quota is independent of the others.
   */
  changePinCount(checkpoint: Checkpoint, delta: 1 | -1): number {
    const { scope } = checkpoint.node;
    const wasPinned = checkpoint.pinCount > 0;
    checkpoint.pinCount += delta;
    if (wasPinned && checkpoint.pinCount > 0) return 0;
    if (wasPinned) checkpoint.evictableIndex = this.evictable.push(checkpoint) - 1;
    else this.removeFromEvictable(checkpoint);
    return listBlocks(checkpoint).reduce((sum, block) => sum + this.changeBlockPinCount(block, scope, delta), 0);
  }

  private changeBlockPinCount(block: StateBlock, scope: string, delta: 1 | -1): number {
    const wasPinned = block.pinCounts !== undefined;
    const pinCounts = block.pinCounts ?? new Map<string, number>();
    const previousCount = pinCounts.get(scope) ?? 0;
    const count = previousCount + delta;
    if (count > 0) pinCounts.set(scope, count);
    else pinCounts.delete(scope);
    const isPinned = pinCounts.size > 0;
    block.pinCounts = isPinned ? pinCounts : undefined;
    if (isPinned !== wasPinned) for (const page of block.pages) this.pool.setPinned(page, isPinned);
    return previousCount === 0 || count === 0 ? delta * block.pages.length : 0;
  }

  private removeFromEvictable(checkpoint: Checkpoint): void {
    const last = this.evictable.pop()!;
    last.evictableIndex = checkpoint.evictableIndex;
    if (last !== checkpoint) this.evictable[last.evictableIndex] = last;
    checkpoint.evictableIndex = -1;
  }

  private changeOwners(block: StateBlock, treePage: number | undefined, checkpointDelta: number): void {
    const [wasCached, wasInCheckpoint] = [isCached(block), block.checkpointCount > 0];
    block.treePage = treePage;
    block.checkpointCount += checkpointDelta;
    this.pageCount += (Number(block.checkpointCount > 0) - Number(wasInCheckpoint)) * block.pages.length;
    if (!wasInCheckpoint && checkpointDelta > 0) this.addedPageCount += block.pages.length;
    this.updateLooseBlocks(block);
    if (isCached(block) === wasCached) return;
    for (const page of block.pages) {
      if (wasCached) this.pool.markUncached(page);
      else this.pool.markCached(page);
    }
  }

  private updateLooseBlocks(block: StateBlock): void {
    const isLoose = block.treePage !== undefined && block.checkpointCount === 0 && block.refCount === 0;
    if (isLoose) this.looseBlocks.add(block);
    else this.looseBlocks.delete(block);
  }
}
