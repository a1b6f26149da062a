// The GEMM kernels' source on the CPU, against f64 arithmetic on the dequantized weights.
import { expect, test } from 'vitest';
import { createRandomQuantizedWeight } from '../../../src/model/weights/random-quantized-weight.ts';
import { getGemmFormat } from '../../../src/runner/gpu/cuda/gemm-format.ts';
import { GemmModule, listGemmCandidates } from '../../../src/runner/gpu/cuda/gemm-module.ts';
import { findKernelError } from '../../../src/runner/gpu/self-test/check-kernels.ts';
import {
  createFormatWeight,
  createStoredTensor,
  measureGemmError,
} from '../../../src/runner/gpu/self-test/gemm-check.ts';
import { createEmulatedExecutor, SMALL_GPUS } from '../../support/cuda-kernels/emulator.ts';
import { sampleSweep } from '../../support/sweep.ts';
import { listWeightEncodings } from '../../support/weight-encodings.ts';

/** The last group of 128 and the last stage of 64 are both partial. */
const INPUT_SIZE = 208;
const ENCODINGS = Object.fromEntries(listWeightEncodings(INPUT_SIZE));
const TOLERANCES = { bf16: 0.025, f16: 0.003 };
const INT4_FORMAT = { valueType: 'int4', groupsPerStage: 1, scaleBytes: 2, hasZeroPoints: true };

const createSpec = (format, type = 'bf16', variant = 'mma') => ({
  kind: 'gemm',
  format,
  type,
  variant,
  gpu: variant === 'mma' ? SMALL_GPUS.mma : SMALL_GPUS.wgmma,
});

const createWeight = (name, outputSize, encoding, deviation) =>
  createRandomQuantizedWeight({ name, shape: [outputSize, INPUT_SIZE], encoding }, deviation);

/** Compiles only the smallest tile, since every tile dequantizes alike. */
function measureWithOneTile(type, gemmCase, variant) {
  const spec = createSpec(getGemmFormat(gemmCase.matrices[0].projections[0].weight), type, variant);
  const module = new GemmModule(spec, new GemmModule(spec).tiles.slice(0, 1));
  return measureGemmError(module, createEmulatedExecutor(module), { tokenCount: 3, ...gemmCase });
}

/** Replaces each chunk of rows with `edit(rows)`. */
const editRows = (weight, edit) => ({ ...weight, readRows: (...range) => edit(weight.readRows(...range)) });

/** Each conversion runs in both types, and each layout of scales and zero points in at least one. */
test.for(
  sampleSweep(
    [
      ['fp8 per row', 'bf16'],
      ['fp8 block, f32 scales', 'f16'],
      ['mxfp8', 'bf16'],
      ['nvfp4', 'bf16'],
      ['nvfp4', 'f16'],
      ['mxfp4', 'bf16'],
      ['int8 per row, asymmetric', 'bf16'],
      ['int8 group 128', 'bf16'],
      ['int8 group 32, asymmetric', 'f16'],
      ['int4 group 16', 'bf16'],
      ['int4 group 128, asymmetric', 'f16'],
    ],
    2,
  ),
)('stacked projections with biases: %s in %s', ([name, type]) => {
  const projections = [
    { weight: createWeight('a', 70, ENCODINGS[name]), bias: createStoredTensor('bias', type, [70], 1) },
    { weight: createWeight('b', 13, ENCODINGS[name]) },
  ];
  expect(measureWithOneTile(type, { matrices: [{ projections }] })).toBeLessThan(TOLERANCES[type]);
});

test('group scales outside the range of f16 keep their precision', () => {
  const encoding = { ...ENCODINGS['fp8 block, f32 scales'], hasRowScales: true };
  for (const factor of [2 ** -40, 2 ** 40]) {
    const weight = editRows(createWeight('a', 16, encoding), ({ values, scales, rowScales }) => ({
      values,
      scales: new Uint8Array(new Float32Array(scales.buffer).map((scale) => scale * factor).buffer),
      rowScales: rowScales.map((scale) => scale / factor),
    }));
    expect(measureWithOneTile('f16', { matrices: [{ projections: [{ weight }] }] })).toBeLessThan(TOLERANCES.f16);
  }
});

test('subnormal FP8 values are not flushed to zero', () => {
  const weight = editRows(createWeight('a', 16, ENCODINGS['fp8 per row'], 1000), (rows) => ({
    ...rows,
    values: rows.values.map((bits) => bits & 0x87),
  }));
  expect(measureWithOneTile('bf16', { matrices: [{ projections: [{ weight }] }] })).toBeLessThan(0.004);
});

