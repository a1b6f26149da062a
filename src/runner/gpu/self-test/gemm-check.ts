// Compares the GEMM kernels with an f64 reference, and every tile shape's bits with the others'.
import type { Activation, ClampedSwiglu, Projection } from '../../../model/model-spec.ts';
import { readFloatRows, VALUE_TABLES } from '../../../model/weights/dequantize.ts';
import { fromFloat32, toFloat32 } from '../../../model/weights/float-types.ts';
import type { Weight } from '../../../model/weights/quantized-weight.ts';
import { createRandomQuantizedWeight } from '../../../model/weights/random-quantized-weight.ts';
import type { StoredTensor } from '../../../model/weights/stored-tensor.ts';
import { readFloats } from '../../graph/weight-constants.ts';
import { getPanelBytes, PANEL_OUTPUTS, STAGE_INPUTS } from '../cuda/gemm-format.ts';
import { type GemmLayer, type GemmModule, type GemmSpec, getGemmScalars } from '../cuda/gemm-module.ts';
import { type GemmMatrix, GemmPacker, getOutputCount } from '../cuda/gemm-packing.ts';
import { describeLaunch, supportsShape } from '../cuda/gemm-tiles.ts';
import type { KernelTarget } from '../cuda/kernel-module.ts';
import type { KernelCheck } from './check-kernels.ts';
import type { KernelExecutor } from './kernel-executor.ts';
import { ACTIVATION_FUNCTIONS } from './row-kernel-checks.ts';
import { createNanTensor, createRandomTensor } from './tensors.ts';

export interface GemmCase extends Pick<GemmLayer, 'activation' | 'hasInputPerPair'> {
  readonly matrices: readonly GemmMatrix[];
  readonly tokenCount: number;
  readonly sliceCount?: number;
  /** The experts of each token, in the grouped form. */
  readonly experts?: readonly (readonly number[])[];
}

/** Rounding the weights and the outputs to bf16 gives about 0.01. */
export const GEMM_TOLERANCE = 0.04;

/** A tensor in memory whose values depend only on `name`, uniform between `-limit` and `limit`. */
export function createStoredTensor(name: string, type: KernelTarget['type'], shape: number[], limit: number) {
  const bytes = createRandomTensor(name, type, shape[0]! * (shape[1] ?? 1), limit);
  const read = (start = 0, count = bytes.length - start) => bytes.subarray(start, start + count);
  return { name, type, shape, read } satisfies StoredTensor;
}

/** A seeded weight that packs into the format of `spec`, and maps inputs of about 1 to outputs of about 1. */
export function createFormatWeight({ type, format }: GemmSpec, name: string, shape: [number, number]): Weight {
  const { valueType, groupsPerStage, scaleBytes, hasZeroPoints } = format;
  if (valueType === 'half') return createStoredTensor(name, type, shape, Math.sqrt(3 / shape[1]));
  const size = scaleBytes === 0 ? shape[1] : groupsPerStage === 1 ? 2 * STAGE_INPUTS : STAGE_INPUTS / groupsPerStage;
  const groups = { size, scaleType: scaleBytes === 1 ? 'e4m3' : type, hasZeroPoints } as const;
  return createRandomQuantizedWeight({ name, shape, encoding: { valueType, groups, hasRowScales: true } });
}

/** For `fp8-wgmma`, each row is E4M3 values times a power of two, so quantizing it is exact. */
function createInputs({ type, variant }: GemmSpec, rowCount: number, inputSize: number): Float32Array {
  const values = toFloat32(type, createRandomTensor('input', type, rowCount * inputSize, 2));
  if (variant !== 'fp8-wgmma') return values;
  const MAX_CODE = 0x7e;
  return values.map((value, index) => {
    const code = index % inputSize === inputSize - 1 ? MAX_CODE : MAX_CODE - Math.floor(20 * Math.abs(value));
    return Math.sign(value || 1) * VALUE_TABLES.fp8[code]! * 2 ** (-7 - (Math.floor(index / inputSize) % 3));
  });
}

function applyGate(activation: Activation | ClampedSwiglu, gate: number, up: number): number {
  if (typeof activation === 'string') return ACTIVATION_FUNCTIONS[activation](gate) * up;
  const { alpha, limit } = activation;
  const clampedGate = Math.min(gate, limit);
  return (clampedGate / (1 + Math.exp(-alpha * clampedGate))) * (Math.max(Math.min(up, limit), -limit) + 1);
}

export function createProjector({ weight, bias }: Projection): (input: Float32Array) => number[] {
  const [weights, biases] = [readFloatRows(weight, 0, weight.shape[0]!), bias && readFloats(bias)];
  return (input) =>
    Array.from({ length: weight.shape[0]! }, (_, output) => {
      let sum = biases?.[output] ?? 0;
      for (let i = 0; i < input.length; i++) sum += input[i]! * weights[output * input.length + i]!;
      return sum;
    });
}

function createReference({ projections, gate }: GemmMatrix, activation: GemmCase['activation']) {
  const [projectors, projectGate] = [projections.map(createProjector), gate && createProjector(gate)];
  return (input: Float32Array) => {
    const outputs = projectors.flatMap((project) => project(input));
    return projectGate?.(input).map((value, index) => applyGate(activation!, value, outputs[index]!)) ?? outputs;
  };
}

