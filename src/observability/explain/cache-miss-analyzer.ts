import { getCommonPrefixLength } from '../../common/radix.ts';
import { CAUSE_FIXES } from './advice.ts';
import type { AnalyzedRequest } from './analyzed-request.ts';
import { computeChatChecksums, getPreviousTurnChecksum } from './chat-checksums.ts';
import {
  type ChangeSource,
  type CurrentPrompt,
  findMissedTokens,
  getChangeSource,
  MIN_MISSED_TOKENS,
  MIN_STATIC_MISSED_TOKENS,
  type TokenDecodeFunction,
} from './divergence.ts';
import type { CacheDiagnosis, WarningKind } from './explanation.ts';
import { hasExpired, type MatchPath, PromptHistory, type PromptRecord } from './prompt-history.ts';
import { RecomputedTextDetector } from './recomputed-text-detector.ts';
import { detectCacheStampede, detectVendorCacheWarning, UnreadWriteDetector } from './warning-detectors.ts';

/** The minimum reuse of the client's own text that counts as a hit. */
const MIN_HIT_TOKENS = 32;

export interface MissAnalysis {
  readonly diagnosis: CacheDiagnosis;
  readonly warnings: readonly WarningKind[];
  /** Whether it reused more than the template's preamble, regardless of any later miss. */
  readonly isHit: boolean;
  readonly promptRecord: PromptRecord;
  /** Arrival time of the request in `diagnosis.comparedWith`. */
  readonly comparedAtMs: number | undefined;
  /** The latest earlier request with an identical prompt. */
  readonly previousAttempt: PromptRecord | undefined;
}

/** The result of comparing a prompt with an earlier one that the client specified. */
export interface PromptComparison {
  /** The first change. Absent if the prompt repeats or extends the other, or differs only in its last message. */
  readonly changeSource?: ChangeSource;
  /** The other prompt's tokens that this one could have reused, and how many of those it did not. */
  readonly reusableTokens: number;
  readonly missedTokens: number;
}

/** A possible diagnosis. The one with the most `lostTokens` is reported. */
type CandidateCause = Pick<CacheDiagnosis, 'reason' | 'lostTokens' | 'divergence' | 'fix'> & {
  readonly previousRecord: PromptRecord | undefined;
};

/** Diagnoses one tenant's cache misses by comparing each prompt with earlier ones in its scope, in start order. */
export class CacheMissAnalyzer {
  private readonly decode: TokenDecodeFunction;
  private readonly history: PromptHistory;
  private readonly recomputedText: RecomputedTextDetector;
  private readonly unreadWrites = new UnreadWriteDetector();

  constructor(decode: TokenDecodeFunction, maxTokens: number) {
    this.decode = decode;
    this.history = new PromptHistory(maxTokens);
    this.recomputedText = new RecomputedTextDetector(Math.ceil(maxTokens / 8));
  }

  analyzeRequest(analyzedRequest: AnalyzedRequest): MissAnalysis {
    const { id, atMs, tokens, chat, layout, leases, timeline, reusedTokens } = analyzedRequest;
    const scope = analyzedRequest.request.cacheScope ?? '';
    const matchPath = this.history.matchPrefix(scope, tokens);
    const checksums = chat && layout && computeChatChecksums(chat, layout);
    const hasBreakpoints = leases.length > 0;
    const promptRecord: PromptRecord = {
      id,
      scope,
      atMs,
      tokenCount: tokens.length,
      checksums,
      hasBreakpoints,
      timeline,
      waiterCount: 0,
      truncationCount: 0,
    };
    const isHit = isReuseBeyondTemplate(analyzedRequest, reusedTokens);
    const candidates = analyzedRequest.canReuse
      ? [
          findMissingState(analyzedRequest, matchPath),
          findEvictedPrefix(analyzedRequest, matchPath),
          ...this.findDivergences(analyzedRequest, promptRecord, matchPath),
        ]
      : [];
    const [largestMiss] = candidates.filter((miss) => miss !== undefined).sort((a, b) => b.lostTokens - a.lostTokens);
    const warnings = [
      detectVendorCacheWarning(analyzedRequest, matchPath),
      detectCacheStampede(analyzedRequest, matchPath) && 'cold_burst',
      this.unreadWrites.recordRequest(analyzedRequest, matchPath) && 'writes_never_read',
    ].filter((kind): kind is WarningKind => Boolean(kind));
    const last = matchPath.nodes.at(-1);
    const previousAttempt =
      last && last.end === tokens.length && matchPath.tokenCount === tokens.length ? last.lastEndedBy : undefined;
    this.history.insert(promptRecord, tokens, matchPath, reusedTokens, leases);
    const { previousRecord, ...diagnosis } = largestMiss ?? {
      reason: isHit ? 'hit' : 'first_seen',
      lostTokens: 0,
      previousRecord: undefined,
    };
    return {
      diagnosis: { ...diagnosis, comparedWith: previousRecord?.id },
      comparedAtMs: previousRecord?.atMs,
      warnings,
      isHit,
      promptRecord,
      previousAttempt,
    };
  }

