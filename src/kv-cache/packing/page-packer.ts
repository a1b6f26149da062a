import type { PageCopy, SlotRange } from '../../common/page-layout.ts';
import type { RadixNode } from '../radix-node.ts';
import type { RadixTree } from '../radix-tree.ts';
import { PackingQueue } from './packing-queue.ts';
import { type OwnedRange, SlotAllocator } from './slot-allocator.ts';

/** Packed pages keep this fraction of their slots free, so that a moved extent rarely has to be split. */
const SPARE_SLOT_FRACTION = 1 / 16;

/** A `PageCopy` whose target page is still unknown. */
export type CopySource = Omit<PageCopy, 'to'>;

/**
 * Stores the idle blocks of short branches densely, when the pool has no free page. In the tree, a packed block has a
 * placeholder page. Each node on its path has its own tokens of that block in `extents`, so branches share those of
 * their ancestors.
 *
 * A placeholder never stands for more than one page of slots, and any `pageSize` free slots can be turned into a free
 * page. So packing never lowers the number of available pages.
 */
export class PagePacker {
  readonly queue: PackingQueue;
  readonly slots: SlotAllocator;
  private readonly tree: RadixTree;
  private readonly pageCopies: PageCopy[];
  /** The position at which each packed block starts, by its placeholder minus `pageCount`. */
  private readonly blockStarts: number[] = [];

  /** The packer appends its copies to `pageCopies`. */
  constructor(tree: RadixTree, pageCopies: PageCopy[]) {
    this.tree = tree;
    this.pageCopies = pageCopies;
    this.queue = new PackingQueue(tree);
    this.slots = new SlotAllocator(tree.pool, tree.pageSize);
  }

  /** Whether `page` is the placeholder of a packed block. */
  isPacked(page: number): boolean {
    return page >= this.tree.pool.pageCount;
  }

  /** Takes one step towards a free page without evicting anything. Returns false if there is none. */
  tryPack(): boolean {
    const { slots, tree } = this;
    if (this.tryEvacuate(Math.floor(SPARE_SLOT_FRACTION * slots.pageCount * tree.pageSize))) return true;
    const page = this.queue.takePage();
    if (page !== undefined) this.packPage(page);
    return page !== undefined;
  }

  /** Frees a packed page, if that leaves `spareSlotCount` free slots. */
  tryEvacuate(spareSlotCount: number): boolean {
    if (this.slots.freeSlotCount < this.tree.pageSize + spareSlotCount) return false;
    this.slots.evacuatePage(this.pageCopies);
    return true;
  }

  /** Where the first `slotCount` slots of a packed block are stored. `node` contains the last of them. */
  locateSlots(node: RadixNode, placeholder: number, slotCount: number): CopySource[] {
    const blockStart = this.getBlockStart(placeholder);
    const sources: { from: number; slots: SlotRange }[] = [];
    for (; node.end > blockStart; node = node.parent!) {
      for (const extent of node.extents!) {
        const to = extent.position - blockStart;
        if (to < 0 || to >= slotCount) continue;
        const count = Math.min(extent.slotCount, slotCount - to);
        sources.push({ from: extent.page.number, slots: { from: extent.slot, to, count } });
      }
    }
    return sources;
  }

  /** Replaces the placeholder of a full block with the page from `getPage`, which must get the KV in `sources`. */
  unpackBlock(placeholder: number, getPage: (sources: CopySource[]) => number): number {
    const { tree } = this;
    const owner = tree.pageOwners[placeholder]!;
    const sources = this.locateSlots(owner, placeholder, tree.pageSize);
    // The page that `getPage` allocates may have to be made from these slots.
    this.freeBlock(owner, placeholder);
    const page = getPage(sources);
    tree.replacePage(placeholder, page);
    tree.pool.markUncached(placeholder);
    return page;
  }

  /** Frees the slots that `node` has in a packed block, and those of the ancestors that no other branch needs. */
  freeBlock(node: RadixNode, placeholder: number): void {
    const blockStart = this.getBlockStart(placeholder);
    while (this.freeExtents(node, blockStart)) node = node.parent!;
  }

  /** `leaf` has been removed, and its parent has become the owner of `page`. */
  onPageInherited(leaf: RadixNode, page: number): void {
    if (this.isPacked(page)) this.freeExtents(leaf, this.getBlockStart(page));
    else this.queue.addPage(page);
  }

  /** Gives `upper` its part of the extents of `lower`, from which it has just been split. */
  splitExtents(upper: RadixNode, lower: RadixNode): void {
    const { extents, start } = lower;
    if (!extents) return;
    const divided = extents.find(({ position, slotCount }) => position < start && start < position + slotCount);
    if (divided) this.slots.splitExtent(divided, start - divided.position);
    upper.extents = extents.filter(({ position }) => position < start);
    lower.extents = extents.filter(({ position }) => position >= start);
    for (const owner of [upper.extents, lower.extents]) for (const extent of owner) extent.owner = owner;
    const isInBlock = start % this.tree.pageSize !== 0;
    upper.packedChildCount = Number(isInBlock && lower.extents.some(({ position }) => position === start));
  }

  private getBlockStart(placeholder: number): number {
    return this.blockStarts[placeholder - this.tree.pool.pageCount]!;
  }

  /** The page itself becomes a packed page, so packing needs no free page. */
  private packPage(page: number): void {
    const { tree } = this;
    const { pool, pageSize } = tree;
    const owner = tree.pageOwners[page]!;
    const blockStart = tree.getBlockStart(owner, page);
    const ranges: OwnedRange[] = [];
    for (let node = owner; ; node = node.parent!) {
      const [start, end] = [Math.max(node.start, blockStart), Math.min(node.end, blockStart + pageSize)];
      node.extents ??= [];
      ranges.push({ owner: node.extents, start, end });
      if (start === blockStart || node.parent!.packedChildCount++ > 0) break;
    }
    const placeholder = pool.allocatePlaceholder();
    this.blockStarts[placeholder - pool.pageCount] = blockStart;
    tree.replacePage(page, placeholder);
    pool.release(placeholder);
    pool.listener?.onPageEvicted?.(page);
    this.slots.addPage(page, ranges.reverse());
  }

  /** Returns whether `node` was the last child that needed its parent's slots in the block. */
  private freeExtents(node: RadixNode, blockStart: number): boolean {
    const blockEnd = blockStart + this.tree.pageSize;
    const extents = node.extents!.filter(({ position }) => position >= blockStart && position < blockEnd);
    for (const extent of extents) this.slots.freeExtent(extent);
    if (node.extents!.length === 0) node.extents = undefined;
    return node.start > blockStart && --node.parent!.packedChildCount === 0;
  }
}
