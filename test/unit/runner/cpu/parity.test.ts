import { describe, expect, test } from 'vitest';
import {
  computeLogits,
  computeMaxAbsDifference,
  computeMeanKl,
  createPageAllocator,
} from '../../../../bench/support/drive-runner.ts';
import { loadAddon } from '../../../../src/native/addon.ts';
import { loadRunner } from '../../../../src/runner/load-runner.ts';
import { selectSweep } from '../../../support/sweep.ts';
import {
  EXTENDED_TINY_MODELS,
  MOE_TINY_MODELS,
  QWEN4_TINY_MODELS,
  readRecordedLogits,
  TINY_MODELS,
  writeTinyCheckpoint,
} from '../../../support/tiny-models.ts';

const KERNEL_SETS = loadAddon().kernelSets.map(({ name }) => name);

describe.each(Object.keys({ ...TINY_MODELS, ...EXTENDED_TINY_MODELS, ...MOE_TINY_MODELS, ...QWEN4_TINY_MODELS }))(
  '%s against transformers',
  (name) => {
    const kernelSets = name === 'llama' ? KERNEL_SETS : selectSweep(KERNEL_SETS.slice(0, 1), KERNEL_SETS);
    const directory = writeTinyCheckpoint(name);
    const recorded = readRecordedLogits(name);

    function computeRecordedRows(options) {
      const { runner } = loadRunner({ directory, device: 'cpu', kvTokens: 2048, threads: 2, ...options });
      const logits = computeLogits(runner, recorded.tokens, createPageAllocator(runner)(recorded.tokens.length), {
        chunkTokens: 211,
      });
      runner.close();
      return recorded.positions.map((position) => logits[position]);
    }

    test.each(kernelSets)('f32 logits are within 1e-3 with the %s kernels', (kernels) => {
      const rows = computeRecordedRows({ dtype: 'f32', kernels });
      expect(Math.max(...rows.map((row, i) => computeMaxAbsDifference(row, recorded.logits[i])))).toBeLessThan(1e-3);
    });

    if (name in MOE_TINY_MODELS || name in QWEN4_TINY_MODELS) {
      // Rounding can change the choice between two experts or token groups whose scores are close, so the bound is higher.
      test('bf16 stays within the KL bound', () => {
        expect(computeMeanKl(recorded.logits, computeRecordedRows({}))).toBeLessThan(1e-3);
      });
      return;
    }

    // The other kernel sets and formats differ only in code that `TINY_MODELS` covers.
    if (name in EXTENDED_TINY_MODELS) {
      test.each([
        ['bf16', {}, 1e-4],
        ['int8 weights and KV', { quantize: 'int8', kvDtype: 'int8' }, 1e-3],
      ])('%s stays within the KL bound', (_, options, klBound) => {
        expect(computeMeanKl(recorded.logits, computeRecordedRows(options))).toBeLessThan(klBound);
      });
      return;
    }

    describe.each([
      ['bf16', {}, 1e-4],
      ['int8 weights', { quantize: 'int8' }, 5e-4],
      ['int4 weights', { quantize: 'int4' }, 0.06],
      ['int8 KV', { kvDtype: 'int8' }, 5e-4],
    ])('%s', (_, options, klBound) => {
      test.each(kernelSets)('stays within the KL bound with the %s kernels', (kernels) => {
        const kl = computeMeanKl(recorded.logits, computeRecordedRows({ ...options, kernels }));
        expect(kl).toBeLessThan(klBound);
      });
    });
  },
);
