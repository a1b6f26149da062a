import type { Activation, ClampedSwiglu } from '../../../model/model-spec.ts';
import type { Weight } from '../../../model/weights/quantized-weight.ts';
import {
  acceptsFp8Inputs,
  describeGemmFormat,
  type GemmFormat,
  getGemmFormat,
  getValueBits,
  HALF_FORMAT,
  isIntegerFormat,
} from './gemm-format.ts';
import {
  describeLaunch,
  type GemmShape,
  type GemmTile,
  type GemmVariant,
  listTiles,
  MAX_SLICE_COUNT,
} from './gemm-tiles.ts';
import { HOPPER, type KernelLaunch, type KernelModule, type KernelTarget } from './kernel-module.ts';

export interface GemmSpec extends KernelTarget {
  readonly kind: 'gemm';
  readonly format: GemmFormat;
  readonly variant: GemmVariant;
}

export interface GemmLayer extends GemmShape {
  /** Present if the outputs alternate between a gate and up. */
  readonly activation?: Activation | ClampedSwiglu;
  /** Whether the input has a row for each of a token's experts, instead of one that they share. */
  readonly hasInputPerPair?: boolean;
}

const VARIANT_FILES: Readonly<Record<GemmVariant, readonly string[]>> = {
  mma: ['gemm-mma'],
  wgmma: ['gemm-mma', 'gemm-wgmma'],
  'fp8-wgmma': ['gemm-fp8-inputs', 'gemm-wgmma'],
};
const QUANTIZER_THREADS = 256;

/** The variants for 16-bit inputs, fastest first. */
export function getGemmVariants({ capability }: KernelTarget['gpu']): GemmVariant[] {
  return capability === HOPPER ? ['wgmma', 'mma'] : ['mma'];
}

/** For each format in `weights`, the variants that can run, fastest first. */
export function listGemmCandidates(
  weights: readonly Weight[],
  target: KernelTarget,
  fp8Activations = false,
): GemmSpec[][] {
  const weightsByFormat = Map.groupBy(weights, (weight) => JSON.stringify(getGemmFormat(weight)));
  return Array.from(weightsByFormat.values(), (formatWeights) => {
    const format = getGemmFormat(formatWeights[0]!);
    const variants = getGemmVariants(target.gpu);
    if (fp8Activations && variants.includes('wgmma') && formatWeights.every(acceptsFp8Inputs))
      variants.unshift('fp8-wgmma');
    return variants.map((variant): GemmSpec => ({ kind: 'gemm', format, variant, ...target }));
  });
}

/** The variants for 16-bit weights, fastest first. */
export function listDenseGemmVariants(target: KernelTarget): GemmSpec[] {
  return getGemmVariants(target.gpu).map((variant) => ({ kind: 'gemm', format: HALF_FORMAT, variant, ...target }));
}

/** `limit`, `upOffset`, `linearCoefficient` and `cubicCoefficient` of `GemmParams`. */
function getGateParameters(activation: Activation | ClampedSwiglu): number[] {
  if (typeof activation === 'object') return [activation.limit, 1, activation.alpha, 0];
  const geluCoefficient = Math.sqrt(8 / Math.PI);
  const coefficients = activation === 'silu' ? [1, 0] : [geluCoefficient, 0.044715 * geluCoefficient];
  return [Number.POSITIVE_INFINITY, 0, ...coefficients];
}

/** The scalars of `GemmParams` in native/cuda/gemm-tiles.cuh. */
export function getGemmScalars(layer: GemmLayer) {
  const { inputSize, outputCount, expertCount, expertsPerToken, activation, hasInputPerPair } = layer;
  const gateBits = new Uint32Array(Float32Array.from(getGateParameters(activation ?? 'silu')).buffer);
  const sizes = [outputCount, activation ? 1 : 0, Math.log2(layer.sliceCount), expertCount];
  return {
    intArgument: inputSize,
    longArguments: [...sizes, ...(hasInputPerPair ? [1, expertsPerToken] : [expertsPerToken, 1]), ...gateBits],
  };
}

function defineKernel(tile: GemmTile): string {
  const { name, threadsPerBlock, residentBlocks, isWgmma, stageCount, maxSliceCount = MAX_SLICE_COUNT } = tile;
  const shape = [tile.teamCount, tile.teamWarps, tile.fragments, tile.rows, maxSliceCount];
  const mainLoop = isWgmma ? 'runWgmmaGemm' : 'runMmaGemm';
  return `DEFINE_GEMM(${[name, threadsPerBlock, residentBlocks, mainLoop, stageCount, ...shape]})`;
}

/** The GEMM kernels for one weight format: one for each tile shape. They do not depend on a layer's sizes. */
export class GemmModule implements KernelModule {
  readonly spec: GemmSpec;
  readonly hasFp8Inputs: boolean;
  readonly title: string;
  readonly files: readonly string[];
  readonly defines: KernelModule['defines'];
  readonly tiles: readonly GemmTile[];
  readonly launches: readonly KernelLaunch[];

  constructor(spec: GemmSpec, tiles = listTiles(spec.variant, spec.format, spec.gpu)) {
    const { format, variant } = spec;
    this.spec = spec;
    this.hasFp8Inputs = variant === 'fp8-wgmma';
    this.title = `For ${describeGemmFormat(format)}, the GEMM kernels' ${variant.toUpperCase()} variant`;
    this.files = ['gemm-weights', 'gemm-tiles', 'gemm-block', ...VARIANT_FILES[variant], 'gemm-kernels'];
    this.tiles = tiles;
    const unitShape = { inputSize: 1, outputCount: 1, expertCount: 1, expertsPerToken: 1, sliceCount: 1 };
    this.launches = [
      ...tiles.map((tile) => describeLaunch(tile, unitShape)),
      ...(this.describeQuantizer(unitShape)?.launches ?? []),
    ];
    this.defines = {
      VALUE_BITS: getValueBits(format),
      IS_INTEGER: Number(isIntegerFormat(format)),
      GROUPS_PER_STAGE: format.groupsPerStage,
      SCALE_BYTES: format.scaleBytes,
      ZERO_POINT_BYTES: Number(format.hasZeroPoints),
      USE_WGMMA: Number(variant !== 'mma'),
      FP8_INPUTS: Number(this.hasFp8Inputs),
      QUANTIZER_THREADS,
      GEMM_KERNELS: tiles.map(defineKernel).join(' '),
    };
  }

  /** The node that must convert the input first, if the variant has one. Its output width is in 16-bit elements. */
  describeQuantizer({ inputSize, expertsPerToken, hasInputPerPair }: GemmLayer) {
    if (!this.hasFp8Inputs) return undefined;
    const rowsPerToken = hasInputPerPair ? expertsPerToken : 1;
    const threadsPerRow = rowsPerToken * QUANTIZER_THREADS;
    return {
      launches: [{ name: 'quantizeInputs', threadsPerBlock: QUANTIZER_THREADS, threadsPerRow }],
      outputColumnCounts: [(rowsPerToken * (inputSize + Float32Array.BYTES_PER_ELEMENT)) / 2],
      intArgument: inputSize,
    };
  }
}
