// Times the CPU linear and Gated DeltaNet kernels and full model steps, each against its roofline bound on this machine:
// node bench/kernels.ts [--shape NAME] [--kernels NAME] [--quantize NAME] [--kv-dtype NAME] [--threads N] [--encodings]
// --encodings also times the linear layers in the encodings of published checkpoints.
import { parseArgs } from 'node:util';
import { readModelSpec } from '../src/model/read-model-spec.ts';
import type { ScaleType, WeightEncoding } from '../src/model/weights/quantized-weight.ts';
import { loadAddon } from '../src/native/addon.ts';
import { createCacheLayout } from '../src/runner/cache-layout.ts';
import { createCpuBackend } from '../src/runner/graph/cpu-backend.ts';
import { PackedWeights } from '../src/runner/graph/packed-weights.ts';
import { loadRunner } from '../src/runner/load-runner.ts';
import { quantizeModelSpec } from '../src/runner/quantize-model.ts';
import type { ScheduledSequence } from '../src/runner/runner.ts';
import type { RunnerOptions } from '../src/runner/runner-options.ts';
import { createArray } from './support/arrays.ts';
import { getPageListLayout, runStep, scheduleSequence } from './support/drive-runner.ts';
import { createGatedDeltaNetBenchmark } from './support/gated-delta-net-benchmark.ts';
import { createNativeLinearBenchmark } from './support/linear-benchmark.ts';
import { measurePeakThroughput } from './support/peak-throughput.ts';
import {
  computeStepFlops,
  countMixerMacs,
  countWeights,
  ensureSyntheticModel,
  listLinearLayers,
} from './support/synthetic-model.ts';
import { roundTo } from './support/tables.ts';
import { measureMedianMs } from './support/timing.ts';

/** Each sequence has `prefixTokens` shared and `suffixTokens` unshared cached tokens, and computes `queryTokens`. */
type StepCase = [name: string, sequenceCount: number, prefixTokens: number, suffixTokens: number, queryTokens: number];

const STEP_CASES: readonly StepCase[] = [
  ['prefill 512', 1, 0, 0, 512],
  ['prefill 512 after 4,096', 1, 4096, 0, 512],
  ['prefill 32 after 4,096', 1, 4096, 0, 32],
  ['decode 1 after 64', 1, 0, 64, 1],
  ['decode 1 after 4,096', 1, 4096, 0, 1],
  ['decode 8 after 288 each', 8, 0, 288, 1],
  ['decode 16 after a shared 2,048 and 96 each', 16, 2048, 96, 1],
  ['decode 16 after 2,144 each', 16, 0, 2144, 1],
];

const DELTA_NET_CASES: readonly StepCase[] = [
  ['Gated DeltaNet layers, prefill 512', 1, 0, 64, 512],
  ['Gated DeltaNet layers, decode 16', 16, 0, 64, 1],
];

const createGroups = (size: number, scaleType: ScaleType, hasZeroPoints = false) => ({
  size,
  scaleType,
  hasZeroPoints,
});

const CHECKPOINT_ENCODINGS: Readonly<Record<string, WeightEncoding>> = {
  'block FP8': { valueType: 'fp8', groups: createGroups(128, 'f32'), hasRowScales: false },
  'per-channel W8A16': { valueType: 'int8', hasRowScales: true },
  W4A16: { valueType: 'int4', groups: createGroups(128, 'bf16'), hasRowScales: false },
  AWQ: { valueType: 'int4', groups: createGroups(128, 'f16', true), hasRowScales: false },
  MXFP4: { valueType: 'fp4', groups: createGroups(32, 'e8m0'), hasRowScales: false },
  NVFP4: { valueType: 'fp4', groups: createGroups(16, 'e4m3'), hasRowScales: true },
};

const { values: flags } = parseArgs({
  options: {
    shape: { type: 'string', default: 'SmolLM2-135M' },
    kernels: { type: 'string', default: 'auto' },
    quantize: { type: 'string' },
    'kv-dtype': { type: 'string' },
    threads: { type: 'string' },
    encodings: { type: 'boolean' },
  },
});
const quantize = flags.quantize as RunnerOptions['quantize'];
const directory = ensureSyntheticModel(flags.shape);
const storedSpec = readModelSpec(directory);
const spec = quantize ? quantizeModelSpec(storedSpec, quantize) : storedSpec;
const { runner, description } = loadRunner({
  directory,
  device: 'cpu',
  kernels: flags.kernels as RunnerOptions['kernels'],
  quantize,
  kvDtype: flags['kv-dtype'] as RunnerOptions['kvDtype'],
  threads: flags.threads ? Number(flags.threads) : undefined,
  kvTokens: 81_920,
});
const { threads } = description;
const { limits } = runner;
const { bf16Gflops, readGBps } = measurePeakThroughput(description.kernels, threads);
console.log(`${flags.shape}, ${description.dtype}, ${description.kernels} kernels, ${threads} threads`);
console.log(`Peak throughput: ${bf16Gflops.toFixed(0)} GFLOP/s, ${readGBps.toFixed(1)} GB/s`);

// The roofline is that of floating-point arithmetic, which integer dot products can exceed.
const table: Record<string, object> = {};

