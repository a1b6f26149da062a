// Every kernel's machine code, from the pinned compiler, for each supported architecture.
import { beforeAll, test } from 'vitest';
import { generateSource, getArchitecture } from '../../../src/runner/gpu/cuda/kernel-module.ts';
import { createKernelModule } from '../../../src/runner/gpu/cuda/kernel-modules.ts';
import { createSamplingSpec } from '../../../src/runner/gpu/cuda/sampling-module.ts';
import {
  findViolations,
  getExpectations,
  summarizeViolations,
} from '../../support/cuda-kernels/sass/find-violations.ts';
import { installPinnedCompiler } from '../../support/cuda-kernels/sass/tool-wheels.ts';
import { compileSource } from '../../support/cuda-kernels/sass/toolchain.ts';
import { selectSweep } from '../../support/sweep.ts';

const TIMEOUT_MS = 300_000;
/** An A100, an A10, an L40S, an H100 and an RTX 5090. */
const GPUS = {
  sm_80: { capability: 80, multiprocessors: 108, multiprocessorSharedBytes: 164 << 10 },
  sm_86: { capability: 86, multiprocessors: 72, multiprocessorSharedBytes: 100 << 10 },
  sm_89: { capability: 89, multiprocessors: 142, multiprocessorSharedBytes: 100 << 10 },
  sm_90a: { capability: 90, multiprocessors: 132, multiprocessorSharedBytes: 228 << 10 },
  sm_120: { capability: 120, multiprocessors: 170, multiprocessorSharedBytes: 100 << 10 },
};
/** A T4, which runs only the kernels for sampling, quantized weights and experts. */
const TURING_GPU = { capability: 75, multiprocessors: 40, multiprocessorSharedBytes: 64 << 10 };
/** The query and KV head counts for each head size. Group sizes that are not powers of two need more registers. */
const HEAD_COUNTS = { 16: [4, 4], 32: [8, 2], 64: [9, 3], 96: [32, 32], 128: [32, 8], 256: [24, 4], 512: [32, 4] };
/** Each row alternates between the types, so that every head size and every architecture gets both. */
const CASES = [
  ['sm_90a', 'wgmma', { 64: 'bf16', 128: 'bf16', 256: 'f16', 512: 'bf16' }],
  ['sm_90a', 'wgmma', { 64: 'f16', 128: 'f16', 256: 'bf16', 512: 'f16' }],
  ['sm_90a', 'mma', { 16: 'f16', 32: 'bf16', 96: 'bf16', 128: 'f16', 256: 'bf16', 512: 'f16' }],
  ['sm_80', 'mma', { 16: 'bf16', 64: 'f16', 96: 'f16', 128: 'bf16', 256: 'f16', 512: 'bf16' }],
  ['sm_86', 'mma', { 32: 'bf16', 96: 'bf16', 128: 'f16', 256: 'bf16', 512: 'f16' }],
  ['sm_89', 'mma', { 64: 'bf16', 96: 'f16', 128: 'bf16', 512: 'bf16' }],
  ['sm_120', 'mma', { 32: 'f16', 64: 'bf16', 96: 'bf16', 128: 'f16', 256: 'bf16', 512: 'bf16' }],
].flatMap(([architecture, variant, types]) =>
  Object.entries(types).map(([headSize, type]) => ({ architecture, variant, headSize: Number(headSize), type })),
);
/** gpt-oss has sinks and head size 64. The FP8 cases cover each architecture, and the head sizes with the most registers. */
const FEATURE_CASES = [
  { architecture: 'sm_90a', variant: 'wgmma', headSize: 64, type: 'bf16', hasSinks: true },
  { architecture: 'sm_90a', variant: 'wgmma', headSize: 128, type: 'bf16', kvDtype: 'fp8' },
  { architecture: 'sm_90a', variant: 'wgmma', headSize: 512, type: 'f16', kvDtype: 'fp8' },
  { architecture: 'sm_80', variant: 'mma', headSize: 256, type: 'bf16', kvDtype: 'fp8' },
  { architecture: 'sm_86', variant: 'mma', headSize: 64, type: 'bf16', kvDtype: 'fp8', hasSinks: true },
  { architecture: 'sm_89', variant: 'mma', headSize: 96, type: 'f16', kvDtype: 'fp8' },
  { architecture: 'sm_120', variant: 'mma', headSize: 128, type: 'bf16', kvDtype: 'fp8' },
];

