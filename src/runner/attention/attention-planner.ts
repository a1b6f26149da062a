import type { AttentionModule } from '../gpu/cuda/attention-module.ts';
import { KvPartitions, PARTITION_SIZES } from './kv-partitions.ts';
import { type KvRange, type KvSlice, splitRanges } from './split-ranges.ts';

// The sizes of TokenMetadata and WorkTile in native/cuda/attention-params.cuh.
export const TOKEN_METADATA_WORDS = 4;
export const WORK_TILE_WORDS = 8;
/** A shorter prefix costs less to read again than its partial results cost to write and merge. */
const MIN_SHARED_PREFIX_LENGTH = 192;
/** The same limit for queries of several tokens: the KV positions that sharing must save for each token. */
const MIN_SAVED_POSITIONS_PER_TOKEN = 32;
/** A longer query nearly fills its own tiles, so it gains nothing from sharing them. */
const MAX_SHARING_QUERY_TOKENS = 64;

export const isLongQuery = (tokenCount: number) => tokenCount > MAX_SHARING_QUERY_TOKENS;

/** Consecutive query tokens of one sequence. */
export interface AttentionQuery {
  readonly position: number;
  readonly tokenCount: number;
  /** Two sequences have the same KV up to the first difference in their `pages`. */
  readonly pages: readonly number[];
  /** Block `b` is in row `pageTableOffset + b` of the kernels' page table, unless it is before the window. */
  readonly pageTableOffset: number;
}

interface QueryRange extends KvRange {
  readonly firstToken: number;
  /** A query whose page table covers the range. */
  readonly query: AttentionQuery;
  /** The minimum position of its tokens. */
  readonly position: number;
}

/**
 * Divides a step's attention into work tiles of about equal cost. Sequences that share pages share the tiles that read
 * them (cascade attention), and a long sequence is spread over the whole GPU (split-KV). With batch invariance,
 * tiles start and end only where `KvPartitions` allows.
 */
export class AttentionPlanner {
  private readonly module: AttentionModule;
  private readonly windowSize: number;
  private readonly denseLength: number;
  private readonly partitions: KvPartitions | undefined;
  readonly tokenMetadata: Int32Array;
  readonly workTiles: Int32Array;
  /** The number of split-KV partial results in the last plan. */
  splitCount = 0;
  private ranges: QueryRange[] = [];
  private queries: readonly AttentionQuery[] = [];
  /** The batch index of each query's first token, followed by the batch's token count. */
  private queryStarts: number[] = [];

  /**
   * No work tile starts a whole KV tile before its window, so blocks that have left the window are never read. A token
   * at position `denseLength` or later gets metadata, but no work tile.
   */
  constructor(
    module: AttentionModule,
    windowSize: number,
    maxTokenCount: number,
    denseLength = Number.POSITIVE_INFINITY,
  ) {
    this.module = module;
    this.windowSize = windowSize;
    this.denseLength = denseLength;
    this.partitions = module.isBatchInvariant ? new KvPartitions(windowSize) : undefined;
    this.tokenMetadata = new Int32Array(maxTokenCount * TOKEN_METADATA_WORDS);
    // Each work tile either writes a partial result or is the only tile of one of its tokens.
    this.workTiles = new Int32Array((1 + module.maxSplitCount + maxTokenCount) * WORK_TILE_WORDS);
  }

  /** Only adjacent queries share work tiles. Returns the row count of `workTiles`, with its header. */
  buildPlan(queries: readonly AttentionQuery[]): number {
    this.queries = queries;
    this.queryStarts = [0];
    for (const { tokenCount } of queries) this.queryStarts.push(this.queryStarts.at(-1)! + tokenCount);
    const sharedLengths = queries.map((query, index) => this.getSharedLength(query, queries[index + 1]));
    // A larger `splitScale` needs fewer splits, and eventually none.
    for (let splitScale = 1; ; splitScale *= 2) {
      this.ranges = [];
      this.addRanges(0, queries.length, sharedLengths, splitScale);
      const slices = splitRanges(this.module, this.ranges, this.partitions, splitScale);
      this.splitCount = this.writeTokenMetadata();
      if (this.splitCount <= this.module.maxSplitCount) return this.writeWorkTiles(slices);
    }
  }

