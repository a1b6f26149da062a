// The emulation of programmatic dependent launch, which the whole-model tests of the kernels rely on.
import { expect, test } from 'vitest';
import { toFloat32 } from '../../../src/model/weights/float-types.ts';
import { getGatedActivationLaunches, RowModule } from '../../../src/runner/gpu/cuda/row-module.ts';
import { createNanTensor, createRandomTensor } from '../../../src/runner/gpu/self-test/tensors.ts';
import { createEmulatedLauncher, SMALL_GPUS, toExecutor } from '../../support/cuda-kernels/emulator.ts';
import { LaunchOverlap } from '../../support/cuda-kernels/launch-overlap.ts';

const MODULE = new RowModule({ kind: 'row', type: 'bf16', gpu: SMALL_GPUS.mma });
const ACTIVATION_START = 'activationAndMul(const ActivationParams params) {';

/** Applies `activationAndMul` twice, with `edit` in the second kernel. */
function runChain(overlap, edit) {
  let input = createRandomTensor('input', 'bf16', 64, 2);
  for (const launcher of [createEmulatedLauncher(MODULE), createEmulatedLauncher(MODULE, edit)]) {
    const output = createNanTensor(input.length / 2);
    const scalars = { rowCount: 1, columnCount: input.length / 2 };
    toExecutor(launcher, overlap)(getGatedActivationLaunches(output.length / 2), [input, output], scalars);
    input = output;
  }
  return toFloat32('bf16', input);
}

test('kernels that wait for their predecessors give the same result', () => {
  const expected = runChain(undefined);
  expect(expected.every(Number.isFinite)).toBe(true);
  expect(runChain(new LaunchOverlap())).toEqual(expected);
});

test.each([
  ['read', 'const Chunk early = params.input[0]; waitForGridDependencies(); params.output[threadIdx.x % 2] = early;'],
  ['write', 'params.output[threadIdx.x % 2] = {}; waitForGridDependencies();'],
])('a %s before the wait makes the result NaN', (_, body) => {
  const edit = [ACTIVATION_START, `${ACTIVATION_START} ${body} return;`];
  expect(runChain(undefined, edit).every(Number.isFinite)).toBe(true);
  expect(runChain(new LaunchOverlap(), edit).every(Number.isNaN)).toBe(true);
});

test('a kernel that never waits is an error', () => {
  const edit = [ACTIVATION_START, `${ACTIVATION_START} return;`];
  expect(() => runChain(new LaunchOverlap(), edit)).toThrow('No thread of activationAndMul called');
});