/** `GemmParams.expertOffsets` for the expert of each pair. */
export function createExpertOffsets(pairExperts: readonly number[], expertCount: number): Int32Array {
  const offsets = Array.from(
    { length: expertCount + 1 },
    (_, expert) => pairExperts.filter((other) => other < expert).length,
  );
  return Int32Array.from([...offsets, ...[...pairExperts.keys()].sort((a, b) => pairExperts[a]! - pairExperts[b]!)]);
}

/** The maximum of the error divided by `1 + |expected|`. It is NaN if an output is. */
export function getMaxGemmError(outputs: Float32Array, expected: ArrayLike<number>): number {
  return outputs.reduce(
    (max, actual, index) => Math.max(max, Math.abs(actual - expected[index]!) / (1 + Math.abs(expected[index]!))),
    0,
  );
}

/** The result of `getMaxGemmError`, or Infinity if two tile shapes give different bits. */
export function measureGemmError(module: GemmModule, execute: KernelExecutor, gemmCase: GemmCase): number {
  const { spec, tiles } = module;
  const { matrices, tokenCount, experts, activation, hasInputPerPair, sliceCount = 1 } = gemmCase;
  const [inputSize, outputCount] = [matrices[0]!.projections[0]!.weight.shape[1]!, getOutputCount(matrices[0]!)];
  const pairExperts = experts?.flat() ?? Array<number>(tokenCount).fill(0);
  const [expertCount, expertsPerToken] = [matrices.length, pairExperts.length / tokenCount];
  const layer = { inputSize, outputCount, expertCount, expertsPerToken, sliceCount, activation, hasInputPerPair };
  const rowsPerInputRow = hasInputPerPair ? 1 : expertsPerToken;
  const inputs = createInputs(spec, pairExperts.length / rowsPerInputRow, inputSize);
  let input = fromFloat32(spec.type, inputs);
  const quantizer = module.describeQuantizer(layer);
  if (quantizer) {
    const quantized = createNanTensor(2 * tokenCount * quantizer.outputColumnCounts[0]!);
    execute(quantizer.launches, [input, quantized], { rowCount: tokenCount, intArgument: quantizer.intArgument });
    input = quantized;
  }
  const panelCount = expertCount * Math.ceil(outputCount / PANEL_OUTPUTS);
  const weights = new Uint8Array(panelCount * getPanelBytes(spec.format, inputSize));
  new GemmPacker(spec.type, spec.format, inputSize).pack(weights, matrices);

  const references = matrices.map((matrix) => createReference(matrix, activation));
  const expected = pairExperts.flatMap((expert, pair) =>
    references[expert]!(inputs.subarray(Math.floor(pair / rowsPerInputRow) * inputSize).subarray(0, inputSize)),
  );
  const expertOffsets = experts && createExpertOffsets(pairExperts, expertCount);
  const outputs = tiles
    .filter((tile) => supportsShape(tile, layer))
    .map((tile) => {
      const output = createNanTensor(2 * expected.length);
      const scalars = { rowCount: tokenCount, ...getGemmScalars(layer) };
      // With a full GPU's blocks, no persistent block would have a second tile.
      const launch = describeLaunch(
        { ...tile, persistentBlockCount: tile.persistentBlockCount && 1 },
        layer,
        1,
        tokenCount,
      );
      execute([launch], [input, weights, expertOffsets, output], scalars);
      return output;
    });
  if (outputs.some((output) => Buffer.compare(output, outputs[0]!) !== 0)) return Number.POSITIVE_INFINITY;
  return getMaxGemmError(toFloat32(spec.type, outputs[0]!), expected);
}

/** Together the cases fill the largest tile, wrap every ring, and have each slice count and partial tiles. */
export function listGemmChecks(module: GemmModule): KernelCheck[] {
  const { spec, tiles } = module;
  const createProjection = (name: string, outputSize: number, inputSize: number) => ({
    weight: createFormatWeight(spec, name, [outputSize, inputSize]),
    bias: createStoredTensor(`${name}.bias`, spec.type, [outputSize], 1),
  });
  const tokenCount = Math.max(...tiles.map(({ rows }) => rows)) + 3;
  const maxOutputs = Math.max(...tiles.map(({ teamWarps, fragments }) => 16 * teamWarps * fragments));
  const grouped = {
    matrices: ['a', 'b', 'c', 'd'].map((name) => ({
      projections: [createProjection(`${name}.up`, 20, 144)],
      gate: createProjection(`${name}.gate`, 20, 144),
    })),
    tokenCount: 19,
    experts: Array.from({ length: 19 }, (_, token) => (token % 3 === 0 ? [3, 0] : [2, 3])),
  };
  const cases: GemmCase[] = [
    { matrices: [{ projections: [createProjection('long', 35, 2512)] }], tokenCount: 9, sliceCount: 4 },
    { matrices: [{ projections: [createProjection('wide', maxOutputs + 2, 144)] }], tokenCount },
    { ...grouped, activation: { alpha: 1.702, limit: 1.5 }, sliceCount: 2 },
    { ...grouped, activation: 'silu', hasInputPerPair: true },
  ];
  return cases.map((gemmCase) => ({
    name: gemmCase.experts ? 'grouped GEMM' : 'GEMM',
    tolerance: GEMM_TOLERANCE,
    measureError: (execute) => measureGemmError(module, execute, gemmCase),
  }));
}