  private getSharedLength(a: AttentionQuery, b: AttentionQuery | undefined): number {
    const { pageSize } = this.module.spec;
    if (!b || isLongQuery(a.tokenCount) || isLongQuery(b.tokenCount)) return 0;
    if (Math.max(a.position + a.tokenCount, b.position + b.tokenCount) > this.denseLength) return 0;
    const fullPageCount = Math.floor(Math.min(a.position, b.position) / pageSize);
    let sharedPageCount = 0;
    while (sharedPageCount < fullPageCount && a.pages[sharedPageCount] === b.pages[sharedPageCount]) sharedPageCount++;
    return sharedPageCount * pageSize;
  }

  /** The start of the first KV tile after `parent` that a token at `position` attends to. */
  private getRangeStart(position: number, parent: KvRange | undefined): number {
    const { kvTileSize } = this.module;
    return Math.max(parent?.end ?? 0, Math.floor((position + 1 - this.windowSize) / kvTileSize) * kvTileSize);
  }

  /** Walks the prefix tree of queries [first, end). `sharedLengths[i]` is the prefix that `i` and `i + 1` share. */
  private addRanges(first: number, end: number, sharedLengths: number[], splitScale: number, parent?: KvRange): void {
    const firstToken = this.queryStarts[first]!;
    const tokenCount = this.queryStarts[end]! - firstToken;
    // The query with the lowest position, whose window therefore has every block that the others need.
    let query = this.queries[first]!;
    const addRange = (offset: number, count: number, start: number, kvEnd: number, tileShapeIndex: 0 | 1): KvRange => {
      const range = {
        firstToken: firstToken + offset,
        tokenCount: count,
        start,
        end: kvEnd,
        query,
        position: query.position + offset,
        parent,
        isShared: end > first + 1,
        tileShapeIndex,
        endSplit: 0,
      };
      this.ranges.push(range);
      return range;
    };
    if (end === first + 1) {
      const length = query.position + tokenCount - this.getRangeStart(query.position, parent);
      const tileShapeIndex = this.selectTileShape(tokenCount, length);
      const queryTileSize = this.module.tileShapes[tileShapeIndex]!.maxTokens;
      const denseCount = Math.max(0, Math.min(tokenCount, this.denseLength - query.position));
      for (let offset = 0; offset < denseCount; offset += queryTileSize) {
        const [position, count] = [query.position + offset, Math.min(queryTileSize, denseCount - offset)];
        addRange(offset, count, this.getRangeStart(position, parent), position + count, tileShapeIndex);
      }
      if (denseCount < tokenCount) addRange(denseCount, tokenCount - denseCount, 0, 0, tileShapeIndex);
      return;
    }
    let commonLength = Number.POSITIVE_INFINITY;
    for (let index = first + 1; index < end; index++) {
      commonLength = Math.min(commonLength, sharedLengths[index - 1]!);
      if (this.queries[index]!.position < query.position) query = this.queries[index]!;
    }
    const start = this.getRangeStart(query.position, parent);
    const sharedEnd = this.alignSharedLength(commonLength, splitScale);
    const range = this.isWorthSharing(first, end, sharedEnd - start, splitScale)
      ? addRange(0, tokenCount, start, sharedEnd, this.selectTileShape(tokenCount, sharedEnd - start))
      : parent;
    for (let branch = first, index = first; index < end; index++) {
      if (index < end - 1 && sharedLengths[index]! > commonLength) continue;
      this.addRanges(branch, index + 1, sharedLengths, splitScale, range);
      branch = index + 1;
    }
  }

  /** A prefix that ends with a segment needs fewer splits, if they are scarce. */
  private alignSharedLength(length: number, splitScale: number): number {
    if (!this.partitions) return length;
    return splitScale > 2 ? this.partitions.getSegmentStart(length) : this.partitions.getPartitionStart(length);
  }

