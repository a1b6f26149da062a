// GEMMs on 16-bit weights, on a GPU.
import type { Projection } from '../../model/model-spec.ts';
import { type CublasPlan, type DenseGemmShape, encodeCublasShape } from '../gpu/cuda/cublas-gemm.ts';
import type { DenseGemmSelector } from '../gpu/self-test/dense-gemm-selector.ts';
import { addGemm } from './fused-gemm.ts';
import type { Graph } from './onnx/graph.ts';
import { getProjectionSize, getRowMajorWeight } from './packed-weights.ts';
import { addFloatConstant, addWeightConstant, readFloats, readRowBytes } from './weight-constants.ts';

export interface DenseProjection extends Pick<DenseGemmShape, 'type' | 'maxRowCount'> {
  /** Their outputs are concatenated. */
  readonly projections: readonly Projection[];
  /** A constant that already holds the weights, such as a tied embedding table. */
  readonly weights?: string;
}

/** The weights keep their stored layout. */
function addWeights(graph: Graph, projections: readonly Projection[], shape: DenseGemmShape): string {
  const { type, inputSize, outputSize } = shape;
  if (projections.length === 1) return addWeightConstant(graph, type, projections[0]!.weight);
  const transposed = projections.find((projection) => projection.transposed);
  if (transposed) throw new Error(`Cannot stack the transposed weight ${transposed.weight.name}`);
  return graph.addConstant(type, [outputSize, inputSize], (target) => {
    let offset = 0;
    for (const { weight } of projections) {
      const bytes = readRowBytes(type, weight);
      target.set(bytes, offset);
      offset += bytes.length;
    }
  });
}

function addBiases(graph: Graph, projections: readonly Projection[], { type, outputSize }: DenseGemmShape): string {
  return addFloatConstant(graph, type, [outputSize], () =>
    Float32Array.from(
      projections.flatMap((projection) => [
        ...(projection.bias ? readFloats(projection.bias) : Array(getProjectionSize(projection).outputSize).fill(0)),
      ]),
    ),
  );
}

function addCublasGemm(
  graph: Graph,
  inputs: readonly [input: string, weights: string, bias?: string],
  shape: DenseGemmShape,
  { ranges, skinnyLaunches }: CublasPlan,
): string {
  const attributes = {
    shape: encodeCublasShape(shape),
    max_row_counts: ranges.map(({ maxRowCount }) => maxRowCount),
    algorithms: ranges.flatMap(({ algorithm }) => algorithm),
    skinny_launches: skinnyLaunches,
  };
  const operator = shape.type === 'bf16' ? 'CublasGemmBf16' : 'CublasGemmF16';
  return graph.addNode(operator, inputs, { domain: 'ai.reprise', attributes, outputCount: 2 });
}

/** One GEMM for all the projections. It is the provider's, unless `selector` has a batch-invariant one. */
export function addDenseProjection(
  graph: Graph,
  selector: DenseGemmSelector | undefined,
  input: string,
  { type, maxRowCount, projections, weights }: DenseProjection,
): string {
  const shape = {
    type,
    inputSize: getProjectionSize(projections[0]!).inputSize,
    outputSize: projections.reduce((sum, projection) => sum + getProjectionSize(projection).outputSize, 0),
    isTransposed: projections[0]!.transposed ?? false,
    hasBias: projections.some(({ bias }) => bias),
    maxRowCount,
  };
  const gemm = selector?.selectGemm(shape);
  if (gemm && 'kernelSets' in gemm) {
    const rowMajor = projections.map((projection) => ({
      weight: getRowMajorWeight(projection),
      bias: projection.bias,
    }));
    return addGemm(graph, gemm.kernelSets, input, { matrices: [{ projections: rowMajor }] });
  }
  weights ??= addWeights(graph, projections, shape);
  const biases = shape.hasBias ? addBiases(graph, projections, shape) : undefined;
  if (gemm) return addCublasGemm(graph, [input, weights, biases], shape, gemm);
  const product = graph.addNode('Gemm', [input, weights], { attributes: { transB: shape.isTransposed ? 0 : 1 } });
  // Gemm's own bias input would cost a second GEMM, to broadcast it over the rows.
  return biases ? graph.addNode('Add', [product, biases]) : product;
}
