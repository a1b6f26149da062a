import { ACTIVATIONS } from '../../native/addon.ts';
import { type FusedKernels, filterKernels } from '../gpu/cuda/fused-kernels.ts';
import type { KernelLaunch, KernelScalars } from '../gpu/cuda/kernel-module.ts';
import { getNormLaunches, getNormScalars, supportsNormSize } from '../gpu/cuda/norm-launches.ts';
import { describeSoftCap, getGatedActivationLaunches, RowModule, VECTOR_WIDTH } from '../gpu/cuda/row-module.ts';
import type { GpuOperators } from './graph-backend.ts';
import type { Graph } from './onnx/graph.ts';
import { ORT_OPERATORS } from './ort-operators.ts';
import { getProjectionSize } from './packed-weights.ts';
import { addNormConstants } from './weight-constants.ts';

interface FusedNode extends Omit<KernelScalars, 'rowCount' | 'columnCount'> {
  readonly launches: readonly KernelLaunch[];
  /** Another module's launches, from its `encodeLaunches`. They follow `launches`, with the same parameters. */
  readonly trailingLaunches?: readonly number[];
  readonly inputs: readonly (string | undefined)[];
  /** The width of each output. */
  readonly outputColumnCounts: readonly number[];
  /** If absent, the node has one output, in the activation dtype. */
  readonly graphOutputs?: {
    readonly operator: 'FusedF32' | `Fused${'Pair' | 'Streams'}${'Bf16' | 'F16'}`;
    readonly names: readonly string[];
  };
}

/** Adds a custom operator that launches kernels from native/cuda. */
export function addFusedNode(graph: Graph, kernels: FusedKernels, node: FusedNode): string {
  const { inputs, outputColumnCounts, intArgument = 0, floatArgument = 0, longArguments = [], graphOutputs } = node;
  const operator = graphOutputs?.operator ?? (kernels.module.spec.type === 'bf16' ? 'FusedBf16' : 'FusedF16');
  const launches = [...kernels.encodeLaunches(node.launches), ...(node.trailingLaunches ?? [])];
  const attributes = {
    launches,
    input_count: inputs.length,
    output_column_counts: outputColumnCounts,
    int_arguments: [intArgument, ...longArguments],
    float_argument: { float: floatArgument },
  };
  return graph.addNode(operator, inputs, { domain: 'ai.reprise', attributes, outputs: graphOutputs?.names });
}

/** `GpuOperators` built from the kernels in native/cuda. */
export function createFusedOperators(kernelSets: readonly FusedKernels[]): GpuOperators {
  const kernels = filterKernels(kernelSets, RowModule)[0]!;
  return {
    addNorm(graph, type, input, norm, residual) {
      const size = norm.weight.shape[0]!;
      if (!supportsNormSize(size)) return ORT_OPERATORS.addNorm(graph, type, input, norm, residual);
      const operator = type === 'bf16' ? 'FusedPairBf16' : 'FusedPairF16';
      return addFusedNode(graph, kernels, {
        launches: getNormLaunches(size, residual !== undefined),
        ...getNormScalars(norm),
        inputs: [input, residual?.input, ...addNormConstants(graph, type, norm)],
        outputColumnCounts: residual ? [size, size] : [size],
        graphOutputs: residual && { operator, names: [`${residual.sum}.normed`, residual.sum] },
      });
    },

    addGatedActivation(graph, layer, addProjection) {
      const { gate, projections, activation } = layer;
      const outputSize = gate ? getProjectionSize(gate).outputSize : 0;
      if (!gate || !activation || outputSize % VECTOR_WIDTH !== 0) {
        return ORT_OPERATORS.addGatedActivation(graph, layer, addProjection);
      }
      return addFusedNode(graph, kernels, {
        launches: getGatedActivationLaunches(outputSize),
        inputs: [addProjection([gate, ...projections])],
        outputColumnCounts: [outputSize],
        intArgument: ACTIVATIONS[activation],
      });
    },

    addLogits(graph, input, output, layer) {
      const { projections, scale = 1, softCap } = layer;
      if (!softCap) return ORT_OPERATORS.addLogits(graph, input, output, layer);
      const { outputSize } = getProjectionSize(projections[0]!);
      return addFusedNode(graph, kernels, {
        ...describeSoftCap(outputSize, scale, softCap),
        inputs: [input],
        outputColumnCounts: [outputSize],
        graphOutputs: { operator: 'FusedF32', names: [output] },
      });
    },
  };
}
