import type { PageCopy } from '../../common/page-layout.ts';
import type { PagePool } from '../page-pool.ts';
import { type BucketItem, SizeBuckets } from './size-buckets.ts';

/** A page of the pool whose slots hold the KV of unrelated positions. Attention never reads it. */
interface PackedPage extends BucketItem {
  readonly number: number;
  /** They cover the page, in slot order. No two free extents are adjacent. */
  readonly extents: Extent[];
  usedSlotCount: number;
}

/** Consecutive slots of a packed page. */
export interface Extent extends BucketItem {
  readonly page: PackedPage;
  readonly slot: number;
  slotCount: number;
  /** The position of the token in `slot`. */
  position: number;
  /** The list that contains this extent, which the allocator keeps up to date. Undefined if the extent is free. */
  owner: Extent[] | undefined;
}

/** The tokens from position `start` to `end`, which are in one block. */
export interface OwnedRange {
  readonly owner: Extent[];
  readonly start: number;
  readonly end: number;
}

/** Allocates the slots of packed pages. It never takes a free page, and returns each empty page to the pool. */
export class SlotAllocator {
  pageCount = 0;
  usedSlotCount = 0;
  private readonly pool: PagePool;
  private readonly pageSize: number;
  /** By `usedSlotCount`. */
  private readonly pages: SizeBuckets<PackedPage>;
  /** By `slotCount`. */
  private readonly freeExtents: SizeBuckets<Extent>;

  constructor(pool: PagePool, pageSize: number) {
    this.pool = pool;
    this.pageSize = pageSize;
    this.pages = new SizeBuckets(pageSize);
    this.freeExtents = new SizeBuckets(pageSize);
  }

  get freeSlotCount(): number {
    return this.pageCount * this.pageSize - this.usedSlotCount;
  }

  /** Makes the cached page `number` a packed page, without a copy. It keeps `ranges`, which are adjacent and ascending. */
  addPage(number: number, ranges: readonly OwnedRange[]): void {
    const page: PackedPage = { number, extents: [], usedSlotCount: 0, bucketIndex: 0 };
    let slot = 0;
    const appendExtent = (slotCount: number, position: number, owner: Extent[] | undefined) => {
      if (slotCount === 0) return;
      const extent = { page, slot, slotCount, position, owner, bucketIndex: 0 };
      page.extents.push(extent);
      if (owner) owner.push(extent);
      else this.freeExtents.add(extent, slotCount);
      slot += slotCount;
    };
    appendExtent(ranges[0]!.start % this.pageSize, 0, undefined);
    for (const { owner, start, end } of ranges) appendExtent(end - start, start, owner);
    appendExtent(this.pageSize - slot, 0, undefined);
    this.pageCount++;
    this.pages.add(page, 0);
    this.changeUsedSlotCount(page, ranges.at(-1)!.end - ranges[0]!.start);
  }

  /** Shortens `extent` to `slotCount` slots. The rest becomes another extent with the same owner. */
  splitExtent(extent: Extent, slotCount: number): void {
    const { page, owner } = extent;
    const rest = {
      page,
      slot: extent.slot + slotCount,
      slotCount: extent.slotCount - slotCount,
      position: extent.position + slotCount,
      owner,
      bucketIndex: 0,
    };
    extent.slotCount = slotCount;
    page.extents.splice(page.extents.indexOf(extent) + 1, 0, rest);
    if (owner) owner.push(rest);
    else this.freeExtents.add(rest, rest.slotCount);
  }

  freeExtent(extent: Extent): void {
    const { page } = extent;
    const { extents } = page;
    removeFromOwner(extent);
    this.changeUsedSlotCount(page, -extent.slotCount);
    const index = extents.indexOf(extent);
    const firstIndex = index > 0 && !extents[index - 1]!.owner ? index - 1 : index;
    const lastIndex = index + 1 < extents.length && !extents[index + 1]!.owner ? index + 1 : index;
    const [first, last] = [extents[firstIndex]!, extents[lastIndex]!];
    if (first !== extent) this.freeExtents.delete(first, first.slotCount);
    if (last !== extent) this.freeExtents.delete(last, last.slotCount);
    first.slotCount = last.slot + last.slotCount - first.slot;
    extents.splice(firstIndex + 1, lastIndex - firstIndex);
    if (page.usedSlotCount > 0) this.freeExtents.add(first, first.slotCount);
    else this.deletePage(page);
  }

  /** Frees the page with the fewest used slots, by moving them to other pages. Requires `freeSlotCount >= pageSize`. */
  evacuatePage(pageCopies: PageCopy[]): void {
    const page = this.pages.findBestFit(0)!;
    for (const extent of page.extents) if (!extent.owner) this.freeExtents.delete(extent, extent.slotCount);
    for (const extent of page.extents) if (extent.owner) this.moveExtent(extent, pageCopies);
    this.deletePage(page);
  }

  /** Best fit keeps extents whole. One is split only if no free extent is large enough. */
  private moveExtent(source: Extent, pageCopies: PageCopy[]): void {
    for (let offset = 0; offset < source.slotCount;) {
      const count = source.slotCount - offset;
      const target = this.freeExtents.findBestFit(count)!;
      this.freeExtents.delete(target, target.slotCount);
      if (target.slotCount > count) this.splitExtent(target, count);
      target.position = source.position + offset;
      target.owner = source.owner;
      target.owner!.push(target);
      this.changeUsedSlotCount(target.page, target.slotCount);
      const slots = { from: source.slot + offset, to: target.slot, count: target.slotCount };
      pageCopies.push({ from: source.page.number, to: target.page.number, slots });
      offset += target.slotCount;
    }
    removeFromOwner(source);
  }

  private changeUsedSlotCount(page: PackedPage, delta: number): void {
    this.pages.delete(page, page.usedSlotCount);
    page.usedSlotCount += delta;
    this.usedSlotCount += delta;
    this.pages.add(page, page.usedSlotCount);
  }

  private deletePage(page: PackedPage): void {
    this.pages.delete(page, page.usedSlotCount);
    this.usedSlotCount -= page.usedSlotCount;
    this.pageCount--;
    this.pool.markUncached(page.number);
  }
}

function removeFromOwner(extent: Extent): void {
  extent.owner!.splice(extent.owner!.indexOf(extent), 1);
  extent.owner = undefined;
}