  /** Returns the length of the longest prefix of `tokens` that an earlier prompt had. */
  getMatchLength(scope: string, tokens: Int32Array): number {
    return this.history.matchPrefix(scope, tokens).tokenCount;
  }

  /** Returns `undefined` if `previousRecord` is in another scope or has been evicted from the history. */
  comparePrompts(
    analyzedRequest: AnalyzedRequest,
    { promptRecord }: MissAnalysis,
    previousRecord: PromptRecord,
  ): PromptComparison | undefined {
    const { tokens, layout, reusedTokens, missingCheckpointTokens } = analyzedRequest;
    const matchedTokens = getMatchedTokens(analyzedRequest);
    const previous = { tokens: this.history.getTokens(previousRecord), checksums: previousRecord.checksums };
    if (previousRecord.scope !== promptRecord.scope || previous.tokens.length < previousRecord.tokenCount)
      return undefined;
    const sharedTokens = getCommonPrefixLength(tokens, previous.tokens);
    const changeSource =
      getChangeSource(layout?.locateToken(sharedTokens), promptRecord.checksums, previousRecord.checksums) ??
      'messages';
    const [currentMessages = [], previousMessages = []] = [
      promptRecord.checksums?.messages,
      previousRecord.checksums?.messages,
    ];
    const current = {
      tokens,
      layout,
      reusedTokens: matchedTokens,
      checksums: promptRecord.checksums,
      isNextTurn: false,
      hasRecomputedText: false,
    };
    const changesOnlyLastMessage =
      isReuseBeyondTemplate(analyzedRequest, matchedTokens) &&
      changeSource === 'messages' &&
      getCommonPrefixLength(currentMessages, previousMessages) >=
        Math.max(currentMessages.length, previousMessages.length) - 1;
    const isContinuation =
      previousMessages.length > 0 &&
      getCommonPrefixLength(currentMessages, previousMessages) ===
        Math.min(currentMessages.length, previousMessages.length) &&
      changeSource !== 'tools';
    const differsOnlyAtEnd = changesOnlyLastMessage || isContinuation;
    const isDiverged =
      sharedTokens < Math.min(tokens.length, previousRecord.tokenCount) &&
      (!differsOnlyAtEnd || findMissedTokens(current, previous, this.decode));
    // A prompt's last token is always computed.
    const reusableTokens = Math.min(isDiverged ? previousRecord.tokenCount : sharedTokens, tokens.length - 1);
    // Two questions often start with the same few words, which no checkpoint covers.
    const isMinorLoss = !isDiverged && missingCheckpointTokens < MIN_MISSED_TOKENS;
    const missedTokens = Math.max(0, reusableTokens - (isMinorLoss ? matchedTokens : reusedTokens));
    return { changeSource: isDiverged ? changeSource : undefined, reusableTokens, missedTokens };
  }

  expire(cutoffMs: number): void {
    this.history.expire(cutoffMs);
    this.recomputedText.expire(cutoffMs);
  }

