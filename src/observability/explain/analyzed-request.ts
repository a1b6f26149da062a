import type { LeaseRequest } from '../../engine/engine.ts';
import type { GenerationRequest } from '../../generation/generation.ts';
import type { ChatLayout, Conversation } from '../../generation/input/conversation.ts';
import type { RequestTimeline } from '../../generation/request-trace.ts';
import type { Explanation } from './explanation.ts';

/** A prompt to explain, from a running server or from a log. */
export interface AnalyzedRequest {
  readonly id: string;
  readonly feature: string;
  /** Arrival time, as Unix time in milliseconds. */
  readonly atMs: number;
  readonly request: GenerationRequest;
  readonly tokens: Int32Array;
  /** Both absent for a raw prompt. */
  readonly chat: Conversation | undefined;
  readonly layout: ChatLayout | undefined;
  readonly leases: readonly LeaseRequest[];
  readonly reusedTokens: number;
  /** The tokens after `reusedTokens` that matched a cached prefix, but had no checkpoint to resume from. */
  readonly missingCheckpointTokens: number;
  /** The tokens after those that had cached KV, but were recomputed for their logprobs. */
  readonly missingLogprobsTokens: number;
  /** False if the request could not reuse a prefix, regardless of what was cached. */
  readonly canReuse: boolean;
  /** Whether `--usage vendor` is set. */
  readonly emulatesVendorUsage: boolean;
  readonly timeline: RequestTimeline;
}

export function countSectionTokens({ layout, reusedTokens }: AnalyzedRequest): Explanation['sections'] {
  return (layout?.sections ?? []).map(({ kind, start, end }) => ({
    kind,
    tokens: end - start,
    reused: Math.max(0, Math.min(end, reusedTokens) - start),
  }));
}
