import type { Attention } from '../../../model/model-spec.ts';
import { PARTITION_SIZES } from '../../attention/kv-partitions.ts';
import type { AttentionLayer } from '../../graph/graph-backend.ts';
import {
  type AttentionLayout,
  getAttentionLayout,
  getKvTileSize,
  getSliceCount,
  M64_ROWS,
  M128_ROWS,
} from './attention-layouts.ts';
import { HOPPER, type KernelLaunch, type KernelModule, type KernelTarget } from './kernel-module.ts';

const HEAD_SIZES = [16, 32, 64, 96, 128, 256, 512];
const [COMBINE_THREAD_COUNT, COMBINE_BLOCKS_PER_SM] = [256, 3];
/** The words of a cache line. */
const LINE_WORDS = 32;
/** The 16-bit elements in a `Chunk`. */
export const CHUNK_ELEMENTS = 8;
/** The device functions that the dense and the sparse kernels share. */
export const ATTENTION_LIBRARY_FILES = [
  'attention-params',
  'fp8-kv',
  'head-fragment',
  'kv-tile',
  'kv-pipeline',
  'softmax-merge',
  'query-fragment',
  'combine-split-kv',
];

type HeadParameters = Pick<Attention, 'headCount' | 'kvHeadCount' | 'headSize' | 'attentionScale'>;

export interface AttentionShape extends HeadParameters {
  readonly hasSinks?: true;
}

/** The tensor core instruction that attention uses. */
export type KernelVariant = 'wgmma' | 'mma';

export interface AttentionSpec extends KernelTarget {
  readonly kind: 'attention';
  readonly heads: AttentionShape;
  readonly variant: KernelVariant;
  /** A multiple of 64. */
  readonly pageSize: number;
  /** If absent, the cache has the activation type. */
  readonly kvDtype?: 'fp8';
  /** If false, a token's KV is split wherever that balances the step best. */
  readonly batchInvariance?: boolean;
}

/** Why the kernels cannot run a layer, if they cannot. */
export function getUnsupportedAttentionReason({
  headCount,
  kvHeadCount,
  headSize,
  rope,
}: Attention): string | undefined {
  if (!HEAD_SIZES.includes(headSize)) return `they do not support head size ${headSize}`;
  const rotarySize = 2 * (rope?.inverseFrequencies.length ?? 0);
  if (rotarySize % (2 * CHUNK_ELEMENTS) !== 0) {
    return `RoPE's rotary size is ${rotarySize}, expected a multiple of ${2 * CHUNK_ELEMENTS}`;
  }
  return headCount > M64_ROWS * kvHeadCount
    ? `the GQA group size is ${headCount / kvHeadCount}, and the maximum is ${M64_ROWS}`
    : undefined;
}

export function getAttentionShape(layer: HeadParameters & { readonly sinks?: unknown }): AttentionShape {
  const { headCount, kvHeadCount, headSize, attentionScale, sinks } = layer;
  return { headCount, kvHeadCount, headSize, attentionScale, ...(sinks !== undefined && { hasSinks: true }) };
}

/** The variants that can run, fastest first. */
export function getKernelVariants({ headSize }: AttentionShape, gpu: KernelTarget['gpu']): KernelVariant[] {
  // Other heads fill only part of a swizzled panel.
  return gpu.capability === HOPPER && headSize % 64 === 0 ? ['wgmma', 'mma'] : ['mma'];
}

/** The fields of a layer that the kernels read at run time. */
export interface AttentionArguments
  extends Pick<
    AttentionLayer,
    | 'pageStride'
    | 'pagesPerBlock'
    | 'placement'
    | 'rotarySize'
    | 'ropeTableWidth'
    | 'writesKv'
    | 'hasOutputGate'
    | 'headNormEpsilon'
  > {
  readonly windowSize: number;
}

/** The scalars of `AttentionParams` in native/cuda/attention-params.cuh. */
export function encodeAttentionArguments(layer: AttentionArguments) {
  const { keys, values, windowPageIndex } = layer.placement;
  return {
    intArgument: layer.windowSize,
    floatArgument: layer.headNormEpsilon,
    longArguments: [
      ...[layer.pageStride, keys.byteOffset, values.byteOffset].map((bytes) => bytes / (2 * CHUNK_ELEMENTS)),
      ...(windowPageIndex === undefined ? [1, 0] : [layer.pagesPerBlock, windowPageIndex]),
      ...[layer.ropeTableWidth, layer.rotarySize / 2].map((elementCount) => elementCount / CHUNK_ELEMENTS),
      ...[layer.writesKv, layer.hasOutputGate].map(Number),
    ],
  };
}

