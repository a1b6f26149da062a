import { crc32 } from 'node:zlib';
import type { TrackedPrefix } from '../../kv-cache/kv-cache-manager.ts';
import type { Sequence } from '../sequence.ts';

/** A chat template may rewrite the end of the previous prompt, so a continuation need only repeat this fraction of it. */
const CONTINUED_FRACTION = 15 / 16;
/** Bounds the time per request. */
const MAX_HISTORY_COUNT = 512;
/** An observation's weight decays by a factor of e over this many pools of later histories. */
const DECAY_POOL_MULTIPLE = 8;
/** Think times have a long tail, so a history that has been idle for this many mean think times is no longer active. */
const ACTIVE_THINK_TIME_MULTIPLE = 1.5;
/** With a longer think time, as a fraction of the time to refill the pool, waiting for a session saves no time. */
const MAX_THINK_TIME_FRACTION = 2 / 3;

/** The prompt and output of a finished request, which a later request may continue. */
interface History {
  /** The part that is still cached. */
  readonly prefix: TrackedPrefix;
  /** The number of leading tokens that a continuation repeats. */
  readonly length: number;
  /** Of those tokens. Comparing the last one first saves most checksums. */
  readonly lastToken: number;
  readonly checksum: number;
  readonly priority: number;
  readonly finishTimeMs: number;
  /** The statistics of its class. */
  readonly stats: ReuseStats;
}

/** Both are weighted by history length, so that many short prompts do not hide a few long sessions. */
interface ReuseStats {
  reuseCount: number;
  idleMs: number;
}

export interface ActiveHistory extends Pick<History, 'prefix' | 'priority'> {
  readonly expiryMs: number;
}

/** Recognizes one tenant's sessions, also after they were evicted, and estimates their think time. */
export class SessionTracker {
  private readonly poolTokens: number;
  /** Oldest first. */
  private histories: History[] = [];
  /** A first turn may be a one-off prompt, so it is a class of its own. */
  private readonly firstTurnStats: ReuseStats = { reuseCount: 0, idleMs: 0 };
  private readonly laterTurnStats: ReuseStats = { reuseCount: 0, idleMs: 0 };

  constructor(poolTokens: number) {
    this.poolTokens = poolTokens;
  }

  addHistory(sequence: Sequence, prefix: TrackedPrefix, isContinuation: boolean, nowMs: number): void {
    const { promptTokenIds } = sequence.request;
    const length = Math.ceil(CONTINUED_FRACTION * promptTokenIds.length);
    this.histories.push({
      prefix,
      length,
      lastToken: promptTokenIds[length - 1]!,
      checksum: crc32(promptTokenIds.subarray(0, length)),
      priority: sequence.priority,
      finishTimeMs: nowMs,
      stats: isContinuation ? this.laterTurnStats : this.firstTurnStats,
    });
    if (this.histories.length > MAX_HISTORY_COUNT) this.recordOutcome(this.histories.shift()!, nowMs, false);
  }

  /** Removes the histories that `sequence` continues. Returns the length of the longest, or 0. */
  takeHistories({ request: { scope, promptTokenIds } }: Sequence, nowMs: number): number {
    const candidates = this.histories
      .filter((history) => history.lastToken === promptTokenIds[history.length - 1] && history.prefix.scope === scope)
      .sort((first, second) => first.length - second.length);
    let [checksum, position, continuedLength] = [0, 0, 0];
    for (const history of candidates) {
      if (history.length > position) checksum = crc32(promptTokenIds.subarray(position, history.length), checksum);
      position = history.length;
      if (checksum !== history.checksum) continue;
      continuedLength = history.length;
      this.histories.splice(this.histories.indexOf(history), 1);
      this.recordOutcome(history, nowMs, true);
    }
    return continuedLength;
  }

  /** Removes the histories that have been idle for `maxIdleMs`. */
  removeExpiredHistories(nowMs: number, maxIdleMs: number): void {
    while (this.histories.length > 0 && this.histories[0]!.finishTimeMs + maxIdleMs <= nowMs) {
      const history = this.histories.shift()!;
      this.recordOutcome(history, history.finishTimeMs + maxIdleMs, false);
    }
  }

  deleteHistories(isDeleted: (prefix: TrackedPrefix) => boolean): void {
    this.histories = this.histories.filter(({ prefix }) => !isDeleted(prefix));
  }

  /** The histories that are about to be continued. `poolRestoreMs` is the cost of losing a whole pool of them. */
  listActiveHistories(nowMs: number, poolRestoreMs: number): ActiveHistory[] {
    const firstThinkTimeMs = this.estimateThinkTimeMs(this.firstTurnStats, nowMs) ?? Infinity;
    const laterThinkTimeMs = this.estimateThinkTimeMs(this.laterTurnStats, nowMs) ?? firstThinkTimeMs;
    const activeHistories: ActiveHistory[] = [];
    for (const { prefix, priority, finishTimeMs, stats } of this.histories) {
      const thinkTimeMs = stats === this.firstTurnStats ? firstThinkTimeMs : laterThinkTimeMs;
      const expiryMs = finishTimeMs + Math.min(ACTIVE_THINK_TIME_MULTIPLE * thinkTimeMs, poolRestoreMs);
      if (thinkTimeMs <= MAX_THINK_TIME_FRACTION * poolRestoreMs && nowMs < expiryMs)
        activeHistories.push({ prefix, priority, expiryMs });
    }
    return activeHistories;
  }

  /** The idle time per reuse, which grows with the fraction of histories that are never continued. */
  private estimateThinkTimeMs(stats: ReuseStats, nowMs: number): number | undefined {
    let { idleMs } = stats;
    for (const history of this.histories) {
      if (history.stats === stats) idleMs += history.length * (nowMs - history.finishTimeMs);
    }
    return stats.reuseCount > 0 ? idleMs / stats.reuseCount : undefined;
  }

  private recordOutcome({ stats, length, finishTimeMs }: History, endMs: number, isReused: boolean): void {
    const decay = Math.exp(-length / (DECAY_POOL_MULTIPLE * this.poolTokens));
    stats.reuseCount = decay * stats.reuseCount + (isReused ? length : 0);
    stats.idleMs = decay * stats.idleMs + length * (endMs - finishTimeMs);
  }
}
