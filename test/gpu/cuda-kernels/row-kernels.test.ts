// The gated activation and norm kernels, emulated on the CPU.
import { expect, test } from 'vitest';
import { fromFloat32 } from '../../../src/model/weights/float-types.ts';
import { RowModule } from '../../../src/runner/gpu/cuda/row-module.ts';
import { measureNormError } from '../../../src/runner/gpu/self-test/norm-check.ts';
import { measureGatedActivationError } from '../../../src/runner/gpu/self-test/row-kernel-checks.ts';
import { createSeededTokens } from '../../../src/tools/bench/index.ts';
import { createEmulatedExecutor, SMALL_GPUS } from '../../support/cuda-kernels/emulator.ts';

const execute = createEmulatedExecutor(new RowModule({ kind: 'row', type: 'bf16', gpu: SMALL_GPUS.mma }));
const createSeededValues = (key, count) =>
  Float32Array.from(createSeededTokens(key, count, 512), (level) => level / 32 - 8);

test.each([
  { kind: 'rms', size: 8, hasResidual: false },
  { kind: 'rms', size: 2880, hasResidual: true },
  { kind: 'layer', size: 520, hasResidual: false },
  { kind: 'layer', size: 16_384, hasResidual: true },
])('the norm kernels match the reference for %j', (normCase) => {
  expect(measureNormError('bf16', execute, normCase)).toBeLessThan(1 / 200);
});

test.each(['silu', 'gelu-tanh'])('activationAndMul applies %s', (name) => {
  const [rowCount, outputSize] = [11, 104];
  const values = createSeededValues(name, rowCount * 2 * outputSize)
    .with(0, -300)
    .with(1, 300);
  expect(measureGatedActivationError('bf16', execute, name, fromFloat32('bf16', values), outputSize)).toBeLessThan(
    1 / 200,
  );
});
