import type { Norm } from '../../../model/model-spec.ts';
import { type KernelLaunch, WARP_SIZE } from './kernel-module.ts';

const CHUNK_SIZE = 8;
export const NORM_DEFINES = { NORM_CHUNKS_PER_THREAD: 2, MAX_NORM_THREADS: 1024 };

const getThreadCount = (size: number) =>
  WARP_SIZE * Math.ceil(size / (CHUNK_SIZE * NORM_DEFINES.NORM_CHUNKS_PER_THREAD * WARP_SIZE));

/** Whether the kernels in native/cuda/norm.cuh can normalize rows of `size` elements. */
export const supportsNormSize = (size: number) =>
  size % CHUNK_SIZE === 0 && getThreadCount(size) <= NORM_DEFINES.MAX_NORM_THREADS;

export function getNormLaunches(size: number, hasResidual: boolean): readonly KernelLaunch[] {
  const threadCount = getThreadCount(size);
  const name = hasResidual ? 'addAndNormalizeRows' : 'normalizeRows';
  return [{ name, threadsPerBlock: threadCount, threadsPerRow: threadCount }];
}

export function getNormScalars({ kind, epsilon }: Pick<Norm, 'kind' | 'epsilon'>) {
  return { intArgument: Number(kind !== 'rms'), floatArgument: epsilon };
}
