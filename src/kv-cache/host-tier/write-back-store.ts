import type { HostPool, PageCopy } from '../../common/page-layout.ts';
import type { KvCacheManager } from '../kv-cache-manager.ts';
import { HostPageCommitter } from './host-page-committer.ts';

const NO_PAGE = -1;

/**
 * Tracks where the KV of each entry is. An entry is a page number of the host tier's index. While the pool caches its KV,
 * it needs no host page. It gets one after the pool has evicted that page, and before the page is overwritten.
 */
export class WriteBackStore {
  readonly committer: HostPageCommitter;
  usedHostPageCount = 0;
  private readonly index: KvCacheManager;
  /** Both by entry. */
  private readonly hostPages: Int32Array;
  private readonly poolPages: Int32Array;
  /** The entries in each pool page. One that was extended in place also has the entry of its shorter version. */
  private readonly entriesByCachedPage = new Map<number, number[]>();
  /** In eviction order. */
  private readonly entriesByUnsavedPage = new Map<number, number[]>();
  /** The entries that have a host page and a cached pool page. Their host pages are the first to be reused. */
  private readonly duplicateEntries = new Set<number>();
  /** The entries whose pool page was overwritten when no host page was available. */
  private readonly lostEntries = new Set<number>();
  private hasDeletableLosses = false;

  /** See `HostPageCommitter` for `getSpareBytes`. */
  constructor(pool: KvCacheManager, index: KvCacheManager, hostPool: HostPool, getSpareBytes?: () => number) {
    this.index = index;
    this.hostPages = new Int32Array(index.pageCount).fill(NO_PAGE);
    this.poolPages = new Int32Array(index.pageCount).fill(NO_PAGE);
    this.committer = new HostPageCommitter(hostPool, () => this.tryReclaimHostPage(), getSpareBytes);
    pool.pages.setListener({ onPageEvicted: (page) => this.onPoolPageEvicted(page) });
    index.pages.setListener({ onPageFreed: (entry) => this.deleteEntry(entry) });
  }

  get hasUnsavedPages(): boolean {
    return this.entriesByUnsavedPage.size > 0;
  }

  /** Whether every entry is only in the pool, and still cached there. */
  get isUnused(): boolean {
    return this.usedHostPageCount === 0 && this.lostEntries.size === 0 && !this.hasUnsavedPages;
  }

  /** A load may have to save each page that it overwrites. While the tier can grow, it does not evict for that. */
  get maxLoadPageCount(): number {
    const { committer } = this;
    if (!this.hasUnsavedPages || !committer.canGrow) return Infinity;
    return Math.max(committer.freePages.length + this.duplicateEntries.size, committer.isBusy ? 0 : 1);
  }

  /** Gives `entry` the KV of `poolPage`, which must be cached. */
  setEntry(entry: number, poolPage: number): void {
    this.deleteEntry(entry);
    this.linkEntry(entry, poolPage);
  }

  /** Records that `poolPage`, which must be cached, has the same KV as `entry`. */
  linkEntry(entry: number, poolPage: number): void {
    this.unlinkEntry(entry);
    this.poolPages[entry] = poolPage;
    const entries = this.entriesByCachedPage.get(poolPage);
    if (entries) entries.push(entry);
    else this.entriesByCachedPage.set(poolPage, [entry]);
    if (this.hostPages[entry] !== NO_PAGE) this.duplicateEntries.add(entry);
  }

  /** The copies that must precede a write to `poolPages`. An entry for which there is no host page is lost. */
  takeRequiredSaves(poolPages: Iterable<number>): PageCopy[] {
    const saves: PageCopy[] = [];
    for (const page of poolPages) this.saveEvictedPage(page, saves);
    return saves;
  }

  /** The copies of about `maxCount` unsaved pages. While the tier can grow, they wait for memory instead of evicting. */
  takeSaves(maxCount: number): PageCopy[] {
    const { committer } = this;
    const saves: PageCopy[] = [];
    for (const page of this.entriesByUnsavedPage.keys()) {
      if (saves.length >= maxCount || (committer.freePages.length === 0 && committer.canGrow)) break;
      this.saveEvictedPage(page, saves);
    }
    return saves;
  }