test.for(['bf16', 'f16'])('one-byte scales may be negative, subnormal or zero in %s', (type) => {
  const weight = editRows(createWeight('a', 16, ENCODINGS.nvfp4), (rows) => ({
    ...rows,
    scales: rows.scales.map((bits, index) => [bits, bits | 0x80, 0x03, 0][index % 4]),
  }));
  expect(measureWithOneTile(type, { matrices: [{ projections: [{ weight }] }] })).toBeLessThan(TOLERANCES[type]);
});

test.for(['silu', 'gelu-tanh', { alpha: 1.702, limit: 1 }])('the gated activation %j', (activation) => {
  const [gate, up] = ['gate', 'up'].map((name) => ({
    weight: createWeight(name, 40, ENCODINGS['int4 group 128, asymmetric']),
    bias: createStoredTensor(`${name}.bias`, 'f16', [40], 1),
  }));
  expect(measureWithOneTile('f16', { matrices: [{ projections: [up], gate }], activation })).toBeLessThan(0.005);
});

test.for([false, true])('70 experts with 16-bit weights, hasInputPerPair %s', (hasInputPerPair) => {
  const matrices = Array.from({ length: 70 }, (_, expert) => ({
    projections: [{ weight: createStoredTensor(`expert ${expert}`, 'f16', [10, 24], 0.3) }],
  }));
  // The first expert has three tiles, and most have none.
  const experts = Array.from({ length: 20 }, (_, token) => [69 - ((token * token) % 67), 0]);
  const gemmCase = { matrices, experts, tokenCount: 20, hasInputPerPair };
  expect(measureWithOneTile('bf16', gemmCase)).toBeLessThan(TOLERANCES.bf16);
});

test.for(sampleSweep(['wgmma', 'mma'], 2))(
  'every tile of the %s variant passes the self-test, with equal bits',
  (variant) => {
    const spec = createSpec(INT4_FORMAT, 'bf16', variant);
    expect(findKernelError(spec, createEmulatedExecutor(new GemmModule(spec)))).toBeUndefined();
  },
);

test('every tile of the FP8 variant passes the self-test with block scales', () => {
  const spec = createSpec(
    getGemmFormat(createWeight('a', 16, ENCODINGS['fp8 block, f32 scales'])),
    'bf16',
    'fp8-wgmma',
  );
  expect(findKernelError(spec, createEmulatedExecutor(new GemmModule(spec)))).toBeUndefined();
});

test('the FP8 variant applies row scales, and the scale of each pair', () => {
  const matrices = ['a', 'b'].map((name) => ({
    projections: [{ weight: createWeight(name, 16, ENCODINGS['fp8 per row']) }],
  }));
  const gemmCase = {
    matrices,
    experts: [
      [1, 0],
      [0, 1],
      [1, 0],
    ],
    hasInputPerPair: true,
  };
  expect(measureWithOneTile('f16', gemmCase, 'fp8-wgmma')).toBeLessThan(TOLERANCES.f16);
});

test.for([
  ['fp8 per row', 'wgmma', true, ['fp8-wgmma', 'wgmma', 'mma']],
  ['fp8 block, f32 scales', 'wgmma', true, ['fp8-wgmma', 'wgmma', 'mma']],
  ['fp8 per row', 'wgmma', false, ['wgmma', 'mma']],
  ['fp8 per row', 'mma', true, ['mma']],
  ['mxfp8', 'wgmma', true, ['wgmma', 'mma']],
  ['int8 per row', 'wgmma', true, ['wgmma', 'mma']],
])('the variants for %s on a GPU with %s, fp8Activations %s', ([name, gpuName, fp8Activations, expected]) => {
  const weights = ['a', 'b'].map((weightName) => createWeight(weightName, 16, ENCODINGS[name]));
  const candidates = listGemmCandidates(weights, { type: 'bf16', gpu: SMALL_GPUS[gpuName] }, fp8Activations);
  expect(candidates.map((specs) => specs.map(({ variant }) => variant))).toEqual([expected]);
});

test('the self-test rejects a tile whose result differs in one bit', () => {
  const spec = createSpec(INT4_FORMAT);
  const execute = createEmulatedExecutor(new GemmModule(spec));
  const executeWithFault = (launches, tensors, scalars) => {
    execute(launches, tensors, scalars);
    if (launches[0].name === new GemmModule(spec).tiles.at(-1).name) tensors[3][0] ^= 1;
  };
  expect(findKernelError(spec, executeWithFault)).toBe('GEMM error Infinity, tolerance 0.04');
});

test.for(Object.keys(ENCODINGS))('the self-test has weights in the format of %s', (name) => {
  const format = getGemmFormat(createWeight('a', 16, ENCODINGS[name]));
  expect(getGemmFormat(createFormatWeight(createSpec(format), 'a', [16, 144]))).toEqual(format);
});
