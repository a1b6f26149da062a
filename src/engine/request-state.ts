import { type LeaseRequest, type LeaseRequester, listLeasePositions } from '../kv-cache/leases/lease.ts';
import type { Prefix } from '../kv-cache/offload/protocol.ts';
import type { SamplingParams } from '../runner/runner.ts';
import type { EngineRequest } from './engine.ts';
import { PromptScorer } from './prompt-scorer.ts';
import type { Sequence } from './sequence.ts';
import type { GrammarMask } from './structured-output/grammar-mask.ts';

export interface ChoiceSampler {
  readonly params: SamplingParams;
  readonly mask: GrammarMask | undefined;
}

/**
 * A request inside `EngineCore`. One sequence prefills the prompt, and then forks into one sequence per open choice.
 */
export class RequestState implements LeaseRequester {
  readonly id: number;
  readonly params: EngineRequest;
  /** Undefined for the prefill of a public prefix. */
  readonly tenant: string | undefined;
  /** The scope in which it reuses and inserts prefixes, if any. */
  readonly scope: string | undefined;
  readonly arrivalTimeMs: number;
  readonly openChoices: Set<number>;
  readonly sequences: Sequence[] = [];
  /** By choice. An entry is created when the choice's first token is about to be sampled. */
  readonly choiceSamplers: ChoiceSampler[] = [];
  /** Includes the end of the prompt, and the position before its last token, where a repeat of it resumes. */
  readonly checkpointPositions: readonly number[];
  /** The checkpoint positions of the requested leases and, once the request has started, of the granted ones. */
  leasePositions: readonly number[];
  /** Set when its first sequence is first admitted. */
  hasStarted = false;
  /** Defined while prompt logprobs remain to be computed. */
  promptScorer: PromptScorer | undefined;
  /** True if cache entries that it depends on were deleted while it was open. Its KV must not be saved to the tiers. */
  isStale = false;
  /** Deleted again when the request closes, because its pages cannot be evicted until then. */
  readonly deletedPrefixes: Prefix[] = [];

  constructor(
    id: number,
    params: EngineRequest,
    tenant: string | undefined,
    scope: string | undefined,
    arrivalTimeMs: number,
  ) {
    this.id = id;
    this.params = params;
    this.tenant = tenant;
    this.scope = scope;
    this.arrivalTimeMs = arrivalTimeMs;
    this.openChoices = new Set(Array(params.choiceCount).keys());
    const promptLength = params.promptTokenIds.length;
    this.checkpointPositions = [...(params.checkpointPositions ?? []), promptLength - 1, promptLength];
    this.leasePositions = this.leaseRequests.flatMap(listLeasePositions);
    this.promptScorer = params.includePromptLogprobs
      ? new PromptScorer(params.promptTokenIds, params.topLogprobs ?? 0)
      : undefined;
  }

  get promptTokenIds(): Int32Array {
    return this.params.promptTokenIds;
  }

  get leaseRequests(): readonly LeaseRequest[] {
    return this.params.leases ?? [];
  }

  /** Has no effect on a request for a named lease, whose client explicitly requires the prefix to stay cached. */
  markStale(deletedPrefix?: Prefix): void {
    if (this.leaseRequests.some(({ name }) => name !== undefined)) return;
    this.isStale = true;
    if (deletedPrefix) this.deletedPrefixes.push(deletedPrefix);
  }
}
