// Times the attention kernels in isolation, for each kernel variant, head size and KV dtype, with and without batch invariance.
import {
  AttentionModule,
  type AttentionSpec,
  encodeAttentionArguments,
  getKernelVariants,
} from '../../src/runner/gpu/cuda/attention-module.ts';
import { type FusedKernels, getUnsupportedGpuReason } from '../../src/runner/gpu/cuda/fused-kernels.ts';
import {
  createAttentionArguments,
  createSequence,
  NO_INDEXER_TENSORS,
  planAttention,
} from '../../src/runner/gpu/self-test/attention-check.ts';
import { Fp8Pool } from '../../src/runner/gpu/self-test/fp8-pool.ts';
import { createRandomTensor } from '../../src/runner/gpu/self-test/tensors.ts';
import type { KernelBench } from './kernel-bench.ts';
import type { Sizes } from './sizes.ts';
import { createStepCases, type StepCase } from './steps.ts';

function createSequences(
  { groupCount, groupSize, prefixTokens, suffixTokens, queryTokens }: StepCase,
  pageSize: number,
) {
  let pageCount = 0;
  const allocatePages = (tokenCount: number) =>
    Array.from({ length: Math.ceil(tokenCount / pageSize) }, () => pageCount++);
  const sharedTokens = prefixTokens - (prefixTokens % pageSize);
  const sequences = Array.from({ length: groupCount }, () => allocatePages(sharedTokens)).flatMap((sharedPages) =>
    Array.from({ length: groupSize }, () =>
      createSequence(
        [...sharedPages, ...allocatePages(suffixTokens + queryTokens)],
        sharedTokens + suffixTokens,
        queryTokens,
      ),
    ),
  );
  return { sequences, pageCount };
}

/** Random 16-bit values are not valid FP8 scales, so an FP8 pool repeats one converted page. */
function uploadPool(bench: KernelBench, spec: AttentionSpec, pageCount: number) {
  const layer = createAttentionArguments(spec, {});
  if (!spec.kvDtype) return bench.uploadRandom(pageCount * layer.pageStride);
  const halfLayer = createAttentionArguments({ ...spec, kvDtype: undefined }, {});
  const halfPage = createRandomTensor('page', spec.type, halfLayer.pageStride / 2, 2);
  return bench.upload(new Fp8Pool(spec, layer, halfLayer, halfPage).bytes, pageCount * layer.pageStride);
}

/** Returns the median time of one layer's attention, in microseconds. */
function timeAttention(bench: KernelBench, kernels: FusedKernels<AttentionModule>, stepCase: StepCase): number {
  const { module } = kernels;
  const { heads, pageSize } = module.spec;
  const { sequences, pageCount } = createSequences(stepCase, pageSize);
  const rows = sequences.length * stepCase.queryTokens;
  const layer = createAttentionArguments(module.spec, {});
  const { tables } = planAttention(module, layer, sequences);
  const qkvWidth = (heads.headCount + 2 * heads.kvHeadCount) * heads.headSize;
  const pool = uploadPool(bench, module.spec, pageCount);
  const buffers = [
    bench.uploadRandom(2 * rows * qkvWidth),
    pool,
    pool,
    // The layer has no RoPE tables or norm weights.
    ...Array<undefined>(5),
    ...(heads.hasSinks ? [bench.uploadRandom(2 * heads.headCount)] : []),
    ...tables.map((table) => bench.upload(table)),
    bench.allocate(4 * module.getWorkspaceWords()),
    ...NO_INDEXER_TENSORS,
    bench.allocate(2 * rows * heads.headCount * heads.headSize),
  ];
  const scalars = { rowCount: rows, columnCount: qkvWidth, ...encodeAttentionArguments(layer) };
  const microseconds = bench.timeNode(kernels, module.launches, buffers, scalars);
  bench.freeBuffers();
  return microseconds;
}

