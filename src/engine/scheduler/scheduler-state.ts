import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';
import type { RunnerLimits } from '../../runner/runner.ts';
import type { KvConnector } from '../kv-connector/kv-connector.ts';
import type { EngineOutputBuffer } from '../protocol.ts';
import type { Sequence } from '../sequence.ts';
import type { DraftPlanner } from '../spec-decode/draft-planner.ts';
import type { AdaptiveTokenBudget } from './adaptive-token-budget.ts';
import type { AdmissionPolicyName } from './admission-policy.ts';
import type { PageReclaimer } from './page-reclaimer.ts';
import type { WaitingQueue } from './waiting-queue.ts';

export interface SchedulerConfig {
  readonly limits: RunnerLimits;
  readonly kvCache: KvCacheManager;
  readonly connector: KvConnector;
  /** Undefined disables speculative decoding. */
  readonly draftPlanner: DraftPlanner | undefined;
  readonly admission: AdmissionPolicyName;
  readonly outputs: EngineOutputBuffer;
  readonly getTimeMs: () => number;
}

/** What `Scheduler` shares with `PrefillScheduler` and `SequenceAdmitter`. */
export interface SchedulerState extends SchedulerConfig {
  readonly running: Sequence[];
  readonly maxRunning: number;
  readonly waiting: WaitingQueue;
  readonly tokenBudget: AdaptiveTokenBudget;
  readonly pageReclaimer: PageReclaimer;
  clearStall(): void;
}
