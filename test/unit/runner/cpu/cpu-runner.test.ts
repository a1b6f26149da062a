import { describe, expect, onTestFinished, test } from 'vitest';
import { computeLogits, scheduleSequence } from '../../../../bench/support/drive-runner.ts';
import { writeRandomCheckpoint } from '../../../../bench/support/model/random-checkpoint.ts';
import { SetupError } from '../../../../src/common/errors.ts';
import { loadRunner } from '../../../../src/runner/load-runner.ts';
import { createTempDirectory, TINY_MODELS, writeTinyCheckpoint } from '../../../support/tiny-models.ts';

const directory = writeTinyCheckpoint('llama');

function loadTestRunner(options) {
  const loaded = loadRunner({ directory, device: 'cpu', ...options });
  onTestFinished(() => loaded.runner.close());
  return loaded;
}

function expectSetupError(options, message) {
  expect(() => loadTestRunner(options)).toThrow(SetupError);
  expect(() => loadTestRunner(options)).toThrow(message);
}

describe('loading', () => {
  test('sizes the pool from tokens or bytes', () => {
    const { runner, description } = loadTestRunner({ kvTokens: 1000 });
    expect(runner.limits.pageCount).toBe(Math.ceil(1000 / runner.limits.pageSize));
    expect(loadTestRunner({ kvMemoryBytes: description.kvBytes + 1 }).runner.limits.pageCount).toBe(
      runner.limits.pageCount,
    );
    expect(loadTestRunner({ kvMemoryBytes: description.kvBytes, dtype: 'f32' }).runner.limits.pageCount).toBe(4);
  });

  test('reports the cache groups, and the bytes of all pages', () => {
    const { runner, description } = loadTestRunner({ directory: writeTinyCheckpoint('gemma3'), kvTokens: 1024 });
    const slidingWindow = { windowSize: 97, pagesPerBlock: 2 };
    expect(runner.limits).toMatchObject({ pageCount: 24, cacheGroups: { hasFullAttention: true, slidingWindow } });
    const { num_hidden_layers: layerCount, num_key_value_heads: kvHeadCount, head_dim: headSize } = TINY_MODELS.gemma3;
    expect(description.kvBytes).toBe(1024 * layerCount * 2 * kvHeadCount * headSize * 2);
  });

  test("commits the pool's memory only as it is written", () => {
    const before = process.memoryUsage.rss();
    const { runner } = loadTestRunner({ kvMemoryBytes: 2 ** 30 });
    computeLogits(runner, Int32Array.of(1, 2, 3), [0]);
    expect(process.memoryUsage.rss() - before).toBeLessThan(2 ** 28);
  });

  test.each([
    [{ dtype: 'f16' }, /cannot run --dtype f16/],
    [{ kvMemoryBytes: 10 }, /Raise --kv-memory/],
    [{ kvMemoryBytes: 2 ** 50 }, /Lower --kv-memory/],
    [{ kvTokens: 2 ** 45 }, /Lower --kv-tokens/],
  ])('rejects %j', expectSetupError);

  test('rejects a head size that the kernels cannot run', () => {
    const unsupportedModel = createTempDirectory();
    writeRandomCheckpoint(unsupportedModel, { ...TINY_MODELS.llama, head_dim: 24 }, { seed: 1, type: 'bf16' });
    expectSetupError({ directory: unsupportedModel }, /head size is 24/);
  });
});

describe('an invalid ModelRunnerInput', () => {
  const validSequence = { tokens: Int32Array.of(1, 2), position: 0, pages: [0], logitsRowCount: 1, temperature: 1 };

  test.each([
    [{ pages: [8] }, /outside the pool/],
    [{ pages: [-1] }, /outside the pool/],
    [{ position: 127 }, /KV length 129, which exceeds the page table capacity \(128\)/],
    [{ position: -1 }, /has past length -1/],
    [{ tokens: Int32Array.of(100_000) }, /out of data bounds/],
  ])('%j throws, and the next step succeeds', (overrides, message) => {
    const { runner } = loadTestRunner({ kvTokens: 1024 });
    const getLogits = (sequence) => {
      runner.submit({ pageCopies: [], sequences: [sequence] });
      return runner.readLogits(0).slice();
    };
    const expected = getLogits(validSequence);
    expect(() => getLogits({ ...validSequence, ...overrides })).toThrow(message);
    expect(getLogits(validSequence)).toEqual(expected);
  });
});

describe('a sliding window', () => {
  const windowDirectory = createTempDirectory();
  const config = { ...TINY_MODELS.mistral, sliding_window: 300, max_position_embeddings: 2048 };
  writeRandomCheckpoint(windowDirectory, config);
  const tokens = Int32Array.from({ length: 1500 }, (_, index) => (index * index) % 251);

  test('gives the same logits when blocks reuse the pages of those that left the window', () => {
    const { runner } = loadTestRunner({ directory: windowDirectory, kvTokens: 2048 });
    const pages = [...Array(12).keys()];
    const computeLastRows = (pageList) => computeLogits(runner, tokens, pageList, { chunkTokens: 50 }).slice(-3);
    expect(computeLastRows(pages.map((page) => 12 + (page % 4)))).toEqual(computeLastRows(pages));
  });

  test('rejects a window page outside the pool', () => {
    const { runner } = loadTestRunner({ directory: windowDirectory, kvTokens: 1024 });
    const sequence = scheduleSequence(runner.limits, [0, 1, 8, 3], tokens.subarray(0, 1), 500);
    expect(() => runner.submit({ pageCopies: [], sequences: [sequence] })).toThrow(
      'has page 8 at index 2, outside the pool of 8 pages',
    );
  });
});
