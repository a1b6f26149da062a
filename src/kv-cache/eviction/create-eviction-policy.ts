import { type EvictionPolicy, LruPolicy } from './eviction-policy.ts';
import { LearnedPolicy } from './learned-policy.ts';

export const EVICTION_POLICY_NAMES = ['learned', 'lru'] as const;
export type EvictionPolicyName = (typeof EVICTION_POLICY_NAMES)[number];
export const DEFAULT_EVICTION_POLICY: EvictionPolicyName = 'learned';

export function createEvictionPolicy(
  pageCount: number,
  pageSize: number,
  name = DEFAULT_EVICTION_POLICY,
): EvictionPolicy {
  return name === 'lru' ? new LruPolicy() : new LearnedPolicy(pageCount, pageSize);
}
