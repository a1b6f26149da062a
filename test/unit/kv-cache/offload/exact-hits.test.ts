import { expect, test } from 'vitest';
import { loadAddon } from '../../../../src/native/addon.ts';
import { sampleSweep } from '../../../support/sweep.ts';
import { createPrompt, PAGE_SIZE, startTieredEngine } from '../../../support/tiers/tiered-engine.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../../support/tiny-models.ts';

/** Each variant has a different page layout. */
const ALL_VARIANTS = [
  ['llama', {}],
  ['gemma3', { dtype: 'f32' }],
  ['qwen3', { kvDtype: 'int8' }],
  ['llama', { kvDtype: 'fp8' }],
  ['gpt2', { kvDtype: 'int8', kernels: loadAddon().kernelSets.at(-1).name }],
];
const VARIANTS = sampleSweep(ALL_VARIANTS, 3);

test.each(VARIANTS)('host and disk hits are bit-identical to a cold run for %s %j', async (name, options) => {
  const runner = { directory: writeTinyCheckpoint(name), kvTokens: 4 * PAGE_SIZE, ...options };
  const tiers = { hostCacheBytes: 2 ** 26, dataDirectory: createTempDirectory() };
  const prompt = createPrompt(1, 300);

  async function expectHits({ generate }, tier, round) {
    // Matches that end inside a page, at a page boundary, and at odd and even slots.
    for (const [index, sharedTokens] of [41, PAGE_SIZE, 200, 299].entries()) {
      await generate(createPrompt(10 + index + 4 * round, 4 * PAGE_SIZE - 6));
      const output = await generate([...prompt.slice(0, sharedTokens), ...Array(9).fill(300 + round)]);
      expect(output).toMatchObject({ cachedTokens: sharedTokens, loadedTokens: { [tier]: sharedTokens } });
    }
  }

  const first = await startTieredEngine(runner, tiers);
  const { tokens, cachedTokens } = await first.generate(prompt);
  expect(cachedTokens).toBe(0);
  await expectHits(first, 'host', 0);
  await first.engine.close();

  const second = await startTieredEngine(runner, { dataDirectory: tiers.dataDirectory });
  // The output was saved too, except for its last token, in a page with an odd number of slots.
  expect((await second.generate([...prompt, ...tokens, 7, 7])).loadedTokens).toEqual({ disk: 305 });
  await expectHits(second, 'disk', 1);
  expect(second.getTierStats('disk')).toMatchObject({ hits: 5, failures: 0, corruptEntries: 0 });
});

test("a load resumes from the pool's match, even inside a page", async () => {
  const runner = { directory: writeTinyCheckpoint('llama') };
  const tiers = { dataDirectory: createTempDirectory() };
  const prompt = createPrompt(1, 400);
  const first = await startTieredEngine(runner, tiers);
  await first.generate(prompt);
  await first.engine.close();

  const { generate } = await startTieredEngine(runner, tiers);
  const branch = [...prompt.slice(0, 150), ...Array(20).fill(300)];
  await generate(branch);
  expect(await generate(prompt)).toMatchObject({ cachedTokens: 399, loadedTokens: { disk: 249 } });
  expect((await generate(branch)).loadedTokens).toBeUndefined();
  expect((await generate(prompt, { tenant: 'other' })).cachedTokens).toBe(0);
  expect((await generate(prompt, { cacheScope: 'salt' })).cachedTokens).toBe(0);
});
