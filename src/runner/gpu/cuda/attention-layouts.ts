// How the attention kernels divide a multiprocessor's threads, registers and shared memory.
import { FP8_SCALE_BYTES } from '../kv-format.ts';
import type { AttentionSpec } from './attention-module.ts';
import { type KernelLaunch, type KernelModule, RESERVED_SHARED_BYTES } from './kernel-module.ts';

/** The most columns of a head that fit in one warp's registers. A larger head is divided between two warpgroups. */
const MAX_SLICE_SIZE = 256;
/** The query rows of each work tile shape. */
export const [M64_ROWS, M128_ROWS] = [64, 128];
/** With batch invariance, a batch of this size can have a range that is worth an extra launch of the M128 kernel. */
const MIN_INVARIANT_M128_TOKENS = 65;
/** The levels of `SavedResult` in native/cuda/kv-partitions.cuh. */
const SAVED_LEVEL_COUNT = 2;
/** With a larger head, the warp-specialized kernel would spill. */
const MAX_SPECIALIZED_HEAD_SIZE = 128;
/** At least the size of `AttentionTeam::State` in native/cuda/specialized-attention.cuh. A block has three. */
const TEAM_STATE_BYTES = 512;
const ANY_BATCH = { minBatchTokens: 1, preferredBatchTokens: 1 };

/** The work tile shape of an attention kernel. */
export interface TileShape {
  /** Query tokens per work tile. */
  readonly maxTokens: number;
  /** The number of concurrent work tiles that fill the GPU. */
  readonly residentTileCount: number;
  /** The kernel is not launched for a smaller batch. */
  readonly minBatchTokens: number;
  /** In a smaller batch, the kernel takes only the ranges that fill the GPU by themselves. */
  readonly preferredBatchTokens: number;
}

export interface AttentionLayout {
  /** The file in native/cuda that has the kernels of `launches`. */
  readonly file: string;
  readonly launches: readonly KernelLaunch[];
  /** M64, and M128 if the head size allows it. */
  readonly tileShapes: readonly [TileShape, ...TileShape[]];
  /** The global memory that the thread blocks need for `SavedResult`. */
  readonly scratchWords: number;
  readonly defines: KernelModule['defines'];
}

export const getSliceCount = (headSize: number) => Math.ceil(headSize / MAX_SLICE_SIZE);

/** MMA also holds keys and values in registers. With larger tiles, either variant would spill. */
export const getKvTileSize = ({ heads, variant }: AttentionSpec) =>
  heads.headSize <= 128 ? 64 : variant === 'wgmma' ? 32 : 16;

/** The bytes of one row of a KV tile in shared memory. */
export const getTileRowBytes = (headSize: number) => 2 * Math.max(2 ** Math.ceil(Math.log2(headSize)), 64);

/** The shared memory of `KvPipeline` in native/cuda/kv-pipeline.cuh, for each row of a tile. */
export function getPipelineRowBytes({
  heads: { headSize },
  kvDtype,
}: Pick<AttentionSpec, 'heads' | 'kvDtype'>): number {
  const rowBytes = getTileRowBytes(headSize);
  return kvDtype ? 2 * rowBytes + 4 * (headSize + FP8_SCALE_BYTES) : 4 * rowBytes;
}

/** The words of one level of `SavedResult`, for `threadCount` threads. */
function getLevelWords({ heads: { headSize }, batchInvariance = true }: AttentionSpec, threadCount: number): number {
  return batchInvariance ? (headSize / getSliceCount(headSize) / 2 + 4) * threadCount : 0;
}

function createTileShape(
  { heads }: AttentionSpec,
  rowCount: number,
  residentTaskCount: number,
  batchTokens = ANY_BATCH,
) {
  return {
    maxTokens: Math.floor((rowCount * heads.kvHeadCount) / heads.headCount),
    residentTileCount: residentTaskCount / heads.kvHeadCount,
    ...batchTokens,
  };
}