/** The tile sizes, launch shapes and macros that specialize the attention kernels for a head shape and a GPU. */
export class AttentionModule implements KernelModule {
  readonly spec: AttentionSpec;
  readonly title: string;
  readonly files: readonly string[];
  /** The workspace's capacity, in split-KV partial results. */
  readonly maxSplitCount: number;
  /** Before those, the space of this many partial results is the thread blocks' scratch memory. */
  readonly reservedSplitCount: number;
  readonly isBatchInvariant: boolean;
  /** The size of `PartialResult` in native/cuda/attention-params.cuh. */
  private readonly partialResultWords: number;
  readonly kvTileSize: number;
  readonly tileShapes: AttentionLayout['tileShapes'];
  /** Whether one kernel's thread blocks run the tiles of both shapes. */
  readonly sharesBlocks: boolean;
  readonly launches: readonly KernelLaunch[];
  readonly defines: Readonly<Record<string, number | string>>;

  constructor(spec: AttentionSpec) {
    this.spec = spec;
    const { heads, gpu, variant, pageSize, kvDtype } = spec;
    const { headCount, kvHeadCount, headSize, attentionScale } = heads;
    this.title = `For head size ${headSize}${kvDtype ? ' and FP8 KV' : ''}, the attention kernels' ${variant.toUpperCase()} variant`;
    const sliceCount = getSliceCount(headSize);
    const paddedHeadSize = 2 ** Math.ceil(Math.log2(headSize));
    this.isBatchInvariant = spec.batchInvariance ?? true;
    // Fixed partitions need more splits for the same balance.
    this.maxSplitCount = (this.isBatchInvariant ? 8192 : 4096) / sliceCount;
    this.partialResultWords = headCount * headSize + Math.ceil((2 * headCount) / LINE_WORDS) * LINE_WORDS;
    const layout = getAttentionLayout(spec);
    this.files = [
      ...ATTENTION_LIBRARY_FILES,
      'qk-norm-rope-cache',
      'kv-partitions',
      'attention-task',
      layout.file,
      'combine-kernel',
    ];
    this.kvTileSize = getKvTileSize(spec);
    this.tileShapes = layout.tileShapes;
    this.sharesBlocks = layout.launches.length < layout.tileShapes.length;
    this.reservedSplitCount = Math.ceil(layout.scratchWords / this.partialResultWords);
    const combineLaunch = { name: 'combineSplitKv', threadsPerBlock: COMBINE_THREAD_COUNT };
    const combineThreadsPerRow = (headCount * headSize) / 4;
    this.launches = [
      {
        name: 'qkNormRopeAndCache',
        threadsPerBlock: 128,
        threadsPerRow: ((headCount + 2 * kvHeadCount) * paddedHeadSize) / 16,
      },
      ...layout.launches,
      { ...combineLaunch, threadsPerRow: combineThreadsPerRow, maxRowCount: M128_ROWS },
      { ...combineLaunch, fixedBlockCount: gpu.multiprocessors * COMBINE_BLOCKS_PER_SM, minRowCount: M128_ROWS + 1 },
    ];
    this.defines = {
      HEAD_COUNT: headCount,
      KV_HEAD_COUNT: kvHeadCount,
      HEAD_SIZE: headSize,
      PADDED_HEAD_SIZE: paddedHeadSize,
      SLICE_COUNT: sliceCount,
      ATTENTION_SCALE: `float(${attentionScale})`,
      KV_PAGE_SIZE: pageSize,
      KV_TILE_SIZE: this.kvTileSize,
      BATCH_INVARIANCE: Number(this.isBatchInvariant),
      ...PARTITION_SIZES,
      ...layout.defines,
      COMBINE_THREAD_COUNT,
      COMBINE_BLOCKS_PER_SM,
      HAS_SINKS: Number(heads.hasSinks ?? false),
      FP8_KV: Number(kvDtype === 'fp8'),
      USE_WGMMA: Number(variant === 'wgmma'),
    };
  }

  /** The size of `Workspace` in native/cuda/attention-params.cuh, if it holds only `splitCount` partial outputs. */
  getWorkspaceWords(splitCount = this.maxSplitCount): number {
    return LINE_WORDS + (this.reservedSplitCount + splitCount) * this.partialResultWords;
  }
}
