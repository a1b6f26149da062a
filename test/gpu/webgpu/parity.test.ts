import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import {
  computeLogits,
  computeMaxAbsDifference,
  computeMeanKl,
  createPageAllocator,
  getPageListLayout,
  scheduleSequence,
} from '../../../bench/support/drive-runner.ts';
import { GREEDY_SAMPLING } from '../../../src/common/sampling-options.ts';
import { loadRunner } from '../../../src/runner/load-runner.ts';
import { HostSampler } from '../../../src/runner/sampling/host-sampler.ts';
import { createRunnerOutput } from '../../support/fake-runner.ts';
import { readRecordedLogits, TINY_MODELS, writeTinyCheckpoint } from '../../support/tiny-models.ts';

// Rounding to f16 gives a mean KL near 3e-5. One position too many or too few in a window gives far more.
const KL_BOUND = 2e-4;
const LOGIT_BOUND = 0.15;

function expectClose(referenceRows, rows) {
  expect(computeMeanKl(referenceRows, rows)).toBeLessThan(KL_BOUND);
  expect(Math.max(...rows.map((row, i) => computeMaxAbsDifference(row, referenceRows[i])))).toBeLessThan(LOGIT_BOUND);
}

const MODEL_NAMES = [...Object.keys(TINY_MODELS), 'muse_glimmer', 'phi3', 'granite'];

describe.each(MODEL_NAMES)('%s on WebGPU', (name) => {
  const { tokens, positions, logits: recorded } = readRecordedLogits(name);
  let runner;
  let cpuLogits;
  let allocatePages;
  let pages;
  let logits;

  beforeAll(() => {
    const options = { directory: writeTinyCheckpoint(name), kvTokens: 4096 };
    const cpu = loadRunner({ ...options, device: 'cpu', dtype: 'f32' }).runner;
    cpuLogits = computeLogits(cpu, tokens, createPageAllocator(cpu)(tokens.length));
    cpu.close();
    ({ runner } = loadRunner({ ...options, device: 'webgpu' }));
    allocatePages = createPageAllocator(runner);
    pages = allocatePages(tokens.length);
    logits = computeLogits(runner, tokens, pages, { chunkTokens: Math.min(211, runner.limits.maxBatchTokens) });
  }, 240_000);
  afterAll(() => runner?.close());

  test('matches transformers', () => {
    const rows = positions.map((position) => logits[position]);
    expectClose(recorded, rows);
  });

  test('matches the CPU at every position', () => expectClose(cpuLogits, logits));

  test('a step that mixes a prefill with a decode from a copied page matches the CPU', () => {
    const copies = allocatePages(1);
    const { blockPageCount } = getPageListLayout(runner.limits);
    const promptTokens = Math.min(150, runner.limits.maxBatchTokens - 1);
    const position = runner.limits.pageSize + 20;
    const decodePages = [...pages.slice(0, blockPageCount), ...copies];
    runner.submit({
      pageCopies: copies.map((to, index) => ({ from: pages[blockPageCount + index], to })),
      sequences: [
        scheduleSequence(
          runner.limits,
          allocatePages(promptTokens),
          tokens.subarray(0, promptTokens),
          0,
          promptTokens - 3,
        ),
        scheduleSequence(runner.limits, decodePages, tokens.subarray(position, position + 1), position),
      ],
    });
    const expected = [...cpuLogits.slice(3, promptTokens), cpuLogits[position]];
    const rows = expected.map((_, row) => runner.readLogits(row).slice());
    expectClose(expected, rows);
  });

  test('samples and logprobs match the logits of each row, at its own temperature', () => {
    const temperatures = [0.3, 1, 1.7];
    const sequences = temperatures.map((temperature, index) => ({
      ...scheduleSequence(runner.limits, allocatePages(4), tokens.subarray(index, index + 4), 0, 1),
      temperature,
    }));
    runner.submit({ pageCopies: [], sequences });
    const rows = temperatures.map((temperature, row) => ({ temperature, logits: runner.readLogits(row).slice() }));
    const requests = temperatures.flatMap((temperature, firstRow) =>
      Array.from({ length: 40 }, (_, choice) => {
        const params = { ...GREEDY_SAMPLING, temperature, choice, promptLength: 4, minTokens: 0, stopTokenIds: [] };
        return { firstRow, rowCount: 1, tokens, position: 4, params, topLogprobs: 20 };
      }),
    );
    runner.sample(requests);
    const actual = runner.collect();
    const expected = new HostSampler(runner.limits.vocabularySize).sample(createRunnerOutput(rows, 64), requests);
    expect(actual.tokens).toEqual(expected.tokens);
    for (const index of requests.keys()) {
      const { logprob, top } = expected.getLogprobs(index);
      expect(actual.getLogprobs(index)).toEqual({
        logprob: expect.closeTo(logprob, 4),
        top: top.map((entry) => ({ token: entry.token, logprob: expect.closeTo(entry.logprob, 4) })),
      });
    }
  });
});