/** One kernel for each tile shape, in which every warp both copies and computes. */
function getUnspecializedLayout(spec: AttentionSpec): AttentionLayout {
  const {
    heads: { headSize },
    gpu,
    variant,
    batchInvariance = true,
  } = spec;
  const [sliceCount, kvTileSize, usesWgmma] = [getSliceCount(headSize), getKvTileSize(spec), variant === 'wgmma'];
  // The tiles of `KvPipeline`, the slices' partial scores, and `QueueState`.
  const partialScoreBytes = sliceCount > 1 ? sliceCount * M64_ROWS * kvTileSize * 4 : 0;
  const sharedMemoryBytes = kvTileSize * getPipelineRowBytes(spec) + partialScoreBytes + 16;
  const m64Blocks = Math.min(
    Math.floor(gpu.multiprocessorSharedBytes / (sharedMemoryBytes + RESERVED_SHARED_BYTES)),
    // More blocks would spill.
    sliceCount > 1 ? 1 : headSize > (usesWgmma ? 128 : 64) ? 2 : 3,
  );
  const levelBytes = 4 * getLevelWords(spec, 2 * M128_ROWS);
  const registerLevelCount = Number(headSize <= (usesWgmma ? 128 : 64));
  const freeSharedBytes = gpu.multiprocessorSharedBytes - RESERVED_SHARED_BYTES - sharedMemoryBytes;
  const sharedLevelCount = Math.min(SAVED_LEVEL_COUNT - registerLevelCount, Math.floor(freeSharedBytes / levelBytes));
  const createLaunch = (
    rowCount: number,
    blocksPerMultiprocessor: number,
    minRowCount: number,
    savedBytes: number,
  ) => ({
    name: `pagedAttentionM${rowCount}`,
    threadsPerBlock: 2 * rowCount * sliceCount,
    fixedBlockCount: gpu.multiprocessors * blocksPerMultiprocessor,
    minRowCount,
    sharedMemoryBytes: sharedMemoryBytes + savedBytes,
  });
  const preferredBatchTokens = M128_ROWS + 1;
  const minBatchTokens = batchInvariance ? MIN_INVARIANT_M128_TOKENS : preferredBatchTokens;
  const m64 = createLaunch(M64_ROWS, m64Blocks, 1, 0);
  const m128 = createLaunch(M128_ROWS, 1, minBatchTokens, sharedLevelCount * levelBytes);
  const m64Shape = createTileShape(spec, M64_ROWS, m64.fixedBlockCount);
  const m128Shape = createTileShape(spec, M128_ROWS, m128.fixedBlockCount, { minBatchTokens, preferredBatchTokens });
  const maxThreadCount = Math.max(...[m64, m128].map((launch) => launch.fixedBlockCount * launch.threadsPerBlock));
  return {
    file: 'paged-attention',
    // With two slices, the M64 kernel already takes all of a multiprocessor's registers.
    launches: sliceCount > 1 ? [m64] : [m64, m128],
    tileShapes: sliceCount > 1 ? [m64Shape] : [m64Shape, m128Shape],
    scratchWords: SAVED_LEVEL_COUNT * getLevelWords(spec, maxThreadCount),
    defines: {
      M64_THREAD_COUNT: m64.threadsPerBlock,
      M64_BLOCKS_PER_SM: m64Blocks,
      M128_THREAD_COUNT: m128.threadsPerBlock,
      M128_REGISTER_LEVEL_COUNT: registerLevelCount,
      M128_SHARED_LEVEL_COUNT: sharedLevelCount,
    },
  };
}

/** One kernel for both tile shapes, with two consumer warpgroups and a producer. */
function getSpecializedLayout(spec: AttentionSpec): AttentionLayout {
  const { multiprocessors, multiprocessorSharedBytes } = spec.gpu;
  const consumerThreadCount = 2 * M128_ROWS;
  const stageBytes = 2 * getKvTileSize(spec) * getTileRowBytes(spec.heads.headSize);
  const levelWords = getLevelWords(spec, consumerThreadCount);
  const freeBytes = multiprocessorSharedBytes - RESERVED_SHARED_BYTES - 3 * TEAM_STATE_BYTES;
  const m64StageCount = Math.floor(freeBytes / 2 / stageBytes);
  const m128StageCount = Math.floor((freeBytes - 4 * levelWords) / stageBytes);
  const stateOffset = Math.max(2 * m64StageCount * stageBytes, m128StageCount * stageBytes + 4 * levelWords);
  const launch = {
    name: 'pagedAttention',
    threadsPerBlock: consumerThreadCount + 128,
    fixedBlockCount: multiprocessors,
    sharedMemoryBytes: stateOffset + 3 * TEAM_STATE_BYTES,
  };
  return {
    file: 'specialized-attention',
    launches: [launch],
    // One of a block's two M64 teams already draws the multiprocessor's share of the memory bandwidth.
    tileShapes: [createTileShape(spec, M64_ROWS, multiprocessors), createTileShape(spec, M128_ROWS, multiprocessors)],
    scratchWords: SAVED_LEVEL_COUNT * levelWords * multiprocessors,
    defines: {
      M64_THREAD_COUNT: 2 * M64_ROWS,
      M64_STAGE_COUNT: m64StageCount,
      M128_STAGE_COUNT: m128StageCount,
      TEAM_STATE_OFFSET: stateOffset,
      TEAM_STATE_BYTES,
    },
  };
}

/** FP8 KV is converted by all of a block's warps, so it has no producer. */
export function getAttentionLayout(spec: AttentionSpec): AttentionLayout {
  const { variant, kvDtype, heads } = spec;
  const isSpecialized = variant === 'wgmma' && !kvDtype && heads.headSize <= MAX_SPECIALIZED_HEAD_SIZE;
  return isSpecialized ? getSpecializedLayout(spec) : getUnspecializedLayout(spec);
}
