// The sizes of the packed layout, which native/cuda/gemm-weights.cuh and gemm-tiles.cuh describe.
import { isQuantized, VALUE_BITS, type ValueType, type Weight } from '../../../model/weights/quantized-weight.ts';

export const STAGE_INPUTS = 64;
export const FRAGMENT_OUTPUTS = 16;
export const PANEL_OUTPUTS = 64;
/** An f32 scale and an f32 bias. */
export const OUTPUT_TRANSFORM_BYTES = 8;

/** What the kernels are specialized for. Many encodings share one format. */
export interface GemmFormat {
  /** `half` is the activation type. */
  readonly valueType: ValueType | 'half';
  /** A group of more than a stage repeats its scale and zero point in each stage. */
  readonly groupsPerStage: number;
  /** 0 if the output's scale is the only one. */
  readonly scaleBytes: 0 | 1 | 2;
  readonly hasZeroPoints: boolean;
}

export const HALF_FORMAT: GemmFormat = { valueType: 'half', groupsPerStage: 1, scaleBytes: 0, hasZeroPoints: false };

export const isIntegerFormat = ({ valueType }: Pick<GemmFormat, 'valueType'>) => valueType.startsWith('int');

export const getValueBits = ({ valueType }: GemmFormat) => (valueType === 'half' ? 16 : VALUE_BITS[valueType]);

export function getGemmFormat(weight: Weight): GemmFormat {
  if (!isQuantized(weight)) return HALF_FORMAT;
  const { valueType, groups } = weight.encoding;
  const hasZeroPoints = groups?.hasZeroPoints ?? false;
  if (!groups || groups.size >= weight.shape[1]!) return { valueType, groupsPerStage: 1, scaleBytes: 0, hasZeroPoints };
  const groupsPerStage = [1, 2].find((count) => groups.size % (STAGE_INPUTS / count) === 0) ?? 4;
  const hasByteScales = !isIntegerFormat({ valueType }) && (groups.scaleType === 'e4m3' || groups.scaleType === 'e8m0');
  return { valueType, groupsPerStage, scaleBytes: hasByteScales ? 1 : 2, hasZeroPoints };
}

/** FP8 WGMMA applies one scale to every two stages. */
export function acceptsFp8Inputs(weight: Weight): boolean {
  if (!isQuantized(weight) || weight.encoding.valueType !== 'fp8' || weight.shape[1]! % 16 !== 0) return false;
  return getGemmFormat(weight).scaleBytes === 0 || weight.encoding.groups!.size % (2 * STAGE_INPUTS) === 0;
}

/** Such as "int4 weights with 16-bit scales and zero points for every 64 inputs". */
export function describeGemmFormat({ valueType, groupsPerStage, scaleBytes, hasZeroPoints }: GemmFormat): string {
  const weights = `${valueType === 'half' ? '16-bit' : valueType} weights`;
  const zeroPoints = hasZeroPoints ? ' and zero points' : '';
  if (scaleBytes === 0) return valueType === 'half' ? weights : `${weights} with row scales${zeroPoints}`;
  return `${weights} with ${8 * scaleBytes}-bit scales${zeroPoints} for every ${STAGE_INPUTS / groupsPerStage} inputs`;
}

/** The offsets of a record's parts, and its size. */
export function getRecordLayout(format: GemmFormat) {
  const groupCount = FRAGMENT_OUTPUTS * format.groupsPerStage;
  const scalesOffset = (FRAGMENT_OUTPUTS * STAGE_INPUTS * getValueBits(format)) / 8;
  const zeroPointsOffset = scalesOffset + groupCount * format.scaleBytes;
  return { scalesOffset, zeroPointsOffset, recordBytes: zeroPointsOffset + (format.hasZeroPoints ? groupCount : 0) };
}

export const getStageCount = (inputSize: number) => Math.ceil(inputSize / STAGE_INPUTS);

export function getPanelBytes(format: GemmFormat, inputSize: number): number {
  const stageBytes = (PANEL_OUTPUTS / FRAGMENT_OUTPUTS) * getRecordLayout(format).recordBytes;
  return getStageCount(inputSize) * stageBytes + PANEL_OUTPUTS * OUTPUT_TRANSFORM_BYTES;
}
