import { type Attention, type Indexer, listAttentionMixers, type ModelSpec } from '../../../model/model-spec.ts';
import { FP8_SCALE_BYTES } from '../kv-format.ts';
import { getPipelineRowBytes, getTileRowBytes } from './attention-layouts.ts';
import {
  ATTENTION_LIBRARY_FILES,
  type AttentionArguments,
  AttentionModule,
  type AttentionSpec,
  CHUNK_ELEMENTS,
  encodeAttentionArguments,
  getAttentionShape,
} from './attention-module.ts';
import { type KernelLaunch, type KernelModule, RESERVED_SHARED_BYTES, WARP_SIZE } from './kernel-module.ts';

/** The queries must fit in one warp's registers. */
const MAX_HEAD_SIZE = 256;
/** In tokens. The cache offsets of one split must fit in shared memory. */
const MAX_BUDGET = 32_768;
/** The rows of an MMA. */
const MMA_ROWS = 16;
const KV_TILE_SIZE = 16;
/** With this many splits, one token occupies enough multiprocessors to hide the latency of its gathers. */
const MAX_SPLITS_PER_TOKEN = 16;
const MAX_MICROBATCH_SIZE = 256;
const [SCORE_THREAD_COUNT, STAGE_GROUPS, SCORE_TASK_GROUPS] = [256, 64, 256];
const [SELECT_THREAD_COUNT, SELECT_BLOCKS_PER_SM] = [512, 2];

export interface IndexerShape
  extends Pick<Indexer, 'headCount' | 'headSize' | 'tokensPerGroup' | 'selectedGroupCount'> {
  readonly epsilon: number;
}

export interface SparseAttentionSpec extends Omit<AttentionSpec, 'kind' | 'variant' | 'batchInvariance'> {
  readonly kind: 'sparse-attention';
  readonly indexer: IndexerShape;
}

/** The dimensions of `IndexerWorkspace` in native/cuda/sparse-params.cuh. */
export interface IndexerWorkspaceShape {
  readonly microbatchSize: number;
  readonly scoreStride: number;
}

const roundUp = (value: number, multiple: number) => Math.ceil(value / multiple) * multiple;
const roundUpToPowerOfTwo = (value: number) => 2 ** Math.ceil(Math.log2(value));

/** A token whose position is less than this attends to every position up to its own. */
export function getDenseLength({ tokensPerGroup, selectedGroupCount }: Omit<IndexerShape, 'epsilon'>): number {
  return (selectedGroupCount + 1) * tokensPerGroup - 1;
}

/** The shapes that the sparse layers of `model` share, or nothing if it has none. */
export function listSparseShapes(model: ModelSpec): Pick<SparseAttentionSpec, 'heads' | 'indexer'>[] {
  const mixer = listAttentionMixers(model).find(({ indexer }) => indexer);
  if (!mixer?.indexer) return [];
  const { headCount, headSize, tokensPerGroup, selectedGroupCount, keyNorm } = mixer.indexer;
  const indexer = { headCount, headSize, tokensPerGroup, selectedGroupCount, epsilon: keyNorm.epsilon };
  return [{ heads: getAttentionShape(mixer), indexer }];
}

/** Why the kernels cannot run a layer's indexer, if they cannot. */
export function getUnsupportedIndexerReason({ headSize, indexer }: Attention): string | undefined {
  if (!indexer) return undefined;
  if (headSize > MAX_HEAD_SIZE)
    return `sparse attention's head size is ${headSize}, and the maximum is ${MAX_HEAD_SIZE}`;
  if (indexer.headSize % 16 !== 0 || indexer.headSize > MAX_HEAD_SIZE) {
    return `the indexer's head size is ${indexer.headSize}, expected a multiple of 16 up to ${MAX_HEAD_SIZE}`;
  }
  const budget = indexer.selectedGroupCount * indexer.tokensPerGroup;
  if (budget > MAX_BUDGET) return `the indexer's budget is ${budget} tokens, and the maximum is ${MAX_BUDGET}`;
  return indexer.headCount > MMA_ROWS
    ? `the indexer has ${indexer.headCount} heads, and the maximum is ${MMA_ROWS}`
    : undefined;
}

/** The scalars of `SparseParams` in native/cuda/sparse-params.cuh. The dense kernels read a prefix of them. */
export function encodeSparseArguments(
  layer: AttentionArguments,
  { microbatchSize, scoreStride }: IndexerWorkspaceShape,
) {
  const scalars = encodeAttentionArguments(layer);
  const indexerKeyOffset = layer.placement.indexerKeys!.byteOffset / (2 * CHUNK_ELEMENTS);
  return { ...scalars, longArguments: [...scalars.longArguments, indexerKeyOffset, microbatchSize, scoreStride] };
}

/** The indexer, and attention over the selected groups. They run after the dense kernels, in the same node. */
export class SparseAttentionModule implements KernelModule {
  readonly spec: SparseAttentionSpec;
  readonly title = 'The sparse attention kernels';
  readonly files = [...ATTENTION_LIBRARY_FILES, 'sparse-params', 'sparse-indexer', 'sparse-select', 'sparse-attention'];
  readonly defines: KernelModule['defines'];
  /** The dense kernels of the same layer, whose workspace these share. */
  readonly denseModule: AttentionModule;
  readonly splitsPerToken: number;
  /** The most tokens that one thread block scores together. */
  readonly scoreTileTokens: number;
  /** The first runs once, and the others once for each microbatch. */
  readonly launches: readonly [KernelLaunch, ...KernelLaunch[]];

