import type { Prefix } from '../offload/protocol.ts';
import type { RadixNode } from '../radix-node.ts';
import { PUBLIC_SCOPE } from '../scope.ts';
import { AccessHistory } from './access-history.ts';
import type { Segment } from './access-record.ts';
import { AGE_BUCKET_COUNT, AGE_BUCKET_STARTS_MS, getAgeBucket } from './age-buckets.ts';
import { HASH_BLOCKS_PER_PAGE, hashBlocks } from './block-hashes.ts';
import { CandidateList } from './candidate-list.ts';
import type { EvictionPolicy, FinishedRequest } from './eviction-policy.ts';
import { GhostCache } from './ghost-cache.ts';
import { ReuseModel } from './reuse-model.ts';
import { ScanDetector } from './scan-detector.ts';

/** Ghost cache capacity as a multiple of the pool. It has a minimum: reuse distance does not shrink with the pool. */
const GHOST_CACHE_POOL_MULTIPLE = 16;
const MIN_GHOST_BLOCKS = 2 ** 18;
const MIN_GHOST_REQUESTS = 2 ** 14;
/** Comparing a sample keeps eviction in constant time, although every density changes with age. */
const SAMPLE_SIZE = 64;
/** Hit densities are estimates, so the oldest leaf is evicted unless another's density is lower by this factor. */
const HIT_DENSITY_MARGIN = 1.15;
/**
 * Each evicted page allows this many density updates, which accumulate up to a limit. While none are left, leaves are compared
 * by their expired densities, and only the two best choices are updated. That bounds the time per page for short prompts.
 */
const [UPDATES_PER_PAGE, MAX_UPDATE_BUDGET] = [0.5, 64 * SAMPLE_SIZE];
/** Beyond the budget, a sample computes the first density of this many leaves. */
const MAX_FIRST_UPDATES = 2;
/** Fewer requests than this support no estimate, so the oldest unprotected leaf is evicted. */
const WARMUP_REQUESTS = 6;

/** Evicts the leaf with the lowest hit density, as `ReuseModel` predicts it. */
export class LearnedPolicy implements EvictionPolicy {
  private readonly hashBlockSize: number;
  private readonly model = new ReuseModel();
  private readonly ghostCache: GhostCache;
  private readonly scanDetector: ScanDetector;
  private readonly history: AccessHistory;
  /** Those of the request whose path is being touched. */
  private segments: readonly Segment[] = [];
  private readonly candidates = new CandidateList();
  /** Each sample starts where the previous one ended. */
  private sampleIndex = 0;
  private updateBudget = MAX_UPDATE_BUDGET;
  /** It is part of the next sample, since the parent of a victim is often the next victim. */
  private exposedLeaf: RadixNode | undefined;
  /** Valid until the candidates change. A node is trimmed one page at a time, so it is selected repeatedly. */
  private victim: RadixNode | undefined;
  /** The last victim's segment, until a request finishes. */
  private victimSegment: Segment | undefined;

  constructor(pageCount: number, pageSize: number) {
    this.hashBlockSize = Math.ceil(pageSize / HASH_BLOCKS_PER_PAGE);
    this.ghostCache = new GhostCache(
      Math.max(MIN_GHOST_BLOCKS, GHOST_CACHE_POOL_MULTIPLE * pageCount * HASH_BLOCKS_PER_PAGE),
      Math.max(MIN_GHOST_REQUESTS, 2 * pageCount),
    );
    this.scanDetector = new ScanDetector(pageCount * HASH_BLOCKS_PER_PAGE);
    this.history = new AccessHistory(this.ghostCache, this.model, this.scanDetector, this.hashBlockSize);
  }

  onRequestFinished(request: FinishedRequest): number[] {
    this.victim = this.victimSegment = undefined;
    // Public prefixes are pinned, and a preempted sequence is recorded when it ends.
    const isRecorded = request.length > 0 && request.scope !== PUBLIC_SCOPE && request.endReason !== 'preempted';
    this.segments = isRecorded ? this.history.recordRequest(request).segments : [];
    return this.segments.slice(0, -1).map(({ end }) => end * this.hashBlockSize);
  }

  recordToolCall(requestId: number): void {
    this.history.recordToolCall(requestId);
    this.victim = this.victimSegment = undefined;
  }

  touch(node: RadixNode): void {
    node.segment = this.segments.find(({ end }) => end * this.hashBlockSize >= node.end);
    if (node.children) this.remove(node);
    else this.candidates.add(node);
  }

