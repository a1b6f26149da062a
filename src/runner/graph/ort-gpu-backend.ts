import type { Norm, Projection } from '../../model/model-spec.ts';
import { isQuantized, type Weight } from '../../model/weights/quantized-weight.ts';
import type { StoredTensor } from '../../model/weights/stored-tensor.ts';
import type { AttentionBackend } from '../attention/attention-backend.ts';
import type { FusedKernels } from '../gpu/cuda/fused-kernels.ts';
import { createGpuKvFormat } from '../gpu/kv-format.ts';
import type { DenseGemmSelector } from '../gpu/self-test/dense-gemm-selector.ts';
import type { RunnerLimits } from '../runner.ts';
import { addDenseProjection } from './dense-projection.ts';
import { addFusedExperts } from './fused-experts.ts';
import { addGemm } from './fused-gemm.ts';
import type { AttentionLayer, ExpertsLayer, GpuOperators, GraphBackend, LinearLayer } from './graph-backend.ts';
import type { Graph } from './onnx/graph.ts';
import { addScale } from './standard-nodes.ts';
import { addWeightConstant } from './weight-constants.ts';

export interface GemmOptions extends Pick<RunnerLimits, 'maxBatchTokens' | 'maxLogitsRows'> {
  /** The kernels for quantized weights and experts. Empty if the model has neither. */
  readonly weightKernels: readonly FusedKernels[];
  /** Absent if the provider's Gemm multiplies the 16-bit weights. */
  readonly denseGemmSelector?: DenseGemmSelector;
}

/** The 16-bit graph for CUDA and WebGPU. An instance belongs to one graph. */
export class OrtGpuBackend implements GraphBackend {
  readonly activationType: 'bf16' | 'f16';
  readonly kvFormat: GraphBackend['kvFormat'];
  readonly supportsQueryIndices: boolean;
  readonly gatedDeltaNet: GraphBackend['gatedDeltaNet'];
  readonly streamOperators: GraphBackend['streamOperators'];
  readonly mtpOperators: GraphBackend['mtpOperators'];
  readonly ngramOperators: GraphBackend['ngramOperators'];
  readonly addTopK: GraphBackend['addTopK'];
  private readonly attention: AttentionBackend;
  private readonly operators: GpuOperators;
  private readonly gemmOptions: GemmOptions;
  /** Lets a tied LM head reuse the embedding table's constant. */
  private readonly embeddingTables = new Map<Weight, string>();
  /** A mixture of experts applies one norm to one input for several layers. */
  private readonly normOutputs = new Map<Norm, Map<string, string>>();

  constructor(
    activationType: 'bf16' | 'f16',
    attention: AttentionBackend,
    operators: GpuOperators,
    gemmOptions: GemmOptions,
  ) {
    this.activationType = activationType;
    this.kvFormat = createGpuKvFormat(attention, activationType);
    this.supportsQueryIndices = attention.supportsQueryIndices;
    this.addTopK = operators.addTopK;
    this.attention = attention;
    this.operators = operators;
    this.gemmOptions = gemmOptions;
    this.gatedDeltaNet = operators.gatedDeltaNet;
    this.streamOperators = operators.streamOperators;
    this.mtpOperators = operators.mtpOperators;
    this.ngramOperators = operators.ngramOperators;
  }

  addEmbedding(graph: Graph, table: StoredTensor, indices: string): string {
    this.embeddingTables.set(table, addWeightConstant(graph, this.activationType, table));
    return graph.addNode('Gather', [this.embeddingTables.get(table), indices]);
  }

  addNorm(graph: Graph, input: string, norm: Norm): string {
    return this.operators.addNorm(graph, this.activationType, input, norm);
  }

  addLinear(graph: Graph, input: string, layer: LinearLayer): string {
    const { norm, projections, gate, activation, multiplier, scale, residual, output } = layer;
    const { weightKernels, maxBatchTokens, maxLogitsRows } = this.gemmOptions;
    const maxRowCount = layer.isLmHead ? maxLogitsRows : maxBatchTokens * (layer.rowsPerToken ?? 1);
    const normalized = this.normalizeInput(graph, input, norm);
    const addProjection = (stacked: readonly Projection[]) =>
      this.addProjection(graph, normalized, stacked, maxRowCount);
    let value =
      gate && activation && isQuantized(gate.weight)
        ? addGemm(graph, weightKernels, normalized, { matrices: [{ projections, gate }], activation })
        : this.operators.addGatedActivation(graph, layer, addProjection);
    if (multiplier) value = graph.addNode('Mul', [value, multiplier]);
    if (output) return this.operators.addLogits(graph, value, output, layer);
    value = addScale(graph, this.activationType, value, scale);
    return residual ? graph.addNode('Add', [value, residual]) : value;
  }

  addExperts(graph: Graph, input: string, layer: ExpertsLayer): string {
    const expertInput = this.normalizeInput(graph, input, layer.norm);
    const routerInput = this.normalizeInput(graph, input, layer.router.norm ?? layer.norm);
    return addFusedExperts(graph, this.gemmOptions.weightKernels, { expertInput, routerInput }, layer);
  }

  addAttention(graph: Graph, layer: AttentionLayer): string {
    return this.attention.addNodes(graph, layer);
  }

  normalizeInput(graph: Graph, input: string, norm: Norm | undefined): string {
    if (!norm) return input;
    const outputs = this.normOutputs.getOrInsert(norm, new Map());
    return outputs.getOrInsertComputed(input, () => this.addSkipNorm(graph, input, norm));
  }

  /** Adds `norm`, fused with the residual Add that produces `input` if that is the last node. */
  private addSkipNorm(graph: Graph, input: string, norm: Norm): string {
    const [branch, residual] = graph.popNode('Add', input)?.inputs ?? [];
    if (!branch) return this.addNorm(graph, input, norm);
    return this.operators.addNorm(graph, this.activationType, branch, norm, { input: residual!, sum: input });
  }

  /** One GEMM for all of `projections`. */
  private addProjection(graph: Graph, input: string, projections: readonly Projection[], maxRowCount: number): string {
    const { weightKernels, denseGemmSelector } = this.gemmOptions;
    const { weight } = projections[0]!;
    if (isQuantized(weight)) return addGemm(graph, weightKernels, input, { matrices: [{ projections }] });
    const weights = projections.length === 1 ? this.embeddingTables.get(weight) : undefined;
    const layer = { type: this.activationType, maxRowCount, projections, weights };
    return addDenseProjection(graph, denseGemmSelector, input, layer);
  }
}
