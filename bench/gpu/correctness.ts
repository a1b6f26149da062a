// Each stage computes the same logits in two ways. Inputs are seeded tokens, not samples, so both see the same input.
import { join } from 'node:path';
import { readModelSpec } from '../../src/model/read-model-spec.ts';
import type { Runner } from '../../src/runner/runner.ts';
import { createSeededTokens } from '../../src/tools/bench/index.ts';
import {
  argmax,
  computeMaxAbsDifference,
  computeMeanKl,
  createPageAllocator,
  runStep,
  scheduleSequence,
} from '../support/drive-runner.ts';
import { writeRandomCheckpoint } from '../support/model/random-checkpoint.ts';
import type { LogitsComparison, StageJob } from './job.ts';
import { FUSED, type KernelSet, listKernelSets, PROVIDER } from './kernel-sets.ts';
import { forkPageList } from './page-lists.ts';
import {
  CACHE_GROUP_MODELS,
  FAMILY_MODELS,
  listPackedParityModels,
  listParityModels,
  type ParityModel,
} from './parity-models.ts';
import { type RunnerModel, type RunnerOverrides, withRunner } from './with-runner.ts';

/** One array of logits per row. */
type LogitsRows = Float32Array[];
type LogitsPair = [reference: LogitsRows, actual: LogitsRows];

/**
 * The first five cross a page or CUDA graph bucket boundary while decoding. The longest finishes first, so the batch
 * size bucket and the KV length bucket both shrink.
 */
const DECODE_STREAMS = [1018, 506, 250, 122, 58, 17, 3].map((promptTokens, index) => ({
  promptTokens,
  stepCount: 12 + 3 * index,
}));
/** Not a multiple of any page size, so the cache hit ends inside a page. */
const CACHED_TOKENS = 1000;
const NEW_TOKENS = 32;
/** Multiples of every page size. */
const SHARED_PREFIX_LENGTHS = [512, 768] as const;
const STREAMS_PER_PREFIX = 7;

function createTokens(runner: Runner, key: string, count: number): Int32Array {
  return Int32Array.from(createSeededTokens(key, count, runner.limits.vocabularySize));
}

function copyLogits(runner: Runner, rowCount: number): LogitsRows {
  return Array.from({ length: rowCount }, (_, row) => runner.readLogits(row).slice());
}

interface PrefillOptions {
  readonly start?: number;
  readonly logitsRowCount: number;
}

/** Prefills `tokens` from `start` in the minimum number of steps. Returns the last `logitsRowCount` rows of logits. */
function runPrefill(runner: Runner, tokens: Int32Array, pages: readonly number[], options: PrefillOptions): LogitsRows {
  const { start = 0, logitsRowCount } = options;
  const { maxBatchTokens } = runner.limits;
  const firstEnd = start + ((tokens.length - start - 1) % maxBatchTokens) + 1;
  for (let position = start, end = firstEnd; position < tokens.length; position = end, end += maxBatchTokens) {
    const rowCount = end === tokens.length ? logitsRowCount : 0;
    const sequence = scheduleSequence(runner.limits, pages, tokens.subarray(position, end), position, rowCount);
    runStep(runner, { pageCopies: [], sequences: [sequence] });
  }
  return copyLogits(runner, logitsRowCount);
}

/** Returns the logits after each stream's prompt, followed by those of every decode step. */
export function runDecodeStreams(runner: Runner): LogitsRows {
  const allocatePages = createPageAllocator(runner);
  const rows: LogitsRows = [];
  const streams = DECODE_STREAMS.filter(
    ({ promptTokens, stepCount }) => promptTokens + stepCount <= runner.limits.maxModelLength,
  ).map((stream) => {
    const tokens = createTokens(runner, `stream ${stream.promptTokens}`, stream.promptTokens + stream.stepCount);
    const pages = allocatePages(tokens.length);
    rows.push(...runPrefill(runner, tokens.subarray(0, stream.promptTokens), pages, { logitsRowCount: 1 }));
    return { ...stream, tokens, pages };
  });
  for (let step = 0; step < streams.at(-1)!.stepCount; step++) {
    const sequences = streams
      .filter(({ stepCount }) => step < stepCount)
      .map(({ tokens, pages, promptTokens }) => {
        const position = promptTokens + step;
        return scheduleSequence(runner.limits, pages, tokens.subarray(position, position + 1), position);
      });
    runStep(runner, { pageCopies: [], sequences });
    rows.push(...copyLogits(runner, sequences.length));
  }
  return rows;
}

