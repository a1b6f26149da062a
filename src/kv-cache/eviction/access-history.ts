import { type AccessRecord, SEGMENT_KINDS, type Segment, type SegmentKind } from './access-record.ts';
import { getAgeBucket } from './age-buckets.ts';
import { hashBlocks } from './block-hashes.ts';
import type { FinishedRequest } from './eviction-policy.ts';
import type { GhostCache, GhostNode } from './ghost-cache.ts';
import type { ReuseModel } from './reuse-model.ts';
import type { ScanDetector } from './scan-detector.ts';
import { SurvivalCounter } from './survival-counter.ts';

/** The clock advances at least this much per request, so that requests with equal timestamps keep their order. */
const MIN_CLOCK_STEP_MS = 1;
/** The weight of the latest request in a session's moving averages. */
const SMOOTHING_FACTOR = 0.3;
const MEAN_LENGTH_REQUESTS = 4096;
/** A tool call is reported within this many requests of its request's end. */
const MAX_REPORT_DELAY_REQUESTS = 1024;

/** Divides each finished request into segments, and reports their reuse and their survival to a `ReuseModel`. */
export class AccessHistory {
  private readonly ghostCache: GhostCache;
  private readonly model: ReuseModel;
  private readonly scanDetector: ScanDetector;
  private readonly hashBlockSize: number;
  /** The policy's clock and the tree's, at the last request. Only the tree's can go backward. */
  private timeMs = 0;
  private lastFinishedMs = 0;
  private meanBlockCount = 0;
  private readonly survivalCounter: SurvivalCounter;

  constructor(ghostCache: GhostCache, model: ReuseModel, scanDetector: ScanDetector, hashBlockSize: number) {
    this.ghostCache = ghostCache;
    this.model = model;
    this.survivalCounter = new SurvivalCounter(ghostCache, model);
    this.scanDetector = scanDetector;
    this.hashBlockSize = hashBlockSize;
  }

  /** Converts the tree's `clockMs` to the policy's clock. */
  getTimeMs(clockMs: number): number {
    return this.timeMs + Math.max(MIN_CLOCK_STEP_MS, clockMs - this.lastFinishedMs);
  }

  /** `request.length` must be positive. */
  recordRequest(request: FinishedRequest): AccessRecord {
    const { ghostCache, hashBlockSize } = this;
    this.timeMs = this.getTimeMs(request.finishedMs);
    this.lastFinishedMs = request.finishedMs;
    this.survivalCounter.advance(this.timeMs);

    const blockHashes = hashBlocks(request.tokens, request.length, hashBlockSize);
    const matchedNode = ghostCache.prepareInsertion(request.scope, blockHashes);
    const hasOutput = request.promptLength < request.length;
    const promptBlockCount = hasOutput ? Math.floor(request.promptLength / hashBlockSize) : blockHashes.length;
    const record = this.createRecord(request, matchedNode, blockHashes.length, promptBlockCount);
    const startTimeMs = this.timeMs - Math.max(0, request.finishedMs - request.startedMs);
    this.addReusedSegments(record, matchedNode, startTimeMs, promptBlockCount);
    addNewSegments(record, matchedNode.end, promptBlockCount);
    this.assignWeights(record);
    this.scanDetector.recordAccess(matchedNode, blockHashes.length);
    ghostCache.insert(record, matchedNode, blockHashes);
    this.survivalCounter.updateRecord(record);
    return record;
  }

  recordToolCall(requestId: number): void {
    const { ghostCache } = this;
    const startIndex = Math.max(ghostCache.startIndex, ghostCache.endIndex - MAX_REPORT_DELAY_REQUESTS);
    for (let index = ghostCache.endIndex - 1; index >= startIndex; index--) {
      const record = ghostCache.getRecord(index);
      if (record.requestId !== requestId || record.endReason === 'toolCall') continue;
      record.endReason = 'toolCall';
      return;
    }
  }

  private createRecord(
    { requestId, finishedMs, outputTokenCount, endReason }: FinishedRequest,
    matchedNode: GhostNode,
    blockCount: number,
    promptBlockCount: number,
  ): AccessRecord {
    const previous = matchedNode.segment?.record;
    const isNextTurn = continuesSession(matchedNode);
    const logOutputLength = Math.log2(1 + outputTokenCount);
    const isRelated = previous && (isNextTurn || 2 * matchedNode.end >= promptBlockCount);
    return {
      index: this.ghostCache.endIndex,
      requestId,
      timeMs: this.timeMs,
      finishedMs,
      blockCount,
      turn: isNextTurn ? previous!.turn + 1 : 0,
      logPromptLength: Math.log2(1 + promptBlockCount),
      logNewLength: Math.log2(1 + Math.max(0, promptBlockCount - matchedNode.end)),
      logOutputLength,
      logMeanOutputLength: isRelated ? smoothValue(previous.logMeanOutputLength, logOutputLength) : logOutputLength,
      endReason,
      segments: [],
      lastNode: undefined,
    };
  }

