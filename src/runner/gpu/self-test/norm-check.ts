// Compares the norm kernels with an f64 reference.
import type { Norm } from '../../../model/model-spec.ts';
import { toFloat32 } from '../../../model/weights/float-types.ts';
import type { KernelTarget } from '../cuda/kernel-module.ts';
import { getNormLaunches, getNormScalars } from '../cuda/norm-launches.ts';
import type { KernelCheck } from './check-kernels.ts';
import type { KernelExecutor } from './kernel-executor.ts';
import { measureRelativeError, normalizeStreams } from './reference-arithmetic.ts';
import { createNanTensor, createRandomTensor, roundTo } from './tensors.ts';

export interface NormCase extends Pick<Norm, 'kind'> {
  readonly size: number;
  readonly hasResidual: boolean;
}

const ROW_COUNT = 3;
/** Large enough to change the result. */
const EPSILON = 0.1;

/** The maximum relative error of the outputs. It is NaN if any is. A LayerNorm has a bias. */
export function measureNormError(type: KernelTarget['type'], execute: KernelExecutor, normCase: NormCase): number {
  const { kind, size, hasResidual } = normCase;
  const createTensor = (name: string, rowCount: number) => createRandomTensor(name, type, rowCount * size, 2);
  const [input, weights] = [createTensor('input', ROW_COUNT), createTensor('weights', 1)];
  const residual = hasResidual ? createTensor('residual', ROW_COUNT) : undefined;
  const bias = kind === 'layer' ? createTensor('bias', 1) : undefined;
  const outputs = Array.from({ length: hasResidual ? 2 : 1 }, () => createNanTensor(input.length));
  const scalars = { rowCount: ROW_COUNT, columnCount: size, ...getNormScalars({ kind, epsilon: EPSILON }) };
  execute(getNormLaunches(size, hasResidual), [input, residual, weights, bias, ...outputs], scalars);

  const [residuals, gains, biases] = [residual, weights, bias].map((tensor) => tensor && toFloat32(type, tensor));
  const exactSum = toFloat32(type, input).map((value, i) => value + (residuals?.[i] ?? 0));
  const sum = Float64Array.from(roundTo(type, exactSum));
  const means = Array.from({ length: ROW_COUNT }, (_, row) =>
    kind === 'layer' ? sum.subarray(row * size, (row + 1) * size).reduce((total, value) => total + value) / size : 0,
  );
  const centered = sum.map((value, i) => value - means[Math.floor(i / size)]!);
  const normalized = normalizeStreams(centered, undefined, size, EPSILON).map(
    (value, i) => value * gains![i % size]! + (biases?.[i % size] ?? 0),
  );
  return Math.max(...outputs.map((output, i) => measureRelativeError(toFloat32(type, output), i ? sum : normalized)));
}

/** Rows of a partial warp, and of several warps whose threads have different numbers of chunks. */
export function listNormChecks(type: KernelTarget['type']): KernelCheck[] {
  const cases: NormCase[] = [
    { kind: 'rms', size: 1400, hasResidual: true },
    { kind: 'layer', size: 1400, hasResidual: false },
    { kind: 'layer', size: 40, hasResidual: true },
    { kind: 'rms', size: 40, hasResidual: false },
  ];
  return cases.map((normCase) => ({
    name: 'norm',
    tolerance: 0.015,
    measureError: (execute) => measureNormError(type, execute, normCase),
  }));
}
