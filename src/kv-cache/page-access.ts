import { pruneSubtree, tryEvict } from './eviction/evict-page.ts';
import type { PageListener } from './page-pool.ts';
import type { PrefixCache } from './prefix-cache.ts';

/** A tier that copies pages after their eviction, and before they are overwritten. */
export interface WriteBackTier {
  readonly hasUnsavedPages: boolean;
  /** Starts the copies of those of `pages` that are unsaved. */
  savePages(pages: Iterable<number>): void;
}

/** The operations on single pages that the host tier needs, in the pool and in its index. */
export class PageAccess {
  writeBackTier: WriteBackTier | undefined;
  private readonly cache: PrefixCache;

  constructor(cache: PrefixCache) {
    this.cache = cache;
  }

  setListener(listener: PageListener): void {
    this.cache.pool.listener = listener;
  }

  /** Must precede every write to a page. `listPages` is called only if some evicted page is unsaved. */
  prepareWrites(listPages: () => Iterable<number>): void {
    if (this.writeBackTier?.hasUnsavedPages) this.writeBackTier.savePages(listPages());
  }

  /** Evicts a leaf's last page, a checkpoint or a window block. Returns false if nothing is evictable. */
  tryEvict(): boolean {
    return tryEvict(this.cache.tree);
  }

  /** Evicts until `freeCount` pages, which must be available, are free. The newly freed ones are allocated last. */
  evictAhead(freeCount: number): void {
    const { cache } = this;
    if (cache.pool.freeCount >= freeCount) return;
    for (const page of cache.withholdPages(freeCount).reverse()) cache.pool.release(page);
  }

  /** Deletes the prefixes and checkpoints that contain one of `pages`, except for the parts that are referenced. */
  deletePages(pages: ReadonlySet<number>): void {
    const { tree } = this.cache;
    const { checkpoints, pageOwners } = tree;
    // A page without an owner is in a window block or a state.
    if (checkpoints && pages.values().some((page) => !pageOwners[page])) checkpoints.deletePages(pages);
    for (const page of pages) {
      const owner = pageOwners[page];
      if (!owner || tree.pool.isReferenced(page)) continue;
      pruneSubtree(tree, owner, (node) => node !== owner);
      // A parent that ends inside the page inherits it.
      for (let node = pageOwners[page]; node && !node.children; node = pageOwners[page]) tree.removeLastPage(node);
    }
  }
}
