export interface PageListener {
  /** The KV that was cached in `page` may be overwritten from now on. */
  onPageEvicted?(page: number): void;
  /** Not called for a placeholder page. */
  onPageFreed?(page: number): void;
}

/**
 * Reference counts and the free list of the KV pages. A page is free if it is neither referenced nor cached.
 *
 * Numbers from `pageCount` on are placeholder pages, which have no memory. They stand for the blocks of a model without
 * full attention, or for packed blocks. Only a pinned one counts, in `lockedCount`: it reserves the page to unpack it to.
 */
export class PagePool {
  readonly pageCount: number;
  /** The number of pages that at least one allocation references. */
  activeCount = 0;
  /** The number of pages that are referenced or pinned. */
  lockedCount = 0;
  /** The number of placeholder pages that are referenced or cached. */
  placeholderCount = 0;
  listener: PageListener | undefined;
  private readonly refCounts: number[];
  private readonly pinnedFlags: number[];
  /** Set for the pages that the radix tree or a checkpoint owns. */
  private readonly cachedFlags: number[];
  /** A stack, so that pages which are already resident in memory are reused before untouched ones. */
  private readonly freePages: number[];
  private readonly freePlaceholders: number[] = [];

  constructor(pageCount: number) {
    this.pageCount = pageCount;
    this.refCounts = new Array(pageCount).fill(0);
    this.pinnedFlags = new Array(pageCount).fill(0);
    this.cachedFlags = new Array(pageCount).fill(0);
    this.freePages = Array.from({ length: pageCount }, (_, index) => pageCount - 1 - index);
  }

  get freeCount(): number {
    return this.freePages.length;
  }

  isReferenced(page: number): boolean {
    return this.refCounts[page]! > 0;
  }

  isPinned(page: number): boolean {
    return this.pinnedFlags[page] === 1;
  }

  /** `page` must be full and cached, and `isPinned` must differ from its current state. */
  setPinned(page: number, isPinned: boolean): void {
    this.pinnedFlags[page] = Number(isPinned);
    if (!this.isReferenced(page) || page >= this.pageCount) this.lockedCount += isPinned ? 1 : -1;
  }

  /** Returns a free page with a reference count of 1. Requires `freeCount > 0`. */
  allocate(): number {
    const page = this.freePages.pop()!;
    this.retain(page);
    return page;
  }

  /** Returns a placeholder page with a reference count of 1. */
  allocatePlaceholder(): number {
    const page = this.freePlaceholders.pop() ?? this.refCounts.length;
    this.refCounts[page] = 1;
    this.cachedFlags[page] = 0;
    this.pinnedFlags[page] = 0;
    this.placeholderCount++;
    return page;
  }

  retain(page: number): void {
    if (this.refCounts[page]!++ > 0 || page >= this.pageCount) return;
    this.activeCount++;
    if (!this.pinnedFlags[page]) this.lockedCount++;
  }

  release(page: number): void {
    if (--this.refCounts[page]! > 0) return;
    if (!this.cachedFlags[page]) this.addToFreeList(page);
    if (page >= this.pageCount) return;
    this.activeCount--;
    if (!this.pinnedFlags[page]) this.lockedCount--;
  }

  markCached(page: number): void {
    this.cachedFlags[page] = 1;
  }

  markUncached(page: number): void {
    this.cachedFlags[page] = 0;
    this.listener?.onPageEvicted?.(page);
    if (!this.isReferenced(page)) this.addToFreeList(page);
  }

  private addToFreeList(page: number): void {
    if (page < this.pageCount) {
      this.freePages.push(page);
      this.listener?.onPageFreed?.(page);
    } else {
      this.freePlaceholders.push(page);
      this.placeholderCount--;
    }
  }
}
