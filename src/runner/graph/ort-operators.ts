import type { Activation } from '../../model/model-spec.ts';
import { describeTopKOutputs } from './decoder-graph.ts';
import type { GpuOperators } from './graph-backend.ts';
import { type DataType, ONNX_DATA_TYPES } from './onnx/data-types.ts';
import type { Graph, NodeOptions } from './onnx/graph.ts';
import { addIntegers, addScale, addStandardNorm } from './standard-nodes.ts';
import { addNormConstants } from './weight-constants.ts';

/** Options for a node in ONNX Runtime's contrib domain. */
export function createContribOptions(attributes?: NodeOptions['attributes'], outputs?: readonly string[]): NodeOptions {
  return { domain: 'com.microsoft', attributes, outputs };
}

export function addCast(graph: Graph, input: string, type: DataType, output?: string): string {
  const outputs = output ? [output] : undefined;
  return graph.addNode('Cast', [input], { attributes: { to: ONNX_DATA_TYPES[type] }, outputs });
}

function addActivation(graph: Graph, input: string, activation: Activation): string {
  if (activation === 'gelu-tanh') return graph.addNode('FastGelu', [input], createContribOptions());
  // QuickGelu is x * sigmoid(alpha * x), which is SiLU when alpha is 1.
  return graph.addNode('QuickGelu', [input], createContribOptions({ alpha: { float: 1 } }));
}

/** `GpuOperators` built from ONNX Runtime's own operators. */
export const ORT_OPERATORS: GpuOperators = {
  addNorm(graph, type, input, norm, residual) {
    if (!residual) return addStandardNorm(graph, type, input, norm);
    const operator = norm.kind === 'rms' ? 'SkipSimplifiedLayerNormalization' : 'SkipLayerNormalization';
    const outputs = [`${residual.sum}.normed`, '', '', residual.sum];
    const options = createContribOptions({ epsilon: { float: norm.epsilon } }, outputs);
    return graph.addNode(operator, [input, residual.input, ...addNormConstants(graph, type, norm)], options);
  },

  /**
   * The gate has its own GEMM. No operator applies a gated activation to the two halves of one tensor, and a Split
   * would cost the launch that a merged GEMM saves, and also copy the model's widest activations.
   */
  addGatedActivation(graph, { projections, gate, activation }, addProjection) {
    const projected = addProjection(gate ? [gate] : projections);
    const value = activation ? addActivation(graph, projected, activation) : projected;
    return gate ? graph.addNode('Mul', [value, addProjection(projections)]) : value;
  },

  addLogits(graph, input, output, { scale = 1, softCap }) {
    if (scale === 1 && !softCap) return addCast(graph, input, 'f32', output);
    const logits = addCast(graph, input, 'f32');
    if (!softCap) return addScale(graph, 'f32', logits, scale, output);
    const capped = graph.addNode('Tanh', [addScale(graph, 'f32', logits, scale / softCap)]);
    return addScale(graph, 'f32', capped, softCap, output);
  },
};

/** Exp and ReduceSum use the whole GPU, whereas Softmax would use one thread block per row. */
export function addTopK(graph: Graph, logits: string, temperatures: string, candidateCount: number): void {
  const outputs = describeTopKOutputs(candidateCount).map((output) => graph.addOutput(output));
  const [ids, topLogits, sumExp, temperatureScaledSumExp] = outputs;
  const [zero, one] = [addIntegers(graph, 0), addIntegers(graph, 1)];
  graph.addNode('TopK', [logits, addIntegers(graph, candidateCount)], { outputs: [topLogits!, 'candidateIdsInt64'] });
  addCast(graph, 'candidateIdsInt64', 'i32', ids);
  const shiftedLogits = graph.addNode('Sub', [logits, graph.addNode('Slice', [topLogits, zero, one, one])]);
  const addSumExp = (input: string, output: string) =>
    graph.addNode('ReduceSum', [graph.addNode('Exp', [input]), one], { outputs: [output] });
  addSumExp(shiftedLogits, sumExp!);
  addSumExp(graph.addNode('Div', [shiftedLogits, temperatures]), temperatureScaledSumExp!);
}