/** Adds the steps in which fixed partitions cost most. */
function createAttentionCases(sizes: Sizes): Record<string, StepCase> {
  const { streams, longPrefixTokens, shared } = sizes;
  const decode = {
    groupCount: 1,
    groupSize: 2 * streams,
    prefixTokens: longPrefixTokens,
    suffixTokens: shared.outputTokens,
    queryTokens: 1,
  };
  return {
    ...createStepCases(sizes),
    'decode, one shared prefix': decode,
    'decode, one shared prefix that ends inside a partition': { ...decode, prefixTokens: longPrefixTokens + 192 },
    '32 drafts each, one shared prefix': { ...decode, groupSize: Math.ceil(streams / 8), queryTokens: 33 },
  };
}

/** Uses the large model's head counts. */
export function measureAttentionKernels(bench: KernelBench): void {
  const { sizes, record } = bench.job;
  const { gpu } = bench.setup;
  const { num_attention_heads: headCount, num_key_value_heads: kvHeadCount } = sizes.large.config;
  for (const headSize of sizes.attention.headSizes) {
    const heads = { headCount, kvHeadCount, headSize, attentionScale: headSize ** -0.5 };
    for (const variant of getKernelVariants(heads, gpu)) {
      for (const batchInvariance of [true, false]) {
        const format = { type: 'bf16', pageSize: 64, batchInvariance } as const;
        const kernels = bench.loadKernels(new AttentionModule({ kind: 'attention', heads, gpu, variant, ...format }));
        const timeCase = ([name, stepCase]: [string, StepCase]) => [name, timeAttention(bench, kernels, stepCase)];
        const microseconds = Object.fromEntries(Object.entries(createAttentionCases(sizes)).map(timeCase));
        record({ attention: { headSize, variant, batchInvariance, microseconds } });
      }
    }
  }
}

/** A smoke test takes only the last. */
const KV_DTYPE_SHAPES = [
  { name: 'Llama-3.1-8B', heads: { headCount: 32, kvHeadCount: 8, headSize: 128 } },
  { name: 'gpt-oss', heads: { headCount: 64, kvHeadCount: 8, headSize: 64, hasSinks: true } },
] as const;

/** Times FP8 KV beside 16-bit KV, on steps that share no prefix. The decodes read more than an L2 cache holds. */
export function measureKvDtypes(bench: KernelBench): void {
  const { sizes, isSmokeTest, record } = bench.job;
  const { gpu, type } = bench.target;
  if (getUnsupportedGpuReason(bench.setup.gpu)) return;
  const { 'decode, many streams': decode, 'prefill after a long prefix': prefill } = createStepCases(sizes);
  const stepCases = {
    [`${sizes.streams} decodes after ${sizes.streamTokens} tokens`]: decode!,
    [`8 decodes after ${sizes.longPrefixTokens} tokens`]: {
      ...decode!,
      groupCount: 8,
      suffixTokens: sizes.longPrefixTokens,
    },
    'prefill after a long prefix': prefill!,
  };
  for (const shape of KV_DTYPE_SHAPES.slice(isSmokeTest ? -1 : 0)) {
    const smokeTestHeads = isSmokeTest && { headCount: 2, kvHeadCount: 1 };
    const heads = { ...shape.heads, ...smokeTestHeads, attentionScale: shape.heads.headSize ** -0.5 };
    const variant = getKernelVariants(heads, gpu)[0]!;
    for (const kvDtype of ([undefined, 'fp8'] as const).slice(isSmokeTest ? -1 : 0)) {
      const module = new AttentionModule({ kind: 'attention', heads, type, gpu, variant, pageSize: 64, kvDtype });
      const kernels = bench.loadKernels(module);
      const kvBytesPerToken =
        (2 * createAttentionArguments(module.spec, {}).placement.blockBytes) / module.spec.pageSize;
      const queryWidth = heads.headCount * heads.headSize;
      for (const [stepName, stepCase] of Object.entries(stepCases)) {
        const { groupCount, suffixTokens, queryTokens } = stepCase;
        const kernel = {
          name: `Attention of ${shape.name}, ${kvDtype ?? type} KV, ${stepName}`,
          microseconds: timeAttention(bench, kernels, stepCase),
          bytes: groupCount * ((suffixTokens + queryTokens) * kvBytesPerToken + 4 * queryTokens * queryWidth),
          flops: 4 * groupCount * queryTokens * (suffixTokens + (queryTokens + 1) / 2) * queryWidth,
        };
        record({ kernel });
      }
    }
  }
}