  markEvictable(node: RadixNode): void {
    this.candidates.add(node);
    this.exposedLeaf = node;
    this.victim = node.segment && node.segment === this.victimSegment ? node : undefined;
  }

  remove(node: RadixNode): void {
    this.candidates.remove(node);
    if (this.victim === node) this.victim = undefined;
    if (this.exposedLeaf === node) this.exposedLeaf = undefined;
  }

  selectVictim(clockMs: number): RadixNode | undefined {
    this.victim ??= this.sampleVictim(clockMs);
    this.victimSegment = this.victim?.segment;
    this.updateBudget = Math.min(MAX_UPDATE_BUDGET, this.updateBudget + UPDATES_PER_PAGE);
    return this.victim;
  }

  expire(cutoffMs: number): void {
    this.ghostCache.expire(cutoffMs);
  }

  deleteScopes(matchesScope: (scope: string) => boolean): void {
    this.ghostCache.deleteScopes(matchesScope);
  }

  deletePrefix({ scope, tokens }: Prefix): void {
    // The hash of a partial block would match no continuation.
    const length = tokens.length - (tokens.length % this.hashBlockSize);
    this.ghostCache.deletePrefix(scope, hashBlocks(tokens, length, this.hashBlockSize));
  }

  private sampleVictim(clockMs: number): RadixNode | undefined {
    const { candidates } = this;
    const { nodes } = candidates;
    const { isProtectionActive } = this.scanDetector;
    if (nodes.length === 0) return undefined;
    const timeMs = this.history.getTimeMs(clockMs);
    let victimIndex = this.exposedLeaf?.candidateIndex ?? -1;
    let oldestIndex = victimIndex;
    let minDensity = victimIndex < 0 ? Infinity : this.evaluateCandidate(victimIndex, clockMs);
    let firstUpdateCount = 0;
    for (let count = Math.min(SAMPLE_SIZE, nodes.length); count > 0; count--) {
      if (++this.sampleIndex >= nodes.length) this.sampleIndex = 0;
      const index = this.sampleIndex;
      if (oldestIndex < 0 || candidates.getAccessTimeMs(index) < candidates.getAccessTimeMs(oldestIndex))
        oldestIndex = index;
      let density = candidates.getCachedDensity(index, timeMs);
      const canUpdate = this.updateBudget >= 1;
      // A leaf that has no density yet can still be evicted as the oldest.
      if (density === 0 && !canUpdate && firstUpdateCount++ >= MAX_FIRST_UPDATES) continue;
      const isUpdateDue = density === 0 || (canUpdate && !candidates.isDensityCurrent(index, timeMs));
      if (isUpdateDue || (isProtectionActive && candidates.isReused(index)))
        density = this.evaluateCandidate(index, clockMs);
      if (victimIndex >= 0 && density >= minDensity) continue;
      victimIndex = index;
      minDensity = density;
    }
    minDensity = this.evaluateCandidate(victimIndex, clockMs);
    const oldestDensity = this.evaluateCandidate(oldestIndex, clockMs);
    const isWarmingUp = this.ghostCache.endIndex < WARMUP_REQUESTS && oldestDensity < Infinity;
    const evictsOldest = isWarmingUp || oldestDensity <= HIT_DENSITY_MARGIN * minDensity;
    return nodes[evictsOldest ? oldestIndex : victimIndex];
  }

  /** Returns the candidate's current hit density, and caches it in `candidates`. */
  private evaluateCandidate(index: number, clockMs: number): number {
    const { candidates } = this;
    const accessTimeMs = candidates.getAccessTimeMs(index);
    // It was preempted, and is expected to resume after as long as it has already waited.
    if (accessTimeMs === Infinity) return 1 / (1 + Math.abs(clockMs - candidates.nodes[index]!.lastAccessMs));
    if (candidates.isReused(index) && this.scanDetector.isProtectionActive) return Infinity;
    const timeMs = this.history.getTimeMs(clockMs);
    const ageMs = timeMs - accessTimeMs;
    if (!candidates.isDensityCurrent(index, timeMs)) {
      const bucket = getAgeBucket(ageMs);
      const { startDensity, endDensity } = this.model.computeDensities(candidates.nodes[index]!.segment!, bucket);
      candidates.cacheDensity(index, bucket, startDensity, endDensity);
      this.updateBudget = Math.max(0, this.updateBudget - 1);
    }
    // Beyond the last bucket, the density is inversely proportional to the age.
    return candidates.getCachedDensity(index, timeMs) * Math.min(1, AGE_BUCKET_STARTS_MS[AGE_BUCKET_COUNT]! / ageMs);
  }
}