  /** Whether queries [first, end) should read `length` positions through common tiles. */
  private isWorthSharing(first: number, end: number, length: number, splitScale: number): boolean {
    if (length < MIN_SHARED_PREFIX_LENGTH * splitScale) return false;
    const countQueryTiles = (count: number) =>
      Math.ceil(count / this.module.tileShapes[this.selectTileShape(count, length)]!.maxTokens);
    const tokenCount = this.queryStarts[end]! - this.queryStarts[first]!;
    let savedTileCount = -countQueryTiles(tokenCount);
    for (let index = first; index < end; index++) savedTileCount += countQueryTiles(this.queries[index]!.tokenCount);
    return savedTileCount * length >= MIN_SAVED_POSITIONS_PER_TOKEN * tokenCount;
  }

  /** For `tokenCount` tokens that attend to `length` positions. */
  private selectTileShape(tokenCount: number, length: number): 0 | 1 {
    const { tileShapes } = this.module;
    const m128 = tileShapes[1];
    const batchTokenCount = this.queryStarts[this.queries.length]!;
    if (!m128 || tokenCount <= tileShapes[0].maxTokens || batchTokenCount < m128.minBatchTokens) return 0;
    const workPerBlock = (Math.ceil(tokenCount / m128.maxTokens) * length) / m128.residentTileCount;
    return batchTokenCount >= m128.preferredBatchTokens || workPerBlock >= PARTITION_SIZES.MIN_SEGMENT_SIZE ? 1 : 0;
  }

  /** Returns the total number of splits. */
  private writeTokenMetadata(): number {
    const { pageSize } = this.module.spec;
    const { reservedSplitCount } = this.module;
    const metadata = this.tokenMetadata;
    let totalSplitCount = 0;
    for (const { isShared, query, position: firstPosition, firstToken, tokenCount, endSplit } of this.ranges) {
      if (isShared) continue;
      const splitCount = endSplit > 1 ? endSplit : 0;
      for (let token = firstToken; token < firstToken + tokenCount; token++, totalSplitCount += splitCount) {
        const position = firstPosition + token - firstToken;
        const offset = token * TOKEN_METADATA_WORDS;
        metadata[offset] = position;
        metadata[offset + 1] = query.pageTableOffset + Math.floor(position / pageSize);
        metadata[offset + 2] = reservedSplitCount + totalSplitCount;
        metadata[offset + 3] = splitCount;
      }
    }
    return totalSplitCount;
  }

  /** Orders tiles longest first, so that short ones fill the last wave. Returns the row count, with the header. */
  private writeWorkTiles(slices: KvSlice<QueryRange>[]): number {
    const words = this.workTiles;
    const tileCounts = [0, 0];
    let offset = WORK_TILE_WORDS;
    // There are far fewer distinct lengths than slices, so sorting groups is faster.
    const groups = Map.groupBy(
      slices,
      ({ range, length }) => (range.tileShapeIndex << 24) - Math.ceil(length / this.module.kvTileSize),
    );
    const sortedGroups = [...groups.keys()].sort((a, b) => a - b).map((key) => groups.get(key)!);
    for (const { range, start, length, splitIndex } of ([] as typeof slices).concat(...sortedGroups)) {
      const queryTileSize = this.module.tileShapes[range.tileShapeIndex]!.maxTokens;
      const endToken = range.firstToken + range.tokenCount;
      for (let token = range.firstToken; token < endToken; token += queryTileSize, offset += WORK_TILE_WORDS) {
        words[offset] = token;
        words[offset + 1] = Math.min(queryTileSize, endToken - token);
        words[offset + 2] = start;
        words[offset + 3] = start + length;
        words[offset + 4] = range.query.pageTableOffset;
        words[offset + 5] = splitIndex;
        words[offset + 6] = range.query.position;
        tileCounts[range.tileShapeIndex]!++;
      }
    }
    words.set([0, tileCounts[0]!, tileCounts[0]!, tileCounts[1]!]);
    return offset / WORK_TILE_WORDS;
  }
}
