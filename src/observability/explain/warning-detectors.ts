import { HOUR_MS, MINUTE_MS } from '../../common/time-units.ts';
import type { GenerationRequest } from '../../generation/generation.ts';
import type { NamedCache } from '../../generation/prompt-cache/named-cache.ts';
import type { AnalyzedRequest } from './analyzed-request.ts';
import type { WarningKind } from './explanation.ts';
import { computeReadSavings, computeStorageCost, getVendor, type Prices } from './prices.ts';
import { hasExpired, type MatchPath, type PromptRecord } from './prompt-history.ts';

/** A shorter prefix is mostly template text. */
const MIN_PREFIX_TOKENS = 256;
const MAX_RETRIES = 3;
const IDLE_GRACE_MS = 15 * MINUTE_MS;
const MIN_STAMPEDE_WAITERS = 3;
const MIN_STAMPEDE_TOKENS = 1024;
/** Consecutive unread writes that raise the warning, after and before the first one's lease has expired. */
const UNREAD_WRITE_THRESHOLDS = { afterExpiry: 4, beforeExpiry: 32 };

/** Returns why the API's vendor would not have cached the prefix that this prompt shares with earlier ones. */
export function detectVendorCacheWarning(
  { request, leases, emulatesVendorUsage }: AnalyzedRequest,
  matchPath: MatchPath,
): WarningKind | undefined {
  const { vendorRules: rules, namedCacheId } = request;
  if (!rules || namedCacheId !== undefined || matchPath.tokenCount < MIN_PREFIX_TOKENS) return undefined;
  // Only Anthropic has no automatic breakpoints, and caches nothing without one.
  const requiresBreakpoints = getVendor(rules.name) === 'anthropic';
  if (matchPath.tokenCount < rules.minTokens) {
    const areBreakpointsBelowMinimum =
      leases.length > 0 && leases.every(({ tokenCount }) => tokenCount < rules.minTokens);
    const isReportedAsUncached = emulatesVendorUsage && rules.automatic !== undefined;
    return (requiresBreakpoints && areBreakpointsBelowMinimum) || isReportedAsUncached ? 'under_minimum' : undefined;
  }
  if (!requiresBreakpoints) return undefined;
  if (leases.length === 0) return 'no_breakpoint';
  const readsEarlierWrite = matchPath.nodes.some((node) => node.leaseTtlMs > 0 && node.end <= matchPath.tokenCount);
  const areBreakpointsAfterMatch = leases.every(({ tokenCount }) => tokenCount > matchPath.tokenCount);
  const hadBreakpoints = matchPath.nodes.at(-1)!.lastUsedBy.hasBreakpoints;
  return areBreakpointsAfterMatch && hadBreakpoints && !readsEarlierWrite ? 'breakpoint_after_change' : undefined;
}

/** Counts this request as a waiter on another's prefill. Returns whether the waiters reach the threshold. */
export function detectCacheStampede({ timeline, reusedTokens }: AnalyzedRequest, { nodes }: MatchPath): boolean {
  const awaitedNodes = nodes.filter(
    (node) => node.start < reusedTokens && (node.computedBy.timeline.prefilledMs ?? Infinity) > timeline.arrivalMs,
  );
  const tokenCount = awaitedNodes.reduce((sum, node) => sum + Math.min(node.end, reusedTokens) - node.start, 0);
  return tokenCount >= MIN_STAMPEDE_TOKENS && ++awaitedNodes[0]!.computedBy.waiterCount >= MIN_STAMPEDE_WAITERS;
}

/** Counts, per feature, consecutive requests that create a lease and read none. */
export class UnreadWriteDetector {
  private readonly streaks = new Map<string, { count: number; readonly expiresAtMs: number }>();

  /** Returns whether the feature's streak has reached its threshold. */
  recordRequest({ feature, leases, atMs, request }: AnalyzedRequest, { nodes, tokenCount }: MatchPath): boolean {
    // A prewarm request is expected to be read later.
    if (leases.length === 0 || request.maxTokens === 0) return false;
    const isRead = nodes.some((node) => node.leaseTtlMs > 0 && node.end <= tokenCount && !hasExpired(node, atMs));
    if (isRead) {
      this.streaks.delete(feature);
      return false;
    }
    const expiresAtMs = atMs + Math.max(...leases.map(({ ttlMs }) => ttlMs));
    const streak = this.streaks.get(feature) ?? { count: 0, expiresAtMs };
    this.streaks.set(feature, streak);
    return (
      ++streak.count >=
      (atMs >= streak.expiresAtMs ? UNREAD_WRITE_THRESHOLDS.afterExpiry : UNREAD_WRITE_THRESHOLDS.beforeExpiry)
    );
  }
}

/** Updates a finished request's `truncationCount`. Returns whether its prompt exceeded `MAX_RETRIES`. */
export function detectRetryLoop(
  promptRecord: PromptRecord,
  previousAttempt: PromptRecord | undefined,
  request: GenerationRequest,
  isTruncated: boolean,
): boolean {
  // Warm-ups, one-token classifiers and load generators are truncated intentionally.
  const isIntentional = request.ignoreEos || (request.maxTokens ?? Infinity) <= 1;
  promptRecord.truncationCount = isTruncated && !isIntentional ? (previousAttempt?.truncationCount ?? 0) + 1 : 0;
  return promptRecord.truncationCount > 1 + MAX_RETRIES;
}

/** Whether a named cache has cost more to store than its reads have saved. */
export function isNamedCacheIdle(
  { tokenCount, createdAtMs }: NamedCache,
  reads: number,
  nowMs: number,
  prices: Prices,
): boolean {
  const ageMs = nowMs - createdAtMs;
  const cost = computeStorageCost((tokenCount * ageMs) / HOUR_MS, prices);
  return ageMs >= IDLE_GRACE_MS && cost > computeReadSavings(reads * tokenCount, prices);
}
