import type { AccessRecord } from './access-record.ts';
import { AGE_BUCKET_COUNT, AGE_BUCKET_STARTS_MS } from './age-buckets.ts';
import type { GhostCache } from './ghost-cache.ts';
import { BASELINE_COUNT, getBaselineGroup, type ReuseModel } from './reuse-model.ts';

/** Bounds the work after an idle period. The other records are counted by later requests. */
const MAX_RECORDS_PER_BUCKET = 16;
const ROW_LENGTH = 1 + BASELINE_COUNT;

/**
 * Reports the idle segments that reach the middle of an age bucket. Counting them at its end would overestimate the
 * hazard, since reuse counts at once.
 */
export class SurvivalCounter {
  private readonly ghostCache: GhostCache;
  private readonly model: ReuseModel;
  /** By age bucket, the index of the next record to reach its middle. */
  private readonly nextIndices = new Float64Array(AGE_BUCKET_COUNT - 1);
  /** Each record's time and its idle weight by baseline. Most buckets need no more, which saves CPU cache misses. */
  private readonly rows: Float64Array;
  private readonly rowMask: number;

  constructor(ghostCache: GhostCache, model: ReuseModel) {
    this.ghostCache = ghostCache;
    this.model = model;
    const rowCount = 2 ** Math.ceil(Math.log2(ghostCache.maxRecords));
    this.rows = new Float64Array(rowCount * ROW_LENGTH);
    this.rowMask = rowCount - 1;
  }

  /** To be called for a new record, and when its segments are reused. */
  updateRecord({ index, timeMs, segments }: AccessRecord): void {
    const offset = this.getRowOffset(index);
    this.rows[offset] = timeMs;
    for (let group = 0; group < BASELINE_COUNT; group++) this.rows[offset + 1 + group] = 0;
    for (const segment of segments)
      this.rows[offset + 1 + getBaselineGroup(segment)]! += segment.idleBlockCount * segment.blockWeight;
  }

  /** The number of age buckets in which the survival of `record` has been reported. */
  countReportedBuckets(record: AccessRecord): number {
    let bucket = 0;
    while (bucket < this.nextIndices.length && this.nextIndices[bucket]! > record.index) bucket++;
    return bucket;
  }

  advance(timeMs: number): void {
    const { ghostCache, nextIndices, rows } = this;
    // A record passes the buckets in order.
    let maxIndex = ghostCache.endIndex;
    for (let bucket = 0; bucket < nextIndices.length && maxIndex > ghostCache.startIndex; bucket++) {
      const cutoffMs = timeMs - (AGE_BUCKET_STARTS_MS[bucket]! + AGE_BUCKET_STARTS_MS[bucket + 1]!) / 2;
      let index = Math.max(nextIndices[bucket]!, ghostCache.startIndex);
      const endIndex = Math.min(maxIndex, index + MAX_RECORDS_PER_BUCKET);
      while (index < endIndex && rows[this.getRowOffset(index)]! <= cutoffMs) this.reportSurvival(index++, bucket);
      nextIndices[bucket] = maxIndex = index;
    }
  }

  private reportSurvival(index: number, bucket: number): void {
    const offset = this.getRowOffset(index);
    for (let group = 0; group < BASELINE_COUNT; group++) {
      const idleWeight = this.rows[offset + 1 + group]!;
      if (idleWeight === 0 || this.model.tryRecordExpectedSurvival(group, bucket, idleWeight)) continue;
      for (const segment of this.ghostCache.getRecord(index).segments) {
        if (segment.idleBlockCount > 0 && getBaselineGroup(segment) === group)
          this.model.recordSurvival(segment, bucket);
      }
    }
  }

  private getRowOffset(index: number): number {
    return (index & this.rowMask) * ROW_LENGTH;
  }
}