  /** Compares with the earlier prompt that has the longest common prefix, and the one most similar to the suffix. */
  private findDivergences(
    analyzedRequest: AnalyzedRequest,
    { scope, checksums }: PromptRecord,
    matchPath: MatchPath,
  ): (CandidateCause | undefined)[] {
    const { tokens, chat, layout, feature, atMs } = analyzedRequest;
    const reusedTokens = getMatchedTokens(analyzedRequest);
    if (tokens.length - matchPath.tokenCount < MIN_STATIC_MISSED_TOKENS) return [];
    const previousTurn = chat && checksums && getPreviousTurnChecksum(chat, checksums);
    const isNextTurn = previousTurn !== undefined && this.history.hasChat(scope, previousTurn);
    const hasRecomputedText =
      !isNextTurn && this.recomputedText.recordPrompt(`${feature} ${scope}`, tokens, matchPath.tokenCount, atMs);
    const current: CurrentPrompt = { tokens, layout, checksums, reusedTokens, isNextTurn, hasRecomputedText };
    const continuedNode = matchPath.nodes.findLast((node) => node.lastEndedBy && node.end <= matchPath.tokenCount);
    const nearest = matchPath.nodes.at(-1)?.lastUsedBy ?? this.history.getLatestRecord(scope);
    const previousRecords = new Set([
      this.history.findMostSimilar(scope, tokens.subarray(matchPath.tokenCount)),
      nearest,
    ]);
    return [...previousRecords].map((previousRecord) => {
      const miss =
        previousRecord &&
        findMissedTokens(current, { ...previousRecord, tokens: this.history.getTokens(previousRecord) }, this.decode);
      // Ignore a divergence inside a complete earlier prompt that this one extends.
      if (!miss || miss.divergence.token < (continuedNode?.end ?? 0)) return undefined;
      return { reason: 'diverged', ...miss, previousRecord, fix: CAUSE_FIXES[miss.divergence.cause] };
    });
  }
}

/** The tokens that the prompt would have reused if it could resume anywhere. A change to the prompt lost none of them. */
function getMatchedTokens({ reusedTokens, missingCheckpointTokens, missingLogprobsTokens }: AnalyzedRequest): number {
  return reusedTokens + missingCheckpointTokens + missingLogprobsTokens;
}

/** Finds tokens that had cached KV, but lacked something else that the request needed. */
function findMissingState(
  { missingCheckpointTokens, missingLogprobsTokens, reusedTokens }: AnalyzedRequest,
  { nodes }: MatchPath,
): CandidateCause | undefined {
  const lostTokens = missingCheckpointTokens + missingLogprobsTokens;
  if (lostTokens < MIN_MISSED_TOKENS) return undefined;
  const reason = missingLogprobsTokens > missingCheckpointTokens ? 'missing_logprobs' : 'missing_checkpoint';
  // The history lacks prompts that were only warmed.
  const previousRecord = nodes.findLast((node) => node.end > reusedTokens)?.lastUsedBy;
  return { reason, lostTokens, previousRecord, fix: CAUSE_FIXES[reason] };
}

/** Finds a prefix that was not reused although an earlier request had computed it before this one started. */
function findEvictedPrefix(analyzedRequest: AnalyzedRequest, matchPath: MatchPath): CandidateCause | undefined {
  const { reusedTokens, tokens, timeline, atMs } = analyzedRequest;
  const wasComputed = ({ timeline: { prefilledMs = Infinity } }: PromptRecord) => prefilledMs <= timeline.startedMs!;
  const evictedNodes = matchPath.nodes.filter((node) => node.end > reusedTokens && wasComputed(node.computedBy));
  const last = evictedNodes.at(-1);
  const lostTokens = last ? Math.min(last.end, matchPath.tokenCount, tokens.length - 1) - reusedTokens : 0;
  if (!last || lostTokens < MIN_MISSED_TOKENS) return undefined;
  // Eviction also deletes the checkpoints on its pages, so it is the cause if it took most of the lost tokens.
  if (lostTokens <= 2 * (getMatchedTokens(analyzedRequest) - reusedTokens)) return undefined;
  const reason = evictedNodes.some((node) => hasExpired(node, atMs)) ? 'expired' : 'evicted';
  return { reason, lostTokens, previousRecord: last.lastUsedBy, fix: CAUSE_FIXES[reason] };
}

/** Nearly every chat reuses the template's preamble, which alone does not count as a hit. */
function isReuseBeyondTemplate({ tokens, layout }: AnalyzedRequest, reusedTokens: number): boolean {
  if (reusedTokens === 0) return false;
  if (!layout) return reusedTokens >= Math.min(MIN_HIT_TOKENS, tokens.length / 2);
  const start = layout.locateToken(0);
  const end = layout.locateToken(reusedTokens);
  if (end.at !== 'message' || start.at !== 'message' || end.message !== start.message) {
    return end.at !== 'tool' || reusedTokens >= MIN_HIT_TOKENS;
  }
  const hitStart = layout.locateToken(Math.max(0, reusedTokens - MIN_HIT_TOKENS));
  return hitStart.at === 'message' && hitStart.offset! > start.offset!;
}