/** Each case compiles for seconds, so the subset is the first case for an H100. */
const selectCases = (cases) => selectSweep([cases.find(([architecture]) => architecture === 'sm_90a')], cases);

let compiler;
beforeAll(async () => {
  compiler = await installPinnedCompiler();
}, TIMEOUT_MS);

async function listViolations(spec) {
  const module = createKernelModule(spec);
  const cubin = await compileSource(compiler, generateSource(module), getArchitecture(spec));
  // The driver reserves 1 KiB for each block.
  const oversized = module.launches.filter(
    ({ sharedMemoryBytes = 0 }) => sharedMemoryBytes + 1024 > spec.gpu.multiprocessorSharedBytes,
  );
  return [
    ...summarizeViolations(await findViolations(cubin, getExpectations(module))),
    ...oversized.map(({ name, sharedMemoryBytes }) => `${name} needs ${sharedMemoryBytes} bytes of shared memory`),
  ];
}

test.concurrent.for(selectSweep([CASES.find(({ headSize }) => headSize === 128)], [...CASES, ...FEATURE_CASES]))(
  'attention for $architecture, $variant, head size $headSize, $type, kvDtype $kvDtype, hasSinks $hasSinks',
  { timeout: TIMEOUT_MS },
  async ({ architecture, variant, headSize, type, kvDtype, hasSinks }, { expect }) => {
    const [headCount, kvHeadCount] = HEAD_COUNTS[headSize];
    const heads = { headCount, kvHeadCount, headSize, attentionScale: headSize ** -0.5, hasSinks };
    const spec = { kind: 'attention', heads, type, gpu: GPUS[architecture], variant, pageSize: 64, kvDtype };
    expect(await listViolations(spec)).toEqual([]);
  },
);

test.concurrent.for(
  selectCases([...Object.keys(GPUS).map((architecture) => [architecture, 'bf16']), ['sm_120', 'f16']]),
)('the row kernels for %s, %s', { timeout: TIMEOUT_MS }, async ([architecture, type], { expect }) => {
  expect(await listViolations({ kind: 'row', type, gpu: GPUS[architecture] })).toEqual([]);
});

test.concurrent.for(
  selectCases(Object.keys(GPUS).map((architecture, index) => [architecture, index % 2 ? 'bf16' : 'f16'])),
)('the MTP kernels for %s, %s', { timeout: TIMEOUT_MS }, async ([architecture, type], { expect }) => {
  expect(await listViolations({ kind: 'mtp', type, gpu: GPUS[architecture] })).toEqual([]);
});

test.concurrent.for(selectCases(Object.entries({ sm_75: TURING_GPU, ...GPUS })))(
  'the sampling kernels for %s',
  { timeout: TIMEOUT_MS },
  async ([, gpu], { expect }) => {
    expect(await listViolations(createSamplingSpec(gpu))).toEqual([]);
  },
);

/** The shapes of Qwen4's checkpoints, and of transformers' defaults. */
test.concurrent.for(
  selectCases([
    ['sm_80', 'f16', 24, 4, 128],
    ['sm_86', 'bf16', 16, 16, 256, 'fp8'],
    ['sm_89', 'bf16', 16, 4, 256],
    ['sm_90a', 'bf16', 16, 4, 256],
    ['sm_120', 'bf16', 24, 4, 128, 'fp8'],
  ]),
)(
  'sparse attention for %s, %s, %i heads, %i indexer heads of size %i',
  { timeout: TIMEOUT_MS },
  async ([architecture, type, headCount, indexerHeadCount, headSize, kvDtype], { expect }) => {
    const heads = { headCount, kvHeadCount: 2, headSize: 256, attentionScale: 1 / 16 };
    const indexer = {
      headCount: indexerHeadCount,
      headSize,
      tokensPerGroup: 4,
      selectedGroupCount: 512,
      epsilon: 1e-6,
    };
    const spec = { kind: 'sparse-attention', heads, indexer, type, gpu: GPUS[architecture], pageSize: 64, kvDtype };
    expect(await listViolations(spec)).toEqual([]);
  },
);

