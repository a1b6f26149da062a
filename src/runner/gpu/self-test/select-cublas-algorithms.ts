// cuBLAS promises nothing about a row's bits across algorithms or row counts, so start-up measures them on the GPU.
import { type Addon, getErrorSummary } from '../../../native/addon.ts';
import {
  type CublasAlgorithm,
  type CublasPlan,
  type CublasRange,
  type DenseGemmShape,
  encodeCublasShape,
} from '../cuda/cublas-gemm.ts';
import type { FusedKernels } from '../cuda/fused-kernels.ts';
import { listSkinnyLaunches } from '../cuda/skinny-gemm-module.ts';
import { CublasProbe, type GemmCandidate } from './cublas-probe.ts';
import { GEMM_TOLERANCE } from './gemm-check.ts';

/** The first algorithm for this many rows defines the bits, so that they do not depend on the step's token limit. */
const REFERENCE_ROW_COUNT = 8192;
/** Up to here, the first algorithm without split-K can be ten times slower than another, so the candidates are timed. */
const MAX_TIMED_ROW_COUNT = 512;

export type CublasSelection = CublasPlan | { readonly failure: string };

/** The upper ends of the ranges of row counts: four for each doubling above 32. Each CUDA graph's size is one. */
export function listRangeEnds(maxRowCount: number): number[] {
  const ends: number[] = [];
  for (let end = 1; end < maxRowCount; end += Math.max(Math.min(end, 8), 2 ** (Math.floor(Math.log2(end)) - 2)))
    ends.push(end);
  return [...ends, maxRowCount];
}

/** cuBLAS rejects an algorithm for a row count that it does not support. */
function isUsable(probe: CublasProbe, algorithm: CublasAlgorithm, rowCounts: readonly number[]): boolean {
  try {
    return rowCounts.every((rowCount) => probe.matchesReference(algorithm, rowCount));
  } catch (error) {
    if (/^cublasLtMatmul failed/.test((error as Error).message)) return false;
    throw error;
  }
}

/** Of equally fast algorithms, the first. */
function findFastest(probe: CublasProbe, candidates: readonly CublasAlgorithm[], rowCounts: readonly number[]) {
  const usable = candidates.filter((candidate) => isUsable(probe, candidate, rowCounts));
  const times = usable.map((algorithm) => probe.measureMs(algorithm, rowCounts.at(-1)!));
  return usable[times.indexOf(Math.min(...times))];
}

/** The launches that give the reference's bits at both ends of their range, and are as fast there as `ranges`. */
function selectSkinnyLaunches(
  probe: CublasProbe,
  shape: DenseGemmShape,
  ranges: readonly CublasRange[],
  kernels: FusedKernels,
): number[] {
  // cuBLAS takes longer to launch, which a CUDA graph does not pay for.
  const measureMs = (candidate: GemmCandidate, rowCount: number) => {
    probe.fillQueue(ranges.at(-1)!.algorithm);
    return probe.measureMs(candidate, rowCount);
  };
  return listSkinnyLaunches(shape, kernels.module.spec.gpu).flatMap((launch) => {
    const candidate = { skinnyLaunches: kernels.encodeLaunches([launch]) };
    const isPreferable = (rowCount: number) => {
      const { algorithm } = ranges.find(({ maxRowCount }) => rowCount <= maxRowCount)!;
      return (
        probe.matchesReference(candidate, rowCount) && measureMs(candidate, rowCount) <= measureMs(algorithm, rowCount)
      );
    };
    return [launch.minRowCount!, launch.maxRowCount!].every(isPreferable) ? candidate.skinnyLaunches : [];
  });
}

function selectPlan(
  addon: Addon,
  probe: CublasProbe,
  shape: DenseGemmShape,
  skinnyKernels?: FusedKernels,
): CublasSelection {
  const listAlgorithms = (rowCount: number) => addon.listCublasAlgorithms(encodeCublasShape(shape), rowCount);
  const [reference] = listAlgorithms(REFERENCE_ROW_COUNT);
  if (!reference) return { failure: 'it has no algorithm without split-K' };
  const error = probe.setReference(reference);
  if (!(error <= GEMM_TOLERANCE)) return { failure: `GEMM error ${error.toPrecision(2)}, tolerance ${GEMM_TOLERANCE}` };
  const ends = listRangeEnds(shape.maxRowCount);
  const ranges: CublasRange[] = [];
  for (const [index, maxRowCount] of [...ends.entries()].reverse()) {
    const rowCounts = [...new Set([(ends[index - 1] ?? 0) + 1, maxRowCount])];
    // For a few rows, cuBLAS may propose only GEMV kernels, which add in another order.
    const candidates = [...listAlgorithms(maxRowCount), ranges[0]?.algorithm ?? reference];
    const algorithm =
      maxRowCount <= MAX_TIMED_ROW_COUNT
        ? findFastest(probe, candidates, rowCounts)
        : candidates.find((candidate) => isUsable(probe, candidate, rowCounts));
    if (!algorithm) return { failure: `no algorithm keeps a row's bits at row count ${rowCounts.join(' to ')}` };
    ranges.unshift({ maxRowCount, algorithm });
  }
  return { ranges, skinnyLaunches: skinnyKernels ? selectSkinnyLaunches(probe, shape, ranges, skinnyKernels) : [] };
}

/** For each range of row counts, the fastest algorithm that gives the reference's bits at both ends of the range. */
export function selectCublasAlgorithms(
  addon: Addon,
  runtimeLibrary: string,
  shape: DenseGemmShape,
  skinnyKernels?: FusedKernels,
): CublasSelection {
  try {
    using probe = new CublasProbe(addon, runtimeLibrary, shape);
    return selectPlan(addon, probe, shape, skinnyKernels);
  } catch (error) {
    return { failure: getErrorSummary(error) };
  }
}
