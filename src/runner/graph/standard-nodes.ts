// Standard ONNX operators that every provider implements, and that compute each row independently of the others.
import type { Norm } from '../../model/model-spec.ts';
import type { FloatType } from '../../model/weights/stored-tensor.ts';
import type { Graph } from './onnx/graph.ts';
import { addFloatConstant, addNormConstants } from './weight-constants.ts';

/** An int64 vector in host memory, for an operand such as a shape. */
export function addIntegers(graph: Graph, ...values: number[]): string {
  return graph.addNode('Constant', [], { attributes: { value_ints: values } });
}

/** On a GPU, a row's bits depend on the row count. */
export function addStandardNorm(graph: Graph, type: FloatType, input: string, norm: Norm): string {
  const operator = norm.kind === 'rms' ? 'SimplifiedLayerNormalization' : 'LayerNormalization';
  const attributes = { axis: -1, epsilon: { float: norm.epsilon }, stash_type: 1 };
  return graph.addNode(operator, [input, ...addNormConstants(graph, type, norm)], { attributes });
}

/** Adds no node if `scale` is 1, unless the result must have the name `output`. */
export function addScale(graph: Graph, type: FloatType, input: string, scale = 1, output?: string): string {
  if (scale === 1 && !output) return input;
  return graph.addNode('Mul', [input, addFloatConstant(graph, type, [1], () => Float32Array.of(scale))], {
    outputs: output ? [output] : undefined,
  });
}

export function addColumnSlice(graph: Graph, input: string, startColumn: number, endColumn: number): string {
  return graph.addNode('Slice', [input, ...[startColumn, endColumn, 1].map((value) => addIntegers(graph, value))]);
}

/** Regroups the elements of `input` into rows of `columnCount`. */
export function addReshape(graph: Graph, input: string, columnCount: number): string {
  return graph.addNode('Reshape', [input, addIntegers(graph, -1, columnCount)]);
}