  /** Resolves `copies` from entries to pool pages. `saves` must be started first. Without `loads`, an entry has no KV. */
  takeLoads(copies: readonly PageCopy[]): { saves: PageCopy[]; loads: PageCopy[] | undefined } {
    const saves = this.takeRequiredSaves(copies.map(({ to }) => to));
    for (const { from } of copies) if (this.needsSave(from)) this.saveEntry(from, saves);
    const loads = copies.map(({ from, to }) => ({ from: this.hostPages[from]!, to }));
    return { saves, loads: loads.some(({ from }) => from === NO_PAGE) ? undefined : loads };
  }

  /** Removes the lost entries from the index, except for those that are referenced. */
  deleteLostEntries(): void {
    if (this.hasDeletableLosses) this.index.pages.deletePages(this.lostEntries);
    this.hasDeletableLosses = false;
  }

  onEntriesReleased(): void {
    this.hasDeletableLosses = this.lostEntries.size > 0;
  }

  private onPoolPageEvicted(page: number): void {
    const entries = this.entriesByCachedPage.get(page);
    if (!entries) return;
    this.entriesByCachedPage.delete(page);
    for (const entry of entries) {
      if (this.duplicateEntries.delete(entry)) this.poolPages[entry] = NO_PAGE;
      else this.entriesByUnsavedPage.getOrInsert(page, []).push(entry);
    }
  }

  private saveEvictedPage(page: number, saves: PageCopy[]): void {
    for (let entries = this.entriesByUnsavedPage.get(page); entries?.length;) {
      const entry = entries[0]!;
      this.saveEntry(entry, saves);
      if (!this.needsSave(entry)) continue;
      this.unlinkEntry(entry);
      this.lostEntries.add(entry);
      this.hasDeletableLosses = true;
    }
  }

  private needsSave(entry: number): boolean {
    return this.hostPages[entry] === NO_PAGE && this.poolPages[entry] !== NO_PAGE;
  }

  /** The index's eviction policy may evict `entry` itself, which then needs no copy. */
  private saveEntry(entry: number, saves: PageCopy[]): void {
    const { freePages } = this.committer;
    while (freePages.length === 0) if (!this.tryReclaimHostPage() || !this.needsSave(entry)) return;
    const [from, to] = [this.poolPages[entry]!, freePages.pop()!];
    saves.push({ from, to });
    this.hostPages[entry] = to;
    this.usedHostPageCount++;
    if (this.entriesByCachedPage.get(from)?.includes(entry)) this.duplicateEntries.add(entry);
    else this.unlinkEntry(entry);
  }

  /** Takes one step towards a free host page. Returns false if there is none. */
  private tryReclaimHostPage(): boolean {
    const [entry] = this.duplicateEntries;
    if (entry === undefined) return this.usedHostPageCount > 0 && this.index.pages.tryEvict();
    this.freeHostPage(entry);
    return true;
  }

  private deleteEntry(entry: number): void {
    this.unlinkEntry(entry);
    if (this.hostPages[entry] !== NO_PAGE) this.freeHostPage(entry);
  }

  private freeHostPage(entry: number): void {
    this.committer.freePages.push(this.hostPages[entry]!);
    this.hostPages[entry] = NO_PAGE;
    this.duplicateEntries.delete(entry);
    this.usedHostPageCount--;
  }

  private unlinkEntry(entry: number): void {
    const page = this.poolPages[entry]!;
    this.poolPages[entry] = NO_PAGE;
    this.lostEntries.delete(entry);
    if (page !== NO_PAGE && !removeEntry(this.entriesByCachedPage, page, entry))
      removeEntry(this.entriesByUnsavedPage, page, entry);
  }
}

/** Returns whether `entry` was among those of `page`. */
function removeEntry(entriesByPage: Map<number, number[]>, page: number, entry: number): boolean {
  const entries = entriesByPage.get(page);
  if (!entries?.includes(entry)) return false;
  entries.splice(entries.indexOf(entry), 1);
  if (entries.length === 0) entriesByPage.delete(page);
  return true;
}
