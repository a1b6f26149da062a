import type { Generation, GenerationRequest } from './generation.ts';
import type { RequestLabels } from './request-trace.ts';
import type { LookupContext } from './response-cache/response-caches.ts';

/** Per-call state. It is kept out of `GenerationRequest`, which is hashed into response-cache keys. */
export interface GenerateOptions {
  /** Cancels the generation. */
  readonly signal?: AbortSignal;
  readonly labels?: RequestLabels;
  /** Without it, `CachingLanguageModel` is bypassed. */
  readonly responseCache?: LookupContext;
}

/** Implemented by `ServedModel`, and by `CachingLanguageModel`, which decorates it. */
export interface LanguageModel {
  /** Resolves once the engine accepts every prompt. Otherwise cancels them all, and rejects with a `RequestError`. */
  generate(request: GenerationRequest, options?: GenerateOptions): Promise<Generation>;
}
