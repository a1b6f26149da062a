import type { GhostNode } from './ghost-cache.ts';

/** A scan is at least this many consecutive new prompts, which together fill this fraction of the pool. */
const MIN_SCAN_REQUESTS = 4;
const MIN_SCAN_POOL_FRACTION = 0.5;
/** The largest fraction of the pool that reused prefixes may occupy and still be protected during a scan. */
const MAX_PROTECTED_POOL_FRACTION = 0.25;
/** Unrelated prompts can share a prefix of about this fraction of their length. */
const INCIDENTAL_OVERLAP_FRACTION = 1 / 8;

/**
 * Provides scan resistance: detects a series of single-use prompts that would evict a small hot set. There are no
 * statistics for the first scan, so protecting the hot set is a heuristic. It ends when any prompt is accessed for
 * the second time.
 */
export class ScanDetector {
  private readonly poolBlockCount: number;
  /** Requests and new blocks since a prefix was last accessed for the second time. */
  private scanRequestCount = 0;
  private scanBlockCount = 0;
  /** Estimated size of the hot set when the scan began. */
  private hotBlockCount = 0;

  constructor(poolBlockCount: number) {
    this.poolBlockCount = poolBlockCount;
  }

  get isProtectionActive(): boolean {
    const isScan =
      this.scanRequestCount >= MIN_SCAN_REQUESTS && this.scanBlockCount >= MIN_SCAN_POOL_FRACTION * this.poolBlockCount;
    return isScan && this.hotBlockCount <= MAX_PROTECTED_POOL_FRACTION * this.poolBlockCount;
  }

  /** To be called before the ghost cache counts the request, which has `blockCount` blocks. */
  recordAccess(matchedNode: GhostNode, blockCount: number): void {
    const newBlockCount = blockCount - matchedNode.end;
    let repeatedBlockCount = 0;
    for (let node = matchedNode; node.accessCount === 1; node = node.parent as GhostNode)
      repeatedBlockCount += node.tokens.length;
    if (repeatedBlockCount > INCIDENTAL_OVERLAP_FRACTION * newBlockCount) {
      this.hotBlockCount =
        this.hotBlockCount * Math.exp(-this.scanBlockCount / this.poolBlockCount) + repeatedBlockCount;
      this.scanRequestCount = 0;
      this.scanBlockCount = 0;
    }
    this.scanRequestCount += Math.sign(newBlockCount);
    this.scanBlockCount += newBlockCount;
  }
}