  constructor(spec: SparseAttentionSpec) {
    this.spec = spec;
    const { gpu, heads, indexer } = spec;
    this.denseModule = new AttentionModule({ ...spec, kind: 'attention', variant: 'mma' });
    const maxKvLength = getDenseLength(indexer);
    const splitLength = roundUp(maxKvLength / MAX_SPLITS_PER_TOKEN, KV_TILE_SIZE);
    this.splitsPerToken = Math.ceil(maxKvLength / splitLength);
    const paddedHeadCount = roundUpToPowerOfTwo(Math.max(2, indexer.headCount));
    this.scoreTileTokens = ((SCORE_THREAD_COUNT / WARP_SIZE) * MMA_ROWS) / paddedHeadCount;
    const headLaneCount = roundUpToPowerOfTwo(indexer.headSize / 16);
    const warpCount = Math.ceil(heads.headCount / heads.kvHeadCount / MMA_ROWS);

    const describeKernel = (name: string, threadsPerBlock: number, maxBlocksPerSm: number, sharedMemoryBytes = 0) => {
      const maxBlocksByMemory = Math.floor(gpu.multiprocessorSharedBytes / (sharedMemoryBytes + RESERVED_SHARED_BYTES));
      const fixedBlockCount = gpu.multiprocessors * Math.min(maxBlocksPerSm, maxBlocksByMemory);
      return { name, threadsPerBlock, sharedMemoryBytes, fixedBlockCount };
    };
    // Two stages of keys and a `TokenLocation` for each token.
    const scoreBytes = 2 * STAGE_GROUPS * getTileRowBytes(indexer.headSize) + 8 * MAX_MICROBATCH_SIZE;
    const scoreLaunch = describeKernel('scoreGroups', SCORE_THREAD_COUNT, 2, scoreBytes);
    // `KvPipeline` and `SplitRows`.
    const attentionBytes = KV_TILE_SIZE * getPipelineRowBytes(spec) + splitLength * (8 + 2 * FP8_SCALE_BYTES);
    this.launches = [
      { name: 'prepareIndexer', threadsPerBlock: 128, threadsPerRow: (indexer.headCount + 1) * headLaneCount },
      scoreLaunch,
      describeKernel('selectGroups', SELECT_THREAD_COUNT, SELECT_BLOCKS_PER_SM),
      // A multiprocessor has the registers for 8 warps of any size.
      describeKernel('attendSelectedGroups', warpCount * WARP_SIZE, Math.floor(8 / warpCount), attentionBytes),
      describeKernel('combineSparseSplits', 256, 3),
    ];
    this.defines = {
      ...this.denseModule.defines,
      KV_TILE_SIZE,
      INDEXER_HEAD_COUNT: indexer.headCount,
      PADDED_INDEXER_HEAD_COUNT: paddedHeadCount,
      INDEXER_HEAD_SIZE: indexer.headSize,
      INDEXER_HEAD_LANES: headLaneCount,
      INDEXER_EPSILON: `float(${indexer.epsilon})`,
      TOKENS_PER_GROUP: indexer.tokensPerGroup,
      SELECTED_GROUP_COUNT: indexer.selectedGroupCount,
      SCORE_THREAD_COUNT,
      SCORE_BLOCKS_PER_SM: scoreLaunch.fixedBlockCount / gpu.multiprocessors,
      STAGE_GROUPS,
      SCORE_TASK_GROUPS,
      SELECT_THREAD_COUNT,
      SELECT_BLOCKS_PER_SM,
      SPARSE_THREAD_COUNT: warpCount * WARP_SIZE,
      SPARSE_SPLIT_LENGTH: splitLength,
      SPARSE_SPLIT_COUNT: this.splitsPerToken,
    };
  }

  /** `microbatchSize` is at most its default, whose splits fit in the dense kernels' workspace. */
  getWorkspaceShape(maxModelLength: number, microbatchSize = MAX_MICROBATCH_SIZE): IndexerWorkspaceShape {
    return { microbatchSize, scoreStride: roundUp(maxModelLength / this.spec.indexer.tokensPerGroup, STAGE_GROUPS) };
  }

  getWorkspaceWords({ microbatchSize, scoreStride }: IndexerWorkspaceShape): number {
    return 4 + microbatchSize * (scoreStride + this.spec.indexer.selectedGroupCount);
  }

  /** The launches for any batch of up to `maxTokenCount` tokens. */
  listBatchLaunches(maxTokenCount: number, { microbatchSize }: IndexerWorkspaceShape): KernelLaunch[] {
    const [prepareLaunch, ...microbatchLaunches] = this.launches;
    const microbatches = Array.from({ length: Math.ceil(maxTokenCount / microbatchSize) }, (_, index) =>
      microbatchLaunches.map((launch) => ({ ...launch, minRowCount: index * microbatchSize + 1 })),
    );
    return [prepareLaunch, ...microbatches.flat()];
  }
}
