import { hash } from 'node:crypto';
import { isGreedy } from '../../common/sampling-options.ts';
import type { EngineRequest } from '../../engine/engine.ts';

/** The minimum temperature of each retry. It rises, so that a peaked distribution does not repeat its invalid output. */
const RETRY_TEMPERATURES = [0.6, 0.8, 1, 1.2, 1.4];
export const MAX_ATTEMPTS = 1 + RETRY_TEMPERATURES.length;

/** Returns the engine request for a retry of one choice. `retryIndex` starts at 0. The result is deterministic. */
export function createRetryRequest(original: EngineRequest, choiceIndex: number, retryIndex: number): EngineRequest {
  const { sampling } = original;
  const { temperature, topK, topP, minP } = sampling;
  // A greedy request without a seed was assigned a random one, but its output must still be reproducible.
  const baseSeed = isGreedy(sampling) || topK === 1 ? 0 : sampling.seed;
  return {
    ...original,
    choiceCount: 1,
    includePromptLogprobs: false,
    leases: [],
    sampling: {
      ...sampling,
      seed: hash('sha256', `${baseSeed} ${choiceIndex} ${retryIndex}`, 'buffer').readUIntLE(0, 5),
      temperature: Math.max(temperature, RETRY_TEMPERATURES[retryIndex]!),
      topK: topK > 0 ? Math.max(topK, 20) : 0,
      topP: Math.max(topP, 0.95),
      minP: Math.min(minP, 0.05),
    },
  };
}
