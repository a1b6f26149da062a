import { RequestError } from '../common/errors.ts';
import { GREEDY_SAMPLING } from '../common/sampling-options.ts';
import type { Engine, EngineRequest } from './engine.ts';

const PREFILL_ONLY_SETTINGS = {
  choiceCount: 1,
  maxTokens: 0,
  minTokens: 0,
  stopTokenIds: [],
  sampling: GREEDY_SAMPLING,
};

export type PrefillRequest = Pick<
  EngineRequest,
  'promptTokenIds' | 'tenant' | 'cacheScope' | 'leases' | 'checkpointPositions'
>;

/** Computes the KV of a prompt without generating tokens. Resolves to the number of tokens that were already cached. */
export function runPrefill(submit: Engine['submit'], request: PrefillRequest, signal?: AbortSignal): Promise<number> {
  let abort = () => {};
  return new Promise<number>((resolve, reject) => {
    signal?.throwIfAborted();
    let cachedTokens = 0;
    const handle = submit({ ...request, ...PREFILL_ONLY_SETTINGS }, (event) => {
      if (event.type === 'started') cachedTokens = event.cachedTokens;
      if (event.type === 'finished') resolve(cachedTokens);
      if (event.type === 'failed') reject(new RequestError(event.code ?? 'engine_failed', event.message));
    });
    abort = () => {
      handle.cancel();
      reject(signal!.reason);
    };
    signal?.addEventListener('abort', abort);
  }).finally(() => signal?.removeEventListener('abort', abort));
}
