import type { DenseGemmShape } from './cublas-gemm.ts';
import { HOPPER, type KernelLaunch, type KernelModule, type KernelTarget, WARP_SIZE } from './kernel-module.ts';

export interface SkinnyGemmSpec extends KernelTarget {
  readonly kind: 'skinny-gemm';
}

/** The template arguments of `SkinnyGemm` in native/cuda/skinny-gemm.cuh. */
export interface SkinnyTile {
  readonly rows: number;
  readonly consumerWarps: number;
  readonly stageInputs: number;
  readonly stageCount: number;
}

const COPIER_THREADS = 64;
const RESIDENT_BLOCKS = 2;
const WARP_OUTPUTS = 16;
const [ROW_PADDING_BYTES, STAGE_BARRIER_BYTES] = [16, 16];

/** In ascending order of rows. */
export const SKINNY_TILES: readonly SkinnyTile[] = [
  { rows: 8, consumerWarps: 2, stageInputs: 256, stageCount: 5 },
  { rows: 16, consumerWarps: 2, stageInputs: 256, stageCount: 4 },
];

export function describeSkinnyLaunch(tile: SkinnyTile, outputSize: number): KernelLaunch {
  const { rows, consumerWarps, stageInputs, stageCount } = tile;
  const outputs = consumerWarps * WARP_OUTPUTS;
  return {
    name: `skinnyGemm${rows}x${outputs}`,
    threadsPerBlock: consumerWarps * WARP_SIZE + 2 * COPIER_THREADS,
    sharedMemoryBytes: stageCount * ((outputs + rows) * (2 * stageInputs + ROW_PADDING_BYTES) + STAGE_BARRIER_BYTES),
    fixedBlockCount: Math.ceil(outputSize / outputs),
    maxRowCount: rows,
  };
}

/** The launches that support `shape`, on disjoint ranges of row counts. */
export function listSkinnyLaunches(shape: DenseGemmShape, gpu: KernelTarget['gpu']): KernelLaunch[] {
  if (gpu.capability !== HOPPER || shape.isTransposed) return [];
  return SKINNY_TILES.flatMap((tile, index) => {
    const minRowCount = (SKINNY_TILES[index - 1]?.rows ?? 0) + 1;
    if (shape.inputSize % tile.stageInputs !== 0 || minRowCount > shape.maxRowCount) return [];
    const maxRowCount = Math.min(tile.rows, shape.maxRowCount);
    return { ...describeSkinnyLaunch(tile, shape.outputSize), minRowCount, maxRowCount };
  });
}

function defineKernel(tile: SkinnyTile): string {
  const { name, threadsPerBlock } = describeSkinnyLaunch(tile, 1);
  const { rows, consumerWarps, stageInputs, stageCount } = tile;
  return `DEFINE_SKINNY_GEMM(${[name, threadsPerBlock, rows, consumerWarps, stageInputs, stageCount]})`;
}

/** The GEMM for a few rows, which replaces cuBLAS where it gives the same bits and is as fast. It does not depend on the model. */
export class SkinnyGemmModule implements KernelModule {
  readonly spec: SkinnyGemmSpec;
  readonly title = 'The skinny GEMM kernels';
  readonly files = ['skinny-gemm'];
  readonly launches = SKINNY_TILES.map((tile) => describeSkinnyLaunch(tile, 1));
  readonly defines = {
    // For the mbarriers.
    USE_WGMMA: 1,
    COPIER_THREADS,
    RESIDENT_BLOCKS,
    SKINNY_GEMM_KERNELS: SKINNY_TILES.map(defineKernel).join(' '),
  };

  constructor(spec: SkinnyGemmSpec) {
    this.spec = spec;
  }
}
