import type { CopyFence, HostPool } from '../../common/page-layout.ts';

/** How often free memory is checked while the tier has any. */
export const MEMORY_CHECK_INTERVAL_MS = 250;
/** Servers that grow at the same time see the same spare memory, so each takes only this part of it between two checks. */
const MAX_GROWTH_FRACTION = 1 / 16;

/** Gives the host tier's pages memory as they are needed, and takes it back when the host runs short. */
export class HostPageCommitter {
  /** The commits that the driver refused. The tier stops growing at the first. */
  failureCount = 0;
  /** The unused pages that have memory. The caller takes pages from it, and returns them. */
  readonly freePages: number[] = [];
  private readonly hostPool: HostPool;
  private readonly tryReclaimPage: () => boolean;
  private readonly getSpareBytes: (() => number) | undefined;
  private readonly uncommittedPages: number[];
  private readonly committingPages = new Set<number>();
  private readonly pendingReleases: { readonly pages: readonly number[]; readonly fence: CopyFence }[] = [];
  private releasingCount = 0;
  /** The pages that may be committed before free memory is checked again. Negative if memory must be released. */
  private allowance = 0;
  private isMemoryShort = false;
  private lastCheckMs = -Infinity;

  /**
   * `tryReclaimPage` takes one step towards a free page, and returns false if there is none. `getSpareBytes` returns how
   * much more memory the tier may take, or how much it must release as a negative number.
   */
  constructor(hostPool: HostPool, tryReclaimPage: () => boolean, getSpareBytes?: () => number) {
    this.hostPool = hostPool;
    this.tryReclaimPage = tryReclaimPage;
    this.getSpareBytes = getSpareBytes;
    this.uncommittedPages = Array.from({ length: hostPool.pageCount }, (_, page) => page).reverse();
  }

  get committedCount(): number {
    return this.hostPool.pageCount - this.uncommittedPages.length - this.committingPages.size - this.releasingCount;
  }

  /** Whether a check could find memory to release. */
  get mayRelease(): boolean {
    return this.getSpareBytes !== undefined && this.committedCount > 0;
  }

  get isBusy(): boolean {
    return this.committingPages.size > 0 || this.releasingCount > 0;
  }

  /** While this is true, a save waits for memory instead of evicting. */
  get canGrow(): boolean {
    return this.committingPages.size > 0 || this.canCommit;
  }

  /** The pages that must be released, but are referenced. */
  get excessPageCount(): number {
    return Math.min(this.committedCount, Math.max(0, -this.allowance));
  }

  /** Works towards `freePageCount` free pages, within the host's spare memory. */
  update(freePageCount: number, nowMs: number): void {
    const missingCount = freePageCount - this.freePages.length - this.committingPages.size;
    const needsAllowance = missingCount > 0 && this.allowance === 0 && this.canCommit;
    // The wall clock can jump backward.
    const isCheckDue =
      Math.abs(nowMs - this.lastCheckMs) >= MEMORY_CHECK_INTERVAL_MS &&
      (this.mayRelease || this.isMemoryShort || missingCount > 0);
    if (needsAllowance || isCheckDue) this.checkMemory(nowMs);
    if (this.allowance < 0) this.releasePages();
    for (let count = Math.min(missingCount, this.allowance); count > 0 && this.canCommit; count--) {
      const page = this.uncommittedPages.pop()!;
      this.committingPages.add(page);
      this.allowance--;
      this.hostPool.submit(page, true);
    }
  }

  /** Adds the newly committed pages to `freePages`. */
  collectResults(): void {
    if (!this.isBusy) return;
    while (this.pendingReleases[0]?.fence.isComplete()) {
      for (const page of this.pendingReleases.shift()!.pages) this.hostPool.submit(page, false);
    }
    for (const { slot: page, isCommitted } of this.hostPool.takeResults()) {
      const wasCommitting = this.committingPages.delete(page);
      if (!wasCommitting) this.releasingCount--;
      else if (!isCommitted) this.failureCount++;
      if (isCommitted) this.freePages.push(page);
      else this.uncommittedPages.push(page);
    }
  }

  private get canCommit(): boolean {
    return this.uncommittedPages.length > 0 && !this.isMemoryShort && this.failureCount === 0;
  }

  private checkMemory(nowMs: number): void {
    const spareCount = Math.floor((this.getSpareBytes?.() ?? Infinity) / this.hostPool.pageBytes);
    // The reading may not include the changes in progress yet.
    this.allowance =
      spareCount < 0
        ? Math.min(0, spareCount + this.releasingCount)
        : Math.ceil(MAX_GROWTH_FRACTION * Math.max(0, spareCount - this.committingPages.size));
    this.isMemoryShort = this.allowance <= 0;
    this.lastCheckMs = nowMs;
  }

  private releasePages(): void {
    while (this.freePages.length < -this.allowance) if (!this.tryReclaimPage()) break;
    const pages = this.freePages.splice(0, -this.allowance);
    if (pages.length === 0) return;
    this.allowance += pages.length;
    this.releasingCount += pages.length;
    // A queued copy may still access them.
    this.pendingReleases.push({ pages, fence: this.hostPool.createFence() });
  }
}
