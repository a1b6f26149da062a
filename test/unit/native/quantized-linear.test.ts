import { describe, expect, test } from 'vitest';
import { computeMaxAbsDifference } from '../../../bench/support/drive-runner.ts';
import { readFloatRows } from '../../../src/model/weights/dequantize.ts';
import { createRandomQuantizedWeight } from '../../../src/model/weights/random-quantized-weight.ts';
import { loadAddon } from '../../../src/native/addon.ts';
import { createFloatTensor, createNoise, runGraph } from '../../support/native/run-graph.ts';
import { sampleSweep } from '../../support/sweep.ts';
import { listWeightEncodings } from '../../support/weight-encodings.ts';

const addon = loadAddon();

function runLinear(options, layer, input, outputSize) {
  const inputSize = layer.projections[0].weight.shape[1];
  const x = createFloatTensor('x', [input.length / inputSize, inputSize], input);
  const y = createFloatTensor('y', [x.shape[0], outputSize]);
  runGraph({ weightFormat: 'bf16', ...options }, [x], [y], (graph, backend) =>
    backend.addLinear(graph, 'x', { ...layer, output: graph.addOutput(y) }),
  );
  return y.data;
}

/** The product of `input` and the dequantized, concatenated `weights`. */
function computeReference(weights, input) {
  const inputSize = weights[0].shape[1];
  const rows = weights.flatMap((weight) =>
    Array.from({ length: weight.shape[0] }, (_, i) => readFloatRows(weight, i, 1)),
  );
  return Float32Array.from({ length: (input.length / inputSize) * rows.length }, (_, index) => {
    const offset = Math.floor(index / rows.length) * inputSize;
    return rows[index % rows.length].reduce((sum, weight, i) => sum + weight * input[offset + i], 0);
  });
}

/** With 16-bit activations, int8 is nearly exact. */
const TOLERANCES = { fp8: 2e-5, int8: 2e-4, int4: 0.03, fp4: 0.03 };

describe.each(addon.kernelSets)('the $name kernels', (kernels) => {
  // The last group and the last activation block are short, and the input spans two dequantized chunks.
  const inputSize = 304;
  const encodings = [
    ...listWeightEncodings(inputSize),
    ['int4 group 48', { valueType: 'int4', groups: { size: 48, scaleType: 'f16', hasZeroPoints: true } }],
    ['int8 group 256', { valueType: 'int8', groups: { size: 256, scaleType: 'f32' }, hasRowScales: true }],
  ];

  describe.each(sampleSweep(encodings, kernels.index === addon.kernelSets[0].index ? 1 : 4))('%s', (_, encoding) => {
    // The second weight starts within a panel, and the panel count is not a multiple of the GEMV's stream count.
    const weights = [5, 9 * kernels.panelColumns - 8].map((rowCount) =>
      createRandomQuantizedWeight({ name: `${rowCount}`, shape: [rowCount, inputSize], encoding }),
    );
    const outputSize = weights[0].shape[0] + weights[1].shape[0];
    const input = createNoise(29 * inputSize, 1);
    const layer = { projections: weights.map((weight) => ({ weight })) };
    const multiply = (weightFormat, rowCount) =>
      runLinear({ kernels, weightFormat }, layer, input.subarray(0, rowCount * inputSize), outputSize);

    test.each([
      ['bf16', TOLERANCES[encoding.valueType], [1, 2, 3, 4, 11]],
      ['f32', 2e-5, [1, 5]],
    ])(
      'matches the dequantized weights with --dtype %s, in the same bits for any row count',
      (dtype, tolerance, rowCounts) => {
        const output = multiply(dtype, 29);
        const expected = computeReference(weights, input.subarray(0, 7 * inputSize));
        expect(computeMaxAbsDifference(output.subarray(0, expected.length), expected)).toBeLessThan(tolerance);
        for (const rowCount of rowCounts)
          expect(computeMaxAbsDifference(multiply(dtype, rowCount), output.subarray(0, rowCount * outputSize))).toBe(0);
      },
    );
  });

  const createConstantWeight = (valueType, byte, zeroPoint, scaleBits = 0x3f80) => ({
    shape: [1, 256],
    encoding: { valueType, groups: { size: 256, scaleType: 'bf16', hasZeroPoints: zeroPoint !== undefined } },
    readRows: () => ({
      values: new Uint8Array(valueType.endsWith('4') ? 128 : 256).fill(byte),
      scales: new Uint8Array(Uint16Array.of(scaleBits).buffer),
      zeroPoints: zeroPoint === undefined ? undefined : Uint8Array.of(zeroPoint),
    }),
  });
  const multiplyOne = (weight, input) => runLinear({ kernels }, { projections: [{ weight }] }, input, 1);

  test.each([
    ['int4', 0xff, 0, 15],
    ['int4', 0x00, 16, -16],
    ['int4', 0x00, undefined, -8],
    ['fp4', 0x77, undefined, 6],
    ['fp4', 0xff, undefined, -6],
    ['int8', 0xff, 0, 255],
    ['int8', 0x00, 255, -255],
    ['int8', 0x00, undefined, -128],
    ['fp8', 0xfe, undefined, -448],
    ['fp8', 0x01, undefined, 2 ** -9],
  ])('do not overflow or underflow on %s bytes of %d with zero point %s', (valueType, byte, zeroPoint, value) => {
    const input = new Float32Array(3 * 256).fill(1, 0, 256).fill(-1, 256, 512);
    const output = multiplyOne(createConstantWeight(valueType, byte, zeroPoint), input);
    expect([...output].map((sum) => sum / (256 * value) + 0)).toEqual([1, -1, 0].map((x) => expect.closeTo(x, 5)));
  });

  test.each(['int4', 'int8'])('propagate a non-finite activation to its own row of %s', (valueType) => {
    const input = createNoise(3 * 256, 1)
      .with(70, Number.NaN)
      .with(300, Number.POSITIVE_INFINITY);
    const output = multiplyOne(createConstantWeight(valueType, 0x12), input);
    expect([...output].map(Number.isFinite)).toEqual([false, false, true]);
  });

  test('propagate an fp8 NaN', () => {
    expect(multiplyOne(createConstantWeight('fp8', 0xff), createNoise(256, 1))[0]).toBeNaN();
  });

  test('interleave a quantized gate with its projection', () => {
    const encoding = new Map(encodings).get('nvfp4');
    const [gate, up] = ['gate', 'up'].map((name) => createRandomQuantizedWeight({ name, shape: [45, 64], encoding }));
    const input = createNoise(3 * 64, 1);
    const layer = { gate: { weight: gate }, projections: [{ weight: up }] };
    const upValues = computeReference([up], input);
    const expected = computeReference([gate], input).map((value, index) => value * upValues[index]);
    const output = runLinear({ kernels, weightFormat: 'f32' }, layer, input, 45);
    expect(computeMaxAbsDifference(output, expected)).toBeLessThan(1e-5);
  });

  test('reject scales of the wrong size', () => {
    const weight = createConstantWeight('int4', 0);
    const readRows = () => ({ ...weight.readRows(), scales: new Uint8Array(1) });
    expect(() => multiplyOne({ ...weight, readRows }, createNoise(256, 1))).toThrow(
      'scales has 1 elements, expected 2',
    );
  });
});
