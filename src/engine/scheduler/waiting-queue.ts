import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';
import type { RequestState } from '../request-state.ts';
import type { Sequence } from '../sequence.ts';
import type { AdmissionPolicyName } from './admission-policy.ts';
import { comparePriority } from './request-priority.ts';

/** Each uncached token postpones the virtual arrival time of a request by this much. */
const PENALTY_MS_PER_TOKEN = 1;
/** Prevents starvation: a request is never outranked by one of equal priority that arrives more than this much later. */
const MAX_PENALTY_MS = 2000;
/** Prevents starvation: after this many more urgent sequences, a tenant's oldest is admitted next. */
const MAX_BYPASS_COUNT = 8;
/** Only a tenant's first sequences are matched against the cache, so that a long queue does not slow down steps. */
export const MAX_RANKED_SEQUENCES = 64;

export type Tenant = RequestState['tenant'];

/** Selects the waiting sequences that must not be admitted yet. */
export interface HoldPolicy {
  onSequenceQueued(sequence: Sequence): void;
  onSequenceDequeued(sequence: Sequence): void;
  /** `sequences` are one tenant's, oldest first. */
  selectHolds(sequences: readonly Sequence[]): Holds;
}

export interface Holds {
  readonly sequences: ReadonlySet<Sequence>;
  /** The holds are valid until this time, or until the queue or the pool changes. */
  readonly expiryMs: number;
}

interface TenantQueue {
  /** Oldest first. */
  readonly sequences: Sequence[];
  /** The cached result of `rankTenantQueue`. */
  ranking: Sequence[] | undefined;
  /** The number of more urgent sequences that were admitted before the oldest. */
  bypassCount: number;
  /** The part of `sequences` that is left out of the ranking. */
  heldSequences: Set<Sequence>;
}

export function countByTenant(sequences: readonly Sequence[]): Map<Tenant, number> {
  const counts = new Map<Tenant, number>();
  for (const { request } of sequences) counts.set(request.tenant, (counts.get(request.tenant) ?? 0) + 1);
  return counts;
}

export function groupByTenant(sequences: readonly Sequence[]): Map<Tenant, Sequence[]> {
  return Map.groupBy(sequences, ({ request }) => request.tenant);
}

/** The sequences without pages, by priority and cached tokens within each tenant, and round-robin between tenants. */
export class WaitingQueue {
  size = 0;
  heldCount = 0;
  /** When `updateHolds` may next release a sequence, if nothing else changes. */
  holdExpiryMs = Infinity;
  /** The sequences whose request has already started: preempted ones and forked choices. */
  readonly startedSequences = new Set<Sequence>();
  private readonly kvCache: KvCacheManager;
  private readonly admission: AdmissionPolicyName;
  private readonly holdPolicy: HoldPolicy | undefined;
  /** Has no empty entries. The least recently admitted tenant is first. */
  private readonly queues = new Map<Tenant, TenantQueue>();

  constructor(kvCache: KvCacheManager, admission: AdmissionPolicyName, holdPolicy: HoldPolicy | undefined) {
    this.kvCache = kvCache;
    this.admission = admission;
    this.holdPolicy = holdPolicy;
  }

  /** The tenants with a sequence that is not held. */
  get tenants(): Tenant[] {
    return [...this.queues].flatMap(([tenant, queue]) =>
      queue.sequences.length > queue.heldSequences.size ? [tenant] : [],
    );
  }

  /** The sequences of `tenant`, in ascending order of request id. */
  listSequences(tenant: Tenant): readonly Sequence[] {
    return this.queues.get(tenant)?.sequences ?? [];
  }

  add(sequence: Sequence): void {
    const { id, tenant, hasStarted } = sequence.request;
    const { sequences = [], bypassCount = 0, heldSequences = new Set<Sequence>() } = this.queues.get(tenant) ?? {};
    sequences.splice(sequences.findLastIndex((other) => other.request.id <= id) + 1, 0, sequence);
    this.queues.set(tenant, { sequences, ranking: undefined, bypassCount, heldSequences });
    this.holdPolicy?.onSequenceQueued(sequence);
    this.size++;
    if (hasStarted) this.startedSequences.add(sequence);
  }

