// Whole models on the CUDA runner with emulated kernels, and a cuBLAS whose proposals depend on the row count.
import { afterEach, expect, test, vi } from 'vitest';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import { NAN_BYTE } from '../../../src/runner/gpu/self-test/tensors.ts';
import { quantizeModelSpec } from '../../../src/runner/quantize-model.ts';
import { createSeededTokens } from '../../../src/tools/bench/index.ts';
import { checkBatchInvariance } from '../../support/check-batch-invariance.ts';
import { createEmulatedRunner } from '../../support/cuda-kernels/emulated-runner.ts';
import { SMALL_GPUS } from '../../support/cuda-kernels/emulator.ts';
import { selectSweep } from '../../support/sweep.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

/** Dense with biases, and recurrent layers. Other tests compile the same kernels. */
const DEFAULT_CASES = [
  ['gpt2', {}],
  ['qwen3_5', {}],
];
const SHORT_SIZES = { tokenCount: 270, forkPositions: [0, 63, 130, 258], stepCount: 1, maxOtherTokenCount: 70 };
/** The sequence spans two of attention's segments. */
const LONG_SIZES = { tokenCount: 1200, forkPositions: [64, 1023, 1160], stepCount: 4, maxOtherTokenCount: 250 };
const ALL_CASES = [
  ...DEFAULT_CASES,
  // The skinny GEMM runs one of qwen3_5's shapes, and with these sizes also layers with biases.
  ['llama-biased', { overrides: { hidden_size: 256, intermediate_size: 256, num_hidden_layers: 1 } }],
  ['gemma4-moe', {}],
  ['gpt2', { cublasFault: 'one-row' }],
  ['qwen4_moe', {}],
  ['qwen3', { quantize: 'fp8', fp8Activations: true }],
  ['qwen3_5_moe', { quantize: 'int4' }],
  ['llama', { sizes: LONG_SIZES }],
  ['llama-biased', { dtype: 'bf16', variant: 'mma', quantize: 'int8' }],
  ['gemma3', { kvDtype: 'fp8' }],
  ['qwen3', { kvDtype: 'fp8' }],
  ['gemma4', {}],
  ['gpt_oss', { dtype: 'bf16' }],
];

afterEach(() => vi.unstubAllEnvs());

test.each(selectSweep(DEFAULT_CASES, ALL_CASES))(
  'the logits of %s with %j are batch-invariant',
  async (name, { sizes = SHORT_SIZES, variant = 'wgmma', cublasFault, quantize, overrides, ...options }) => {
    vi.stubEnv('CUDA_STUB_CUBLAS_FAULT', cublasFault);
    const storedSpec = readModelSpec(writeTinyCheckpoint(name, overrides));
    const spec = quantize ? quantizeModelSpec(storedSpec, quantize) : storedSpec;
    // The reference runs eagerly, so it has no padding rows.
    const [reference, batched] = [false, true].map((cudaGraphs) =>
      createEmulatedRunner(
        spec,
        { dtype: 'f16', kvTokens: 16_384, maxBatchTokens: 512, cudaGraphs, overlapsLaunches: false, ...options },
        SMALL_GPUS[variant],
      ),
    );
    expect(batched.notes.some((note) => note.endsWith('The GEMM kernels replace it.'))).toBe(cublasFault !== undefined);
    if (overrides || name === 'qwen3_5') expect(batched.notes.join(' ')).toMatch(/For [1-9] weight shapes, the skinny/);
    expect(batched.notes.join(' ')).not.toContain('Batch invariance');
    for (const bytes of batched.poolTensors) bytes.fill(NAN_BYTE);
    const tokens = Int32Array.from(createSeededTokens(name, sizes.tokenCount, spec.vocabularySize));
    await checkBatchInvariance(reference.runner, batched.runner, { ...sizes, tokens });
    expect(batched.session.graphIds).not.toContain(-1);
  },
);
