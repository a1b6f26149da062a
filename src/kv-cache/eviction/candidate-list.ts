import type { RadixNode } from '../radix-node.ts';
import { isReusedSegment } from './access-record.ts';
import { AGE_BUCKET_STARTS_MS, getBucketWidthMs } from './age-buckets.ts';

/** The offsets in a row. Until its expiry, a node's hit density is linear in time, and ends at `END_DENSITY`. */
const [ACCESS_TIME_MS, IS_REUSED, END_DENSITY, DENSITY_SLOPE, DENSITY_EXPIRY_MS] = [0, 1, 2, 3, 4];
const ROW_LENGTH = 5;
const INITIAL_ROW_COUNT = 64;

/**
 * The leaves that may be evicted. Their order is random, so consecutive ones are a fair sample. A node's
 * `candidateIndex` is its index in `nodes` and in `rows`. Sampling reads only the rows, which saves CPU cache misses.
 */
export class CandidateList {
  readonly nodes: RadixNode[] = [];
  private rows = new Float64Array(INITIAL_ROW_COUNT * ROW_LENGTH);
  private randomState = 1;

  /** Also updates a node that is present. */
  add(node: RadixNode): void {
    if (node.candidateIndex < 0) this.insertAtRandom(node);
    const { rows } = this;
    const { segment } = node;
    const offset = node.candidateIndex * ROW_LENGTH;
    rows[offset + ACCESS_TIME_MS] = segment?.record.timeMs ?? Infinity;
    rows[offset + IS_REUSED] = segment && isReusedSegment(segment) ? 1 : 0;
    rows[offset + END_DENSITY] = rows[offset + DENSITY_SLOPE] = rows[offset + DENSITY_EXPIRY_MS] = 0;
  }

  remove(node: RadixNode): void {
    if (node.candidateIndex < 0) return;
    this.moveCandidate(this.nodes.length - 1, node.candidateIndex);
    this.nodes.pop();
    node.candidateIndex = -1;
  }

  /** On the policy's clock. Infinity for a node without a segment. */
  getAccessTimeMs(index: number): number {
    return this.rows[index * ROW_LENGTH + ACCESS_TIME_MS]!;
  }

  isReused(index: number): boolean {
    return this.rows[index * ROW_LENGTH + IS_REUSED] === 1;
  }

  isDensityCurrent(index: number, timeMs: number): boolean {
    return timeMs < this.rows[index * ROW_LENGTH + DENSITY_EXPIRY_MS]!;
  }

  /** After its expiry, the density keeps its last value. It is 0 until the first `cacheDensity`. */
  getCachedDensity(index: number, timeMs: number): number {
    const { rows } = this;
    const offset = index * ROW_LENGTH;
    const remainingMs = rows[offset + DENSITY_EXPIRY_MS]! - timeMs;
    return rows[offset + END_DENSITY]! - (remainingMs > 0 ? rows[offset + DENSITY_SLOPE]! * remainingMs : 0);
  }

  /** The two densities are those at the ends of the node's age `bucket`. */
  cacheDensity(index: number, bucket: number, startDensity: number, endDensity: number): void {
    const { rows } = this;
    const offset = index * ROW_LENGTH;
    rows[offset + END_DENSITY] = endDensity;
    rows[offset + DENSITY_SLOPE] = (endDensity - startDensity) / getBucketWidthMs(bucket);
    rows[offset + DENSITY_EXPIRY_MS] = rows[offset + ACCESS_TIME_MS]! + AGE_BUCKET_STARTS_MS[bucket + 1]!;
  }

  /** One step of the Fisher-Yates shuffle. A linear congruential generator keeps replays deterministic. */
  private insertAtRandom(node: RadixNode): void {
    const { length } = this.nodes;
    if (length * ROW_LENGTH === this.rows.length) {
      const rows = new Float64Array(2 * this.rows.length);
      rows.set(this.rows);
      this.rows = rows;
    }
    this.randomState = (Math.imul(this.randomState, 1664525) + 1013904223) | 0;
    const index = Math.floor(((this.randomState >>> 0) / 2 ** 32) * (length + 1));
    if (index < length) this.moveCandidate(index, length);
    this.nodes[index] = node;
    node.candidateIndex = index;
  }

  private moveCandidate(from: number, to: number): void {
    const { nodes, rows } = this;
    nodes[to] = nodes[from]!;
    nodes[to].candidateIndex = to;
    for (let offset = 0; offset < ROW_LENGTH; offset++)
      rows[to * ROW_LENGTH + offset] = rows[from * ROW_LENGTH + offset]!;
  }
}
