// The data that the CublasGemm operators in native/binding take.
import type { KernelTarget } from './kernel-module.ts';

/** Without split-K, an algorithm keeps only tile counters and descriptors there. */
export const CUBLAS_WORKSPACE_BYTES = 2 ** 20;

/** A GEMM on 16-bit weights. */
export interface DenseGemmShape {
  readonly type: KernelTarget['type'];
  readonly inputSize: number;
  readonly outputSize: number;
  /** Whether the weights are `[inputSize, outputSize]`. */
  readonly isTransposed: boolean;
  readonly hasBias: boolean;
  readonly maxRowCount: number;
}

/** The 32-bit words of a cublasLtMatmulAlgo_t. */
export type CublasAlgorithm = readonly number[];

/** An algorithm for the row counts above the previous range's, up to `maxRowCount`. */
export interface CublasRange {
  readonly maxRowCount: number;
  readonly algorithm: CublasAlgorithm;
}

/** The implementations of one shape, which all give a row the same bits. */
export interface CublasPlan {
  readonly ranges: readonly CublasRange[];
  /** Encoded launches of the skinny GEMM kernels, which replace cuBLAS for the row counts that they cover. */
  readonly skinnyLaunches: readonly number[];
}

/** In the order of `CublasGemm::Shape`. */
export function encodeCublasShape({ type, inputSize, outputSize, isTransposed, hasBias }: DenseGemmShape): number[] {
  return [type === 'bf16', inputSize, outputSize, isTransposed, hasBias, CUBLAS_WORKSPACE_BYTES].map(Number);
}
