import { NO_ALLOWED_TOKEN, NON_FINITE_LOGITS } from '../../runner.ts';
import { type KernelLaunch, type KernelModule, type KernelTarget, WARP_SIZE } from './kernel-module.ts';

/** The consecutive logits that one warp holds in registers. */
export const TILE_SIZE = 512;
/** A histogram covers the tokens whose weight is above 2^-42 of the best token's. */
export const [BIN_COUNT, BINS_PER_OCTAVE] = [2048, 48];
export const MAX_TOP_LOGPROBS = 20;
/** The size of `SampleJob` in native/cuda/sampling-params.cuh. */
export const JOB_WORD_COUNT = 28;

/** A token's state is an index into its slot's `BIAS_COUNT` biases, two flags, and its count in the output. */
export const BIAS_COUNT = 2048;
export const [IS_PROMPT_TOKEN, IS_STOP_TOKEN, OUTPUT_COUNT_UNIT] = [BIAS_COUNT, 2 * BIAS_COUNT, 4 * BIAS_COUNT];

const [SCAN_THREAD_COUNT, SELECT_THREAD_COUNT] = [256, 512];
const MAX_SHARED_KEYS = 4096;
const UPDATE_BLOCK_COUNT = 16;

export interface SamplingSpec extends KernelTarget {
  readonly kind: 'sampling';
}

/** Which of the optional kernels a batch needs. */
export interface SamplingFeatures {
  readonly hasUpdates: boolean;
  readonly hasHistograms: boolean;
  readonly hasLogprobs: boolean;
}

export const getTileCount = (vocabularySize: number) => Math.ceil(vocabularySize / TILE_SIZE);

/** The sizes of `SamplingParams.tileSummaries` and `histograms`. */
export function getScratchBytes(vocabularySize: number, jobCount: number): [number, number] {
  return [12 * getTileCount(vocabularySize) * jobCount, 8 * (BIN_COUNT + 1) * jobCount];
}

/** A launch's rows are the batch's jobs. */
export function getSamplingLaunches(vocabularySize: number, features: SamplingFeatures): KernelLaunch[] {
  const scanBlockCount = Math.ceil((getTileCount(vocabularySize) * WARP_SIZE) / SCAN_THREAD_COUNT);
  const scanGrid = { threadsPerBlock: SCAN_THREAD_COUNT, threadsPerRow: scanBlockCount * SCAN_THREAD_COUNT };
  const getJobGrid = (threadsPerBlock: number) => ({ threadsPerBlock, threadsPerRow: threadsPerBlock });
  const updateGrid = { threadsPerBlock: 128, fixedBlockCount: UPDATE_BLOCK_COUNT, minRowCount: 0 };
  return [
    ...(features.hasUpdates ? [{ name: 'updateTokenStates', ...updateGrid }] : []),
    { name: 'scanLogits', ...scanGrid },
    ...(features.hasHistograms ? [{ name: 'buildHistogram', ...scanGrid }] : []),
    { name: 'selectTokens', ...getJobGrid(SELECT_THREAD_COUNT) },
    ...(features.hasLogprobs ? [{ name: 'computeLogprobs', ...getJobGrid(WARP_SIZE * MAX_TOP_LOGPROBS) }] : []),
  ];
}

/** A launch's rows are a step's tokens. */
export const RESOLVE_TOKENS_LAUNCHES: readonly KernelLaunch[] = [
  { name: 'resolveTokens', threadsPerBlock: 128, threadsPerRow: 1 },
];

/** The kernels read only f32 logits, so one cubin serves every model and dtype. */
export const createSamplingSpec = (gpu: KernelTarget['gpu']): SamplingSpec => ({ kind: 'sampling', type: 'f16', gpu });

/** The kernels of `CudaSampler`. They run on every supported GPU. */
export class SamplingModule implements KernelModule {
  readonly spec: SamplingSpec;
  readonly title = 'The sampling kernels';
  readonly files = [
    'sampling-params',
    'sampling-tile',
    'sampling-scan',
    'sampling-select',
    'sampling-logprobs',
    'resolve-tokens',
  ];
  readonly defines = {
    TILE_SIZE,
    BIN_COUNT,
    BINS_PER_OCTAVE,
    MAX_TOP_LOGPROBS,
    JOB_WORD_COUNT,
    BIAS_COUNT,
    IS_PROMPT_TOKEN,
    IS_STOP_TOKEN,
    OUTPUT_COUNT_UNIT,
    SCAN_THREAD_COUNT,
    SELECT_THREAD_COUNT,
    MAX_SHARED_KEYS,
    NON_FINITE_LOGITS,
    NO_ALLOWED_TOKEN,
  };
  readonly launches = [
    ...getSamplingLaunches(1, { hasUpdates: true, hasHistograms: true, hasLogprobs: true }),
    ...RESOLVE_TOKENS_LAUNCHES,
  ];

  constructor(spec: SamplingSpec) {
    this.spec = spec;
  }
}