  /** Has no effect if `sequence` is not in the queue. */
  remove(sequence: Sequence): void {
    const { tenant } = sequence.request;
    const sequences = this.queues.get(tenant)?.sequences ?? [];
    const index = sequences.indexOf(sequence);
    if (index < 0) return;
    sequences.splice(index, 1);
    this.holdPolicy?.onSequenceDequeued(sequence);
    if (this.queues.get(tenant)!.heldSequences.delete(sequence)) this.heldCount--;
    if (index === 0) this.queues.get(tenant)!.bypassCount = 0;
    if (sequences.length === 0) this.queues.delete(tenant);
    this.size--;
    this.startedSequences.delete(sequence);
    this.invalidateRanking(tenant);
  }

  /** Removes an admitted sequence, and moves its tenant to the end of the round-robin order. */
  admit(sequence: Sequence): void {
    const { tenant } = sequence.request;
    const queue = this.queues.get(tenant)!;
    if (comparePriority(sequence, queue.sequences[0]!) < 0) queue.bypassCount++;
    this.queues.delete(tenant);
    this.queues.set(tenant, queue);
    this.remove(sequence);
  }

  isHeld(sequence: Sequence): boolean {
    return this.queues.get(sequence.request.tenant)?.heldSequences.has(sequence) ?? false;
  }

  /** To be called before each batch is scheduled. */
  updateHolds(): void {
    this.heldCount = 0;
    this.holdExpiryMs = Infinity;
    if (!this.holdPolicy) return;
    for (const queue of this.queues.values()) {
      const { sequences, expiryMs } = this.holdPolicy.selectHolds(queue.sequences);
      if (sequences.size === 0 && queue.heldSequences.size === 0) continue;
      const heldSequences = new Set(sequences);
      if (queue.bypassCount >= MAX_BYPASS_COUNT) heldSequences.delete(queue.sequences[0]!);
      if (heldSequences.symmetricDifference(queue.heldSequences).size > 0) queue.ranking = undefined;
      queue.heldSequences = heldSequences;
      this.heldCount += heldSequences.size;
      this.holdExpiryMs = Math.min(this.holdExpiryMs, expiryMs);
    }
  }

  /** To be called when the match length of one of the tenant's waiting sequences may have increased. */
  invalidateRanking(tenant: Tenant): void {
    const queue = this.queues.get(tenant);
    if (queue) queue.ranking = undefined;
  }

  /** The admission order. Each rank goes to the tenant that would have the fewest running sequences at that point. */
  rankSequences(running: readonly Sequence[]): readonly Sequence[] {
    if (this.queues.size < 2) return [...this.queues.values()].flatMap((queue) => this.rankTenantQueue(queue));
    const runningCounts = countByTenant(running);
    return [...this.queues]
      .flatMap(([tenant, queue]) => {
        const runningCount = runningCounts.get(tenant) ?? 0;
        return this.rankTenantQueue(queue).map((sequence, index) => ({ sequence, rank: runningCount + index }));
      })
      .sort((first, second) => first.rank - second.rank)
      .map(({ sequence }) => sequence);
  }

  getMatchLength(sequence: Sequence): number {
    return this.kvCache.getMatchLength(sequence.request.scope, sequence.tokens, sequence.firstLogitsPosition);
  }

  private rankTenantQueue(queue: TenantQueue): readonly Sequence[] {
    if (queue.ranking) return queue.ranking;
    const sequences = queue.sequences.filter((sequence) => !queue.heldSequences.has(sequence));
    if (sequences.length < 2) return sequences;
    const promotedCount = queue.bypassCount >= MAX_BYPASS_COUNT ? 1 : 0;
    queue.ranking = [...sequences.slice(0, promotedCount), ...this.rankByPriority(sequences.slice(promotedCount))];
    return queue.ranking;
  }

  private rankByPriority(sequences: Sequence[]): Sequence[] {
    return sequences
      .sort(comparePriority)
      .slice(0, MAX_RANKED_SEQUENCES)
      .map((sequence) => ({ sequence, arrivalMs: this.getVirtualArrivalMs(sequence) }))
      .sort((first, second) => comparePriority(first.sequence, second.sequence) || first.arrivalMs - second.arrivalMs)
      .map(({ sequence }) => sequence);
  }

  private getVirtualArrivalMs(sequence: Sequence): number {
    const { hasStarted, arrivalTimeMs } = sequence.request;
    if (hasStarted || this.admission === 'arrival') return arrivalTimeMs;
    const uncachedTokens = sequence.length - this.getMatchLength(sequence);
    return arrivalTimeMs + Math.min(uncachedTokens * PENALTY_MS_PER_TOKEN, MAX_PENALTY_MS);
  }
}
