// The addon's real cuBLASLt binding, on a stub library that computes on the CPU.
import { requireAddon } from '../../../src/native/addon.ts';
import { selectCublasAlgorithms } from '../../../src/runner/gpu/self-test/select-cublas-algorithms.ts';
import { createNanTensor } from '../../../src/runner/gpu/self-test/tensors.ts';
import { buildCublasStub } from './build-emulator.ts';
import { HostStream } from './host-stream.ts';

const ALGORITHM_WORD_COUNT = 16;
const NULL_BUFFER = { address: 0, byteLength: 0 };

export const addon = { ...requireAddon(), CudaStream: HostStream };
addon.openCublas(buildCublasStub());

export const selectEmulatedAlgorithms = (shape, skinnyKernels) =>
  selectCublasAlgorithms(addon, '', shape, skinnyKernels);

/** Mirrors native/binding/cublas-operator.h. */
export function runCublasNode({ attributes }, [input, weights, bias], launchKernels) {
  const [rowCount, columnCount] = input.shape;
  const [, , outputSize] = attributes.shape;
  const offset = ALGORITHM_WORD_COUNT * attributes.max_row_counts.findIndex((maxRowCount) => rowCount <= maxRowCount);
  const algorithm = attributes.algorithms.slice(offset, offset + ALGORITHM_WORD_COUNT);
  const bytes = createNanTensor(2 * rowCount * outputSize);
  const tensors = [input.bytes, weights.bytes, bias?.bytes ?? NULL_BUFFER, bytes, new Uint8Array(1)];
  const scalars = { rowCount, columnCount, intArgument: outputSize };
  if (!launchKernels(attributes.skinny_launches, [input.bytes, weights.bytes, bias?.bytes, bytes], scalars))
    addon.runCublasGemm(attributes.shape, algorithm, rowCount, 0, ...tensors);
  return [{ type: input.type, shape: [rowCount, outputSize], bytes }];
}