/** Returns the logits of one prompt without a cache hit, and after a hit on another prompt's pages. */
export function runColdAndWarm(runner: Runner): LogitsPair {
  const allocatePages = createPageAllocator(runner);
  const prefix = createTokens(runner, 'prefix', CACHED_TOKENS);
  const createPrompt = (key: string) => Int32Array.of(...prefix, ...createTokens(runner, key, NEW_TOKENS));
  const [prompt, cachedPrompt] = [createPrompt('new'), createPrompt('earlier')];
  const cold = runPrefill(runner, prompt, allocatePages(prompt.length), { logitsRowCount: NEW_TOKENS });
  const cachedPages = allocatePages(cachedPrompt.length);
  runPrefill(runner, cachedPrompt, cachedPages, { logitsRowCount: 1 });
  // Returns a recurrent state to the end of the prefix. The KV after it stays in the pages.
  runPrefill(runner, prefix, cachedPages, { logitsRowCount: 1 });
  const lengths = { cachedTokens: CACHED_TOKENS, totalTokens: prompt.length };
  const pages = forkPageList(runner, allocatePages, cachedPages, lengths);
  return [cold, runPrefill(runner, prompt, pages, { start: CACHED_TOKENS, logitsRowCount: NEW_TOKENS })];
}

/** Runs a short prefill and one decode step on streams that share a prefix. Half of them share a longer one. */
function runSharedPrefixStreams(runner: Runner): LogitsRows {
  const allocatePages = createPageAllocator(runner);
  const prefix = createTokens(runner, 'prefix', SHARED_PREFIX_LENGTHS[1]);
  const sharedPages = allocatePages(prefix.length);
  const streams = SHARED_PREFIX_LENGTHS.flatMap((position, index) => {
    const start = SHARED_PREFIX_LENGTHS[index - 1];
    runPrefill(runner, prefix.subarray(0, position), sharedPages, { start, logitsRowCount: 1 });
    const lengths = { cachedTokens: position, totalTokens: position + NEW_TOKENS + 1 };
    return Array.from({ length: STREAMS_PER_PREFIX }, () => ({
      position,
      pages: forkPageList(runner, allocatePages, sharedPages, lengths),
    }));
  });
  return [0, 1].flatMap((step) => {
    const sequences = streams.map(({ position, pages }, index) => {
      const tokens = createTokens(runner, `${step} ${index}`, step === 0 ? 1 + index : 1);
      return scheduleSequence(runner.limits, pages, tokens, position + step * (1 + index), 1);
    });
    runStep(runner, { pageCopies: [], sequences });
    return copyLogits(runner, sequences.length);
  });
}

const runAllStreams = (runner: Runner) => [...runDecodeStreams(runner), ...runSharedPrefixStreams(runner)];

export function compareLogits(reference: LogitsRows, actual: LogitsRows, hasExperts = false): LogitsComparison {
  const mapRowPairs = <T>(compare: (a: Float32Array, b: Float32Array) => T) =>
    reference.map((row, index) => compare(row, actual[index]!));
  const divergences = mapRowPairs((a, b) => computeMeanKl([a], [b]));
  return {
    rows: reference.length,
    worstKl: Math.max(...divergences),
    ...(hasExperts && { percentileKl: Float64Array.from(divergences).sort()[Math.floor(0.9 * divergences.length)] }),
    largestDifference: Math.max(...mapRowPairs(computeMaxAbsDifference)),
    sameGreedyRows: mapRowPairs((a, b) => argmax(a) === argmax(b)).filter(Boolean).length,
  };
}

/** Other stages run concurrently, and the CPU runs only tiny models here. */
const RUNNER_OPTIONS = { kvTokens: 16_384, threads: 1 };

function recordComparison(
  job: StageJob,
  model: string,
  computePair: () => LogitsPair,
  hasExperts?: boolean,
): Promise<void> {
  return job.captureErrors(model, () =>
    job.record({ comparison: { model, ...compareLogits(...computePair(), hasExperts) } }),
  );
}