/** The first three have the head counts of Qwen3.5's sizes, which get different tiles. */
test.concurrent.for(
  selectCases([
    ['sm_90a', 'bf16', 16, 128],
    ['sm_90a', 'f16', 32, 128],
    ['sm_90a', 'bf16', 48, 128],
    ['sm_80', 'f16', 48, 128],
    ['sm_86', 'bf16', 32, 128],
    ['sm_89', 'bf16', 16, 64],
    ['sm_120', 'bf16', 48, 128],
    ['sm_120', 'f16', 2, 16],
  ]),
)(
  'Gated DeltaNet for %s, %s, %i value heads of size %i',
  { timeout: TIMEOUT_MS },
  async ([architecture, type, valueHeadCount, headSize], { expect }) => {
    const headSizes = { keyHeadSize: headSize, valueHeadSize: headSize };
    const shape = { keyHeadCount: Math.min(valueHeadCount, 16), valueHeadCount, ...headSizes, convolutionSize: 4 };
    expect(await listViolations({ kind: 'delta-net', shape, type, gpu: GPUS[architecture] })).toEqual([]);
  },
);

/** The shapes of Granite 1B, Qwen3-30B and gpt-oss-120b, and the largest expert counts. */
test.concurrent.for(
  selectCases([
    ['sm_75', 'f16', 1024, 32, 8],
    ['sm_80', 'bf16', 2048, 128, 8],
    ['sm_86', 'f16', 2880, 128, 4],
    ['sm_89', 'bf16', 2048, 256, 8],
    ['sm_90a', 'bf16', 4096, 512, 10],
    ['sm_120', 'bf16', 2880, 2048, 32],
  ]),
)(
  'expert routing for %s, %s, hidden size %i, %i experts, %i per token',
  { timeout: TIMEOUT_MS },
  async ([architecture, type, hiddenSize, expertCount, expertsPerToken], { expect }) => {
    const shape = { hiddenSize, expertCount, expertsPerToken };
    expect(await listViolations({ kind: 'expert', shape, type, gpu: GPUS[architecture] ?? TURING_GPU })).toEqual([]);
  },
);

/** Each architecture, value type and activation type, and the formats with the most registers. */
test.concurrent.for(
  selectCases([
    ['sm_75', 'mma', 'f16', 'int8', 2, 2, true],
    ['sm_80', 'mma', 'bf16', 'fp8', 1, 2, false],
    ['sm_86', 'mma', 'bf16', 'half', 1, 0, false],
    ['sm_89', 'mma', 'f16', 'fp4', 2, 1, false],
    ['sm_90a', 'wgmma', 'bf16', 'int4', 4, 2, true],
    ['sm_90a', 'wgmma', 'bf16', 'half', 1, 0, false],
    ['sm_90a', 'fp8-wgmma', 'bf16', 'fp8', 1, 2, false],
    ['sm_120', 'mma', 'bf16', 'fp4', 4, 1, false],
  ]),
)(
  'the GEMM for %s, %s, %s, %s weights',
  { timeout: TIMEOUT_MS },
  async ([architecture, variant, type, valueType, groupsPerStage, scaleBytes, hasZeroPoints], { expect }) => {
    const format = { valueType, groupsPerStage, scaleBytes, hasZeroPoints };
    const gpu = GPUS[architecture] ?? TURING_GPU;
    expect(await listViolations({ kind: 'gemm', format, variant, type, gpu })).toEqual([]);
  },
);

test.concurrent.for(selectSweep(['bf16'], ['bf16', 'f16']))(
  'the skinny GEMM for sm_90a, %s',
  { timeout: TIMEOUT_MS },
  async (type, { expect }) => {
    expect(await listViolations({ kind: 'skinny-gemm', type, gpu: GPUS.sm_90a })).toEqual([]);
  },
);

/** The hidden sizes of Qwen4's models, and the largest that the kernels support. */
test.concurrent.for(
  selectCases([
    ['sm_90a', 'bf16', 2048],
    ['sm_80', 'f16', 2560],
    ['sm_86', 'bf16', 5120],
    ['sm_89', 'f16', 8192],
    ['sm_120', 'bf16', 2048],
  ]),
)(
  'hyper-connections and n-gram embeddings for %s, %s, hidden size %i',
  { timeout: TIMEOUT_MS },
  async ([architecture, type, hiddenSize], { expect }) => {
    const shape = { streamCount: 4, hiddenSize, ngramSize: 3, headsPerNgram: 8, headSize: 160, convolutionSize: 4 };
    for (const kind of ['streams', 'ngram']) {
      expect(await listViolations({ kind, shape, type, gpu: GPUS[architecture] })).toEqual([]);
    }
  },
);
