import { readFileSync } from 'node:fs';
import { beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { computeLogits, computeMeanKl, createPageAllocator } from '../../../bench/support/drive-runner.ts';
import { locateModel } from '../../../src/model/locate-model.ts';
import { loadRunner } from '../../../src/runner/load-runner.ts';
import { createEngineRequest, startLocalEngine, trackRequest } from '../../support/local-engine.ts';
import { sampleSweep } from '../../support/sweep.ts';

describe.each(sampleSweep(['SmolLM2-135M-Instruct', 'gpt2'], 2))('%s against transformers', (name) => {
  const { model, prompts, drift } = JSON.parse(
    readFileSync(new URL(`../../fixtures/real/${name}.json`, import.meta.url)),
  );
  let directory;
  beforeAll(async () => {
    ({ directory } = await locateModel(model));
  });
  const openRunner = (dtype) => loadRunner({ directory, device: 'cpu', dtype, kvTokens: 4096 }).runner;

  test('f32 gives the same greedy tokens', async () => {
    const engine = startLocalEngine(openRunner('f32'), { speculation: true });
    onTestFinished(() => engine.close());
    const results = prompts.map(
      ({ tokens, greedyTokens }) =>
        trackRequest(engine, createEngineRequest(tokens, { maxTokens: greedyTokens.length })).done,
    );
    expect((await Promise.all(results)).map(({ tokens }) => tokens[0])).toEqual(prompts.map((p) => p.greedyTokens));
  });

  test("the KL divergence of bf16 from f32 is at most twice that of transformers' bf16", () => {
    const [f32Logits, bf16Logits] = ['f32', 'bf16'].map((dtype) => {
      const runner = openRunner(dtype);
      onTestFinished(() => runner.close());
      return computeLogits(runner, Int32Array.from(drift.tokens), createPageAllocator(runner)(drift.tokens.length));
    });
    const kl = computeMeanKl(f32Logits, bf16Logits);
    expect(kl).toBeGreaterThan(0);
    expect(kl).toBeLessThanOrEqual(2 * drift.bf16MeanKl);
  });
});
