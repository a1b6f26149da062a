import type { EngineRequest, SamplingOptions } from '../../src/engine/engine.ts';
import { NULL_RUNNER_LIMITS } from './null-runner.ts';

/** Creates a request with no stop tokens, which therefore generates exactly `maxTokens`. Greedy by default. */
export function createEngineRequest(
  promptTokenIds: Int32Array,
  maxTokens: number,
  sampling?: Partial<SamplingOptions>,
): EngineRequest {
  const filters = { temperature: 0, topP: 1, topK: 0, minP: 0, seed: 0 };
  const penalties = { repetitionPenalty: 1, presencePenalty: 0, frequencyPenalty: 0, logitBias: new Map() };
  const lengths = { choiceCount: 1, maxTokens, minTokens: 0, stopTokenIds: [] };
  return { promptTokenIds, cacheScope: '', ...lengths, sampling: { ...filters, ...penalties, ...sampling } };
}

export function createRandomTokens(length: number): Int32Array {
  return new Int32Array(length).map(() => Math.random() * NULL_RUNNER_LIMITS.vocabularySize);
}
