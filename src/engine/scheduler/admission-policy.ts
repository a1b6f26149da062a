import type { RunnerLimits } from '../../runner/runner.ts';
import type { Sequence } from '../sequence.ts';
import { estimateRemainingCost } from './cost-model.ts';
import { countByTenant, type Tenant } from './waiting-queue.ts';

/** `arrival` admits a tenant's requests strictly in order, whatever is cached. */
export const ADMISSION_POLICY_NAMES = ['working-set', 'arrival'] as const;
export type AdmissionPolicyName = (typeof ADMISSION_POLICY_NAMES)[number];
export const DEFAULT_ADMISSION_POLICY: AdmissionPolicyName = 'working-set';

/** Computing fewer shared tokens twice is cheaper than waiting one step for them. */
export const MIN_SHARED_TOKENS = 16;
/** Prompts of similar cost run in FIFO order, which finishes most of them sooner than time-sharing would. */
const MIN_REORDER_COST_RATIO = 2;
const MAX_HEADROOM_FRACTION = 0.05;

/** Whether a sequence with `cost` is short enough to be scheduled ahead of the prefill of `running`. */
export function canScheduleBefore(cost: number, running: Sequence): boolean {
  return cost * MIN_REORDER_COST_RATIO <= estimateRemainingCost(running);
}

/** Whether `running` is about to commit the tokens that follow the `matchLength` cached tokens of `waiting`. */
export function isComputingSharedPrefix(running: Sequence, waiting: Sequence, matchLength: number): boolean {
  const { scope, length: computedLength } = running.allocation;
  // With cache groups, `matchLength` is the last checkpoint, and the next one may be at the end of the shared tokens.
  const end = Math.max(matchLength + MIN_SHARED_TOKENS, computedLength + 1);
  if (scope === undefined || scope !== waiting.request.scope) return false;
  if (running.length < end || waiting.getMaxMatchLength(running) < end) return false;
  // Compare backwards, because prompts mostly differ after the cached prefix.
  for (let position = end - 1; position >= 0; position--) {
    if (running.tokens[position] !== waiting.tokens[position]) return false;
  }
  return true;
}

/** The newest sequence of the tenant with the most running sequences, if it has at least two more than `tenant`. */
export function findFairnessVictim(running: readonly Sequence[], tenant: Tenant): Sequence | undefined {
  const counts = countByTenant(running);
  const maxCount = Math.max(...counts.values());
  if (maxCount < (counts.get(tenant) ?? 0) + 2) return undefined;
  return running.findLast(({ request }) => counts.get(request.tenant) === maxCount);
}

/**
 * The watermark: admission leaves one page per running sequence available for decoding, up to a fraction of the pool.
 * Overlapped steps alternate between two recurrent states, so it also leaves one for each sequence that has yet to run.
 */
export function getHeadroomPageCount(running: readonly Sequence[], limits: RunnerLimits): number {
  const pageCount = Math.min(running.length, Math.floor(limits.pageCount * MAX_HEADROOM_FRACTION));
  const recurrent = limits.cacheGroups?.recurrent;
  if (!limits.isAsynchronous || !recurrent || running.length === 0) return pageCount;
  const newCount = running.filter(({ allocation: { length, groups } }) => length === groups!.resumePosition).length;
  return pageCount + (newCount + 1) * recurrent.pagesPerState;
}
