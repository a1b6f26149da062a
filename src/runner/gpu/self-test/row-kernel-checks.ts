// Compares the row-wise kernels with f64 references. An error is NaN if any output is NaN.
import { toFloat32 } from '../../../model/weights/float-types.ts';
import { ACTIVATIONS } from '../../../native/addon.ts';
import type { KernelTarget } from '../cuda/kernel-module.ts';
import { describeSoftCap, getGatedActivationLaunches } from '../cuda/row-module.ts';
import type { KernelExecutor } from './kernel-executor.ts';
import { createNanTensor } from './tensors.ts';

export const ACTIVATION_FUNCTIONS = {
  silu: (x: number) => x / (1 + Math.exp(-x)),
  'gelu-tanh': (x: number) => (x / 2) * (1 + Math.tanh(Math.sqrt(2 / Math.PI) * (x + 0.044715 * x ** 3))),
};

/** Below about this magnitude a type's error is absolute rather than relative. */
const ERROR_FLOORS = { bf16: 2e-7, f16: 2 ** -14 };

/** The maximum relative error of `activationAndMul`. Each row of `input` is `outputSize` gate values, then the up values. */
export function measureGatedActivationError(
  type: KernelTarget['type'],
  execute: KernelExecutor,
  activation: keyof typeof ACTIVATION_FUNCTIONS,
  input: Uint8Array,
  outputSize: number,
): number {
  const values = toFloat32(type, input);
  const output = createNanTensor(input.length / 2);
  const scalars = {
    rowCount: values.length / outputSize / 2,
    columnCount: 2 * outputSize,
    intArgument: ACTIVATIONS[activation],
  };
  execute(getGatedActivationLaunches(outputSize), [input, output], scalars);
  return toFloat32(type, output).reduce((max, actual, index) => {
    const gateIndex = index + Math.floor(index / outputSize) * outputSize;
    const expected = ACTIVATION_FUNCTIONS[activation](values[gateIndex]!) * values[gateIndex + outputSize]!;
    return Math.max(max, Math.abs(actual - expected) / (Math.abs(expected) + ERROR_FLOORS[type]));
  }, 0);
}

/** The maximum absolute error of `softCapLogits`. */
export function measureSoftCapError(
  type: KernelTarget['type'],
  execute: KernelExecutor,
  input: Uint8Array,
  rowCount: number,
): number {
  const [scale, softCap] = [0.7, 3];
  const logits = toFloat32(type, input);
  const output = new Float32Array(logits.length).fill(Number.NaN);
  const columnCount = logits.length / rowCount;
  const { launches, ...scalars } = describeSoftCap(columnCount, scale, softCap);
  execute(launches, [input, output], { rowCount, columnCount, ...scalars });
  const getError = (i: number) => Math.abs(output[i]! - Math.tanh((logits[i]! * scale) / softCap) * softCap);
  return logits.reduce((max, _, i) => Math.max(max, getError(i)), 0);
}
