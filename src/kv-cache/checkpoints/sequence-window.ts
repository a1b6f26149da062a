import {
  type CacheGroups,
  getFirstWindowBlock,
  getWindowBlockCount,
  type WindowPageTable,
} from '../../common/cache-groups.ts';
import type { KvAllocation } from '../kv-allocation.ts';
import { PUBLIC_SCOPE } from '../scope.ts';
import type { BlockAllocator } from './block-allocator.ts';
import type { ResumePoint, StateBlock } from './checkpoint.ts';

type SlidingWindow = NonNullable<CacheGroups['slidingWindow']>;

/** The window blocks of one running sequence. It releases each block once no later token attends to it. */
export class SequenceWindow {
  firstBlockIndex: number;
  readonly blocks: StateBlock[];
  private readonly allocator: BlockAllocator;
  private readonly group: SlidingWindow;
  private readonly pageSize: number;

  /** The pages that a sequence of `tokenCount` tokens allocates when it resumes at `position`. */
  static countNewPages(group: SlidingWindow, pageSize: number, position: number, tokenCount: number): number {
    const firstIndex = getFirstWindowBlock(group.windowSize, pageSize, position);
    const endIndex = getReservedEndIndex(group, pageSize, firstIndex, tokenCount);
    return (endIndex - Math.floor(position / pageSize)) * group.pagesPerBlock;
  }

  /** Shares the full blocks of `point`, and copies its partial block. The pages must be available. */
  constructor(allocator: BlockAllocator, group: SlidingWindow, { position, windowBlocks }: ResumePoint) {
    this.allocator = allocator;
    this.group = group;
    this.pageSize = allocator.tree.pageSize;
    this.firstBlockIndex = this.getFirstIndex(position);
    this.blocks = windowBlocks.map((block, offset) =>
      (this.firstBlockIndex + offset + 1) * this.pageSize > position
        ? allocator.copy(block)
        : allocator.store.retain(block),
    );
  }

  /** The position up to which the sequence has blocks. */
  get capacity(): number {
    return (this.firstBlockIndex + this.blocks.length) * this.pageSize;
  }

  /** The pages that `reserve` allocates. */
  countMissingPages(tokenCount: number): number {
    const endIndex = getReservedEndIndex(this.group, this.pageSize, this.firstBlockIndex, tokenCount);
    return Math.max(0, endIndex - this.firstBlockIndex - this.blocks.length) * this.group.pagesPerBlock;
  }

  /** Holds one whole window, which always covers the next token. */
  reserve(tokenCount: number): void {
    this.extend(getReservedEndIndex(this.group, this.pageSize, this.firstBlockIndex, tokenCount) * this.pageSize);
  }

  /** Allocates blocks up to `end`, as far as pages are available. Returns the position that they reach. */
  extend(end: number): number {
    while (this.capacity < end) {
      const block = this.allocator.tryAllocate(this.group.pagesPerBlock);
      if (!block) return this.capacity;
      this.blocks.push(block);
    }
    return end;
  }

  /** The table of a step that starts at `position`. */
  toTable(position: number): WindowPageTable {
    const firstBlockIndex = this.getFirstIndex(position);
    const offset = firstBlockIndex - this.firstBlockIndex;
    return offset === 0 ? this : { firstBlockIndex, blocks: this.blocks.slice(offset) };
  }

  /** The blocks of a checkpoint at `position`. */
  getBlocks(position: number): StateBlock[] {
    const { firstBlockIndex, pageSize } = this;
    return this.blocks.slice(
      this.getFirstIndex(position) - firstBlockIndex,
      Math.ceil(position / pageSize) - firstBlockIndex,
    );
  }

  /**
   * Attaches the blocks of the tokens from `start` on to their tree pages. A full block that another sequence attached
   * first replaces this sequence's copy.
   */
  publish({ scope, pages, length }: KvAllocation, start: number): void {
    const { store, tree } = this.allocator;
    const { firstBlockIndex, pageSize } = this;
    for (let index = Math.max(firstBlockIndex, Math.floor(start / pageSize)); index * pageSize < length; index++) {
      const [page, block] = [pages[index]!, this.blocks[index - firstBlockIndex]!];
      const attached = store.getWindowBlock(page);
      if (attached && attached !== block) {
        this.blocks[index - firstBlockIndex] = store.retain(attached);
        store.release(block);
      } else if (block.treePage === undefined && tree.pageOwners[page]) {
        // Otherwise one tenant's request would change another's hits.
        if (scope === PUBLIC_SCOPE || !tree.isPublicPage(page)) store.attachWindowBlock(page, block);
      }
    }
  }

  /** Releases the blocks before the window of the token at `position`. */
  slide(position: number): void {
    for (const firstIndex = this.getFirstIndex(position); this.firstBlockIndex < firstIndex; this.firstBlockIndex++) {
      this.allocator.store.release(this.blocks.shift()!);
    }
  }

  /**
   * The blocks into which a sequence with `length` tokens loads the window at `position`. They are its own blocks, and
   * no computed token's slot changes, so the load can be abandoned. Undefined if too few pages are available.
   */
  prepareLoad(length: number, position: number): StateBlock[] | undefined {
    const offset = this.countPassedBlocks(length, position);
    const blockCount = Math.ceil(position / this.pageSize) - this.getFirstIndex(position);
    const missingCount = offset + blockCount - this.blocks.length;
    if (missingCount * this.group.pagesPerBlock > this.allocator.availablePageCount) return undefined;
    this.extend((this.firstBlockIndex + offset + blockCount) * this.pageSize);
    return this.blocks.slice(offset, offset + blockCount);
  }

  /** Makes the blocks from `prepareLoad` the window. */
  finishLoad(length: number, position: number): void {
    for (const block of this.blocks.splice(0, this.countPassedBlocks(length, position))) {
      this.allocator.store.release(block);
    }
    this.firstBlockIndex = this.getFirstIndex(position);
  }

  free(): void {
    for (const block of this.blocks.splice(0)) this.allocator.store.release(block);
  }

  /** The blocks that hold some of the first `length` tokens and precede the window at `position`. */
  private countPassedBlocks(length: number, position: number): number {
    return Math.min(Math.ceil(length / this.pageSize), this.getFirstIndex(position)) - this.firstBlockIndex;
  }

  private getFirstIndex(position: number): number {
    return getFirstWindowBlock(this.group.windowSize, this.pageSize, position);
  }
}

function getReservedEndIndex(group: SlidingWindow, pageSize: number, firstIndex: number, tokenCount: number): number {
  return Math.min(Math.ceil(tokenCount / pageSize), firstIndex + getWindowBlockCount(group.windowSize, pageSize));
}