  /** Reports the reuse of the matched path, and groups its nodes by gap and by the magnitude of their access count. */
  private addReusedSegments(
    record: AccessRecord,
    matchedNode: GhostNode,
    startTimeMs: number,
    promptBlockCount: number,
  ): void {
    const { segments, turn } = record;
    let reusedBlockCount = 0;
    let end = matchedNode.end;
    let deepestNode = matchedNode;
    const getGapBucket = (node: GhostNode) => getAgeBucket(startTimeMs - node.segment!.record.timeMs);
    const getCountLevel = (node: GhostNode) => Math.clz32(1 + Math.max(turn, node.accessCount));
    for (let node = matchedNode; node.parent; node = node.parent as GhostNode) {
      const parent = node.parent as GhostNode;
      const previous = node.segment!;
      reusedBlockCount += node.tokens.length;
      if (parent.segment !== previous) {
        this.recordReuse(previous, reusedBlockCount, startTimeMs);
        reusedBlockCount = 0;
      }
      const isSameGap = parent.segment === previous || (parent.parent && getGapBucket(parent) === getGapBucket(node));
      if (isSameGap && getCountLevel(parent) === getCountLevel(node)) continue;
      const isHistory = (turn > 0 && segments.length === 0) || 2 * (end - node.start) >= promptBlockCount;
      const gapBucket = getGapBucket(node);
      const { meanGapBucket } = deepestNode.segment!;
      segments.push(
        createSegment(record, isHistory ? SEGMENT_KINDS.history : SEGMENT_KINDS.sharedPrefix, end, {
          accessCount: Math.max(turn, deepestNode.accessCount),
          gapBucket,
          meanGapBucket: meanGapBucket < 0 ? gapBucket : smoothValue(meanGapBucket, gapBucket),
        }),
      );
      end = node.start;
      deepestNode = parent;
    }
    segments.reverse();
  }

  private recordReuse(segment: Segment, blockCount: number, startTimeMs: number): void {
    const { record } = segment;
    const reportedBucketCount = this.survivalCounter.countReportedBuckets(record);
    this.model.recordReuse(segment, blockCount, startTimeMs - record.timeMs, reportedBucketCount);
    segment.idleBlockCount -= blockCount;
    this.survivalCounter.updateRecord(record);
  }

  /** A segment's weight is its relative length to the power 3/4. Hits count per token, but long segments are few. */
  private assignWeights({ segments, blockCount }: AccessRecord): void {
    this.meanBlockCount +=
      (blockCount - this.meanBlockCount) / Math.min(this.ghostCache.endIndex + 1, MEAN_LENGTH_REQUESTS);
    let start = 0;
    for (const segment of segments) {
      const length = segment.end - start;
      segment.idleBlockCount = length;
      segment.blockWeight = 1 / (this.meanBlockCount * Math.sqrt(Math.sqrt(length / this.meanBlockCount)));
      start = segment.end;
    }
  }
}

/** Whether the match extends a prefix that one request has accessed, or most of a prompt that has few branches. */
function continuesSession({ segment, accessCount, end, children }: GhostNode): boolean {
  if (!segment) return false;
  return accessCount === 1 || (2 * end >= segment.record.blockCount && (children?.size ?? 0) <= 2);
}

function addNewSegments(record: AccessRecord, matchLength: number, promptBlockCount: number): void {
  const { segments, turn, blockCount } = record;
  const session = turn > 0 ? segments.at(-1)! : { accessCount: 0, gapBucket: -1, meanGapBucket: -1 };
  if (matchLength < promptBlockCount) {
    const isFirst = turn === 0 && 2 * matchLength < promptBlockCount;
    const kind = isFirst ? SEGMENT_KINDS.firstPrompt : SEGMENT_KINDS.appendedPrompt;
    segments.push(createSegment(record, kind, promptBlockCount, session));
  }
  if (Math.max(matchLength, promptBlockCount) < blockCount)
    segments.push(createSegment(record, SEGMENT_KINDS.output, blockCount, session));
}

function createSegment(
  record: AccessRecord,
  kind: SegmentKind,
  end: number,
  { accessCount, gapBucket, meanGapBucket }: Pick<Segment, 'accessCount' | 'gapBucket' | 'meanGapBucket'>,
): Segment {
  return {
    record,
    kind,
    end,
    accessCount,
    gapBucket,
    meanGapBucket,
    idleBlockCount: 0,
    blockWeight: 0,
  };
}

function smoothValue(mean: number, value: number): number {
  return mean + SMOOTHING_FACTOR * (value - mean);
}
