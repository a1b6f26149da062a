import { expect, onTestFinished, test } from 'vitest';
import { startEngine } from '../../../src/engine/start-engine.ts';
import { createEngineRequest, trackRequest } from '../../support/local-engine.ts';
import { createPrompt } from '../../support/tiers/tiered-engine.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

const POOL_TOKENS = 2 * 256;

test.each(['qwen3', 'gemma3'])(
  'a host-tier hit for %s gives the same logprobs as a hit in the GPU pool',
  async (name) => {
    const { engine } = await startEngine({
      runner: { directory: writeTinyCheckpoint(name), device: 'webgpu', kvTokens: POOL_TOKENS },
      tiers: { hostCacheBytes: 2 ** 26, loadMarginMs: Infinity },
      prefixCache: true,
      speculation: false,
      maxQueue: 8,
    });
    onTestFinished(() => engine.close());
    async function generate(tokens, maxTokens) {
      const result = await trackRequest(engine, createEngineRequest(tokens, { maxTokens, topLogprobs: 5 })).done;
      await engine.flushTiers();
      return result;
    }

    const prompt = createPrompt(1, 301);
    await generate(prompt.slice(0, 300), 0);
    // A GPU is not batch-invariant, so the reference is a hit of the same length in the pool.
    const fromPool = await generate(prompt, 3);
    await generate(createPrompt(2, POOL_TOKENS - 1), 0);
    const fromHost = await generate(prompt, 3);
    expect(fromPool.started.loadedTokens).toBeUndefined();
    expect([fromPool.cachedTokens, fromHost.started.loadedTokens]).toEqual([300, { host: 300 }]);
    expect(fromHost.logprobs[0]).toHaveLength(3);
    expect(fromHost.logprobs).toStrictEqual(fromPool.logprobs);
  },
);