async function measureRow(name: string, flops: number, bytes: number, action: () => unknown): Promise<void> {
  const ms = await measureMedianMs(action);
  const rooflineMs = Math.max(flops / bf16Gflops, bytes / readGBps) / 1e6;
  table[name] = {
    ms: roundTo(ms, 2),
    'GFLOP/s': roundTo(flops / ms / 1e6, 0),
    'GB/s': roundTo(bytes / ms / 1e6, 1),
    '% of roofline': roundTo((100 * rooflineMs) / ms, 0),
  };
}

const addon = loadAddon();
const kernels = addon.kernelSets.find(({ name }) => name === description.kernels)!;
const backendOptions = {
  addon,
  kernels,
  threads,
  weightFormat: 'bf16',
  kvFormat: (['fp8', 'int8'] as const).find((name) => name === flags['kv-dtype']) ?? 'bf16',
} as const;
const weightCount = countWeights(listLinearLayers(spec));

/** Returns the size of the packed weights. */
async function measureLinearLayers(name: string, encoding?: WeightEncoding): Promise<number> {
  const linear = createNativeLinearBenchmark(spec, backendOptions, encoding);
  for (const rowCount of [1, 16, 64, 512]) {
    const flops = 2 * rowCount * weightCount;
    await measureRow(`${name} layers, ${rowCount} rows`, flops, linear.weightBytes, linear.prepareRun(rowCount));
  }
  linear.close();
  return linear.weightBytes;
}

const linearBytes = await measureLinearLayers('linear');
if (flags.encodings) {
  for (const [name, encoding] of Object.entries(CHECKPOINT_ENCODINGS)) await measureLinearLayers(name, encoding);
}

const { countPages, statePageCount } = getPageListLayout(limits);

/** Each sequence has its own recurrent state, and then the blocks of the prefix. */
function createSequences([, sequenceCount, prefixTokens, suffixTokens, queryTokens]: StepCase): ScheduledSequence[] {
  const freePages = [...Array(limits.pageCount).keys()];
  const sharedPages = freePages.splice(0, countPages(prefixTokens) - statePageCount);
  const position = prefixTokens + suffixTokens;
  const tokens = Int32Array.from({ length: queryTokens }, (_, index) => 300 + position + index);
  return createArray(sequenceCount, () => {
    const ownPages = freePages.splice(0, countPages(suffixTokens + queryTokens));
    return scheduleSequence(limits, ownPages.toSpliced(statePageCount, 0, ...sharedPages), tokens, position, 1);
  });
}

const backend = createCpuBackend(backendOptions);
const { placements } = createCacheLayout(spec, backend.kvFormat, backend.gatedDeltaNet?.getStateUnits);

/** The bytes of recurrent state and, if `includesKv`, of KV that a step must transfer. Shared KV is read once. */
function countCacheBytes(
  [, sequenceCount, prefixTokens, suffixTokens, queryTokens]: StepCase,
  includesKv = true,
): number {
  let byteCount = 0;
  for (const [placement, { mixer }] of new Map(
    placements.map((placement, index) => [placement, spec.layers[index]!]),
  )) {
    if (placement.kind === 'state') byteCount += 2 * sequenceCount * placement.unitCount * placement.unitBytes;
    else if (mixer.kind === 'attention' && includesKv) {
      const windowTokens = (mixer.slidingWindow ?? Infinity) + queryTokens - 1;
      const ownTokens = Math.min(suffixTokens + queryTokens, windowTokens);
      const tokenCount = Math.min(prefixTokens, windowTokens - ownTokens) + sequenceCount * ownTokens;
      byteCount += (2 * placement.blockBytes * tokenCount) / limits.pageSize;
    }
  }
  return byteCount;
}

if (limits.cacheGroups?.recurrent) {
  const deltaNet = createGatedDeltaNetBenchmark(spec, backendOptions, limits);
  for (const stepCase of DELTA_NET_CASES) {
    const [name, sequenceCount, , , queryTokens] = stepCase;
    const flops = deltaNet.mixers.reduce(
      (sum, mixer) => sum + 2 * sequenceCount * countMixerMacs(mixer, 0, queryTokens),
      0,
    );
    await measureRow(name, flops, countCacheBytes(stepCase, false), deltaNet.prepareRun(createSequences(stepCase)));
  }
  deltaNet.close();
}

const lmHead = new PackedWeights(addon, kernels, 'bf16', { projections: [{ weight: spec.lmHead }] });
const modelBytes = linearBytes + lmHead.columnCount * lmHead.bytesPerColumn;
// The OS maps all unwritten memory to one zero page, so reading unwritten KV pages would use no memory bandwidth.
const firstBlock = createSequences(['', 1, 0, 0, limits.pageSize])[0]!;
const from = firstBlock.pages[0]!;
runStep(runner, { pageCopies: [], sequences: [firstBlock] });
runner.copyPages(createArray(limits.pageCount, (to) => ({ from, to })));

for (const stepCase of STEP_CASES) {
  const [name, sequenceCount, prefixTokens, suffixTokens, queryTokens] = stepCase;
  const sequences = createSequences(stepCase);
  const flops = sequenceCount * computeStepFlops(spec, prefixTokens + suffixTokens, queryTokens);
  await measureRow(name, flops, modelBytes + countCacheBytes(stepCase), () =>
    runStep(runner, { pageCopies: [], sequences }),
  );
}
runner.close();
console.table(table);