/** Compares this worker's partition of `models` on each kernel set. Writes the checkpoints that have no directory. */
async function compareModels(
  job: StageJob,
  models: readonly (RunnerModel | ParityModel)[],
  computePair: (model: RunnerModel, kernelSet: KernelSet) => LogitsPair,
): Promise<void> {
  const { scratchDirectory, stage, worker } = job;
  for (const entry of models.filter((_, index) => index % worker.count === worker.index)) {
    const model = { directory: join(scratchDirectory, stage, entry.name), ...entry };
    if (!('directory' in entry)) writeRandomCheckpoint(model.directory, entry.config, entry.options);
    const hasExperts = readModelSpec(model.directory).layers.some(({ feedForward }) => feedForward.kind === 'moe');
    for (const kernelSet of listKernelSets(model.directory)) {
      await recordComparison(job, `${model.name}, ${kernelSet.name}`, () => computePair(model, kernelSet), hasExperts);
    }
  }
}

/** `compareModels` for two runs of one kernel set, which the fused kernels must give bitwise equal logits. */
const compareInvariantRuns: typeof compareModels = (job, models, computePair) =>
  compareModels(job, models, (model, kernelSet) => {
    const pair = computePair(model, kernelSet);
    const { largestDifference } = compareLogits(...pair);
    if (kernelSet.fusedKernels && largestDifference !== 0)
      job.record({ error: `${model.name}: logits differ by up to ${largestDifference} despite batch invariance` });
    return pair;
  });

const listCacheGroupModels = ({ isSmokeTest }: StageJob) => (isSmokeTest ? [] : CACHE_GROUP_MODELS);

/** The device against the CPU in f32. */
function compareWithCpu(job: StageJob, models: readonly (RunnerModel | ParityModel)[]): Promise<void> {
  const references = new Map<RunnerModel, LogitsRows>();
  const referenceOptions: RunnerOverrides = { ...RUNNER_OPTIONS, device: 'cpu', dtype: 'f32' };
  return compareModels(job, models, (model, kernelSet) => {
    // The device runs first, because a process keeps the first ONNX Runtime build that it loads.
    const actual = withRunner(job, model, kernelSet, RUNNER_OPTIONS, runAllStreams);
    const computeReference = () => withRunner(job, model, kernelSet, referenceOptions, runAllStreams);
    return [references.getOrInsertComputed(model, computeReference), actual];
  });
}

export const checkParity = (job: StageJob) => compareWithCpu(job, listParityModels(job.isSmokeTest));
export const checkPackedParity = (job: StageJob) => compareWithCpu(job, listPackedParityModels(job.isSmokeTest));

/** The fused kernels against the CUDA execution provider's. */
export async function checkFusion(job: StageJob): Promise<void> {
  if (!listKernelSets(job.small.directory).includes(PROVIDER)) {
    return job.record({ skipped: `The provider's kernels do not run ${job.small.name}.` });
  }
  const computeLogits = (kernelSet: KernelSet) => withRunner(job, job.small, kernelSet, RUNNER_OPTIONS, runAllStreams);
  return recordComparison(job, job.small.name, () => [computeLogits(PROVIDER), computeLogits(FUSED)]);
}

/** A cache hit against a cold prefill. */
export function checkDrift(job: StageJob): Promise<void> {
  return compareInvariantRuns(job, [job.small, ...listCacheGroupModels(job)], (model, kernelSet) =>
    withRunner(job, model, kernelSet, { ...RUNNER_OPTIONS, cudaGraphs: false }, runColdAndWarm),
  );
}

/** CUDA graph replay against eager execution. */
export function checkReplay(job: StageJob): Promise<void> {
  return compareInvariantRuns(job, [job.small, ...FAMILY_MODELS, ...listCacheGroupModels(job)], (model, kernelSet) => {
    const computeLogits = (cudaGraphs: boolean) =>
      withRunner(job, model, kernelSet, { ...RUNNER_OPTIONS, cudaGraphs }, runDecodeStreams);
    return [computeLogits(false), computeLogits(true)];
  });
}
