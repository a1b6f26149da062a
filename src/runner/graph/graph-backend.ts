import type { Activation, Attention, GatedDeltaNet, Moe, Norm, Projection } from '../../model/model-spec.ts';
import type { FloatType, StoredTensor } from '../../model/weights/stored-tensor.ts';
import type { KvFormat, KvPlacement, StatePlacement, StateUnits } from '../cache-layout.ts';
import type { StreamOperators } from './hyper-connections.ts';
import type { MtpOperators } from './mtp-graph.ts';
import type { NgramOperators } from './ngram-embedding.ts';
import type { Graph } from './onnx/graph.ts';
import type { StepInputName } from './step-inputs.ts';

/**
 * `softCap(y * multiplier * scale) + residual`, where `y` is `activation(gate(x)) * projections(x)`, or without a gate
 * `activation(projections(x))`.
 */
export interface LinearLayer {
  /** Applied to the input to give `x`. */
  readonly norm?: Norm;
  /** Their outputs are concatenated. */
  readonly projections: readonly Projection[];
  readonly gate?: Projection;
  readonly activation?: Activation;
  /** A tensor with the result's shape. */
  readonly multiplier?: string;
  readonly scale?: number;
  /** Maps a value to `tanh(value / softCap) * softCap`. */
  readonly softCap?: number;
  readonly residual?: string;
  /** The result's name if it is a graph output, in which case it is f32. */
  readonly output?: string;
  /** These two bound the input's row count. An LM head has only the logits rows, and other layers default to 1 row per token. */
  readonly isLmHead?: boolean;
  readonly rowsPerToken?: number;
}

/** `routed * scale + residual`, with `routed` as in `Moe`. `norm` is the experts' input norm, and the router's default. */
export interface ExpertsLayer
  extends Pick<Moe, 'router' | 'experts' | 'activation'>,
    Pick<LinearLayer, 'norm' | 'scale' | 'residual'> {}

/** The tensor names and parameters of one layer's attention. */
export interface AttentionLayer
  extends Pick<Attention, 'headCount' | 'kvHeadCount' | 'headSize' | 'attentionScale' | 'slidingWindow' | 'indexer'> {
  /**
   * Each row has the queries, the keys and the values if `writesKv`, the output of `indexer.projection`, and the gate if
   * `hasOutputGate`.
   */
  readonly qkv: string;
  /** False if the layer reads the KV that an earlier layer wrote in the same step. */
  readonly writesKv: boolean;
  /** If true, the layer only writes its caches, and its output is undefined. */
  readonly isCacheOnly?: boolean;
  /** Whether the output is multiplied by the sigmoid of the gate. */
  readonly hasOutputGate: boolean;
  /** For each row of `qkv`, its token's index in the batch. Absent if every token has a row, as it has if `writesKv`. */
  readonly queryIndices?: string;
  /** The pool tensors that `placement.keys` and `placement.values` refer to. */
  readonly caches: readonly [keys: string, values: string];
  /** The bytes from one page of a pool tensor to the next. */
  readonly pageStride: number;
  /** With a `windowPageIndex` the layer reads `windowPages` and `windowRowOffsets`, and otherwise `pageTable`. */
  readonly placement: KvPlacement;
  /** The column count of `windowPages`. */
  readonly pagesPerBlock: number;
  /** `[maxModelLength, ropeTableWidth]` each. */
  readonly ropeTables: readonly [cosines?: string, sines?: string];
  /** Element `i < ropeTableWidth` of a head rotates with element `i + rotarySize / 2`. Both are 0 without RoPE. */
  readonly rotarySize: number;
  /** Less than `rotarySize / 2`, and then a multiple of 8, if the last frequencies are zero. */
  readonly ropeTableWidth: number;
  /** The weights of the per-head RMSNorms. */
  readonly headNormWeights: readonly [queries?: string, keys?: string, values?: string];
  readonly headNormEpsilon: number;
  /** `Attention.sinks`, in the activation type. */
  readonly sinks?: string;
  /** Returns the input's name, and adds it to the graph on first use. */
  getStepInput(name: StepInputName): string;
}

/** Where a layer's recurrent state is. */
export interface RecurrentLayer {
  /** The arena tensor. */
  readonly pool: string;
  readonly pageStride: number;
  readonly placement: StatePlacement;
  readonly pagesPerState: number;
  getStepInput(name: StepInputName): string;
}

/** One Gated DeltaNet layer, from its convolution to its gated norm. The backend adds the constants in `mixer`. */
export interface GatedDeltaNetLayer extends RecurrentLayer {
  readonly mixer: GatedDeltaNet;
  /** `[tokens, qkv | z | b | a]`: the output of `mixer.inputs`. */
  readonly input: string;
}

export interface GatedDeltaNetBackend {
  getStateUnits(mixer: GatedDeltaNet): StateUnits;
  /** Returns the output, `[tokens, valueHeadCount * valueHeadSize]`. */
  addNodes(graph: Graph, layer: GatedDeltaNetLayer): string;
}

/** Emits the device-specific nodes of the decoder graph. */
export interface GraphBackend {
  readonly activationType: FloatType;
  readonly kvFormat: KvFormat;
  /** Whether `addAttention` accepts `queryIndices`. Trailing layers that write no KV then run only on logits rows. */
  readonly supportsQueryIndices: boolean;
  /** Absent if the backend cannot run recurrent layers. */
  readonly gatedDeltaNet?: GatedDeltaNetBackend;
  /** Absent if the backend cannot run hyper-connections. */
  readonly streamOperators?: StreamOperators;
  /** Present if `streamOperators` is and the model has n-gram embeddings. */
  readonly ngramOperators?: NgramOperators;
  /** Present if `gatedDeltaNet` is and the model has an MTP head. */
  readonly mtpOperators?: MtpOperators;
  /** Gathers the rows `indices` of `table`, in `activationType`. */
  addEmbedding(graph: Graph, table: StoredTensor, indices: string): string;
  addNorm(graph: Graph, input: string, norm: Norm): string;
  addLinear(graph: Graph, input: string, layer: LinearLayer): string;
  /** Returns `x` of a `LinearLayer`, bitwise. Absent if `addLinear` computes it inside its GEMM's operator. */
  normalizeInput?(graph: Graph, input: string, norm: Norm): string;
  /** Absent if the backend cannot run experts. A row's result must not depend on the other rows, bitwise. */
  addExperts?(graph: Graph, input: string, layer: ExpertsLayer): string;
  /** Returns the output, `[rows, headCount * headSize]`. */
  addAttention(graph: Graph, layer: AttentionLayer): string;
  /** Adds the outputs that the host sampler reads. Absent if the device samples. */
  addTopK?(graph: Graph, logits: string, temperatures: string): void;
}

export interface NormResidual {
  readonly input: string;
  readonly sum: string;
}

/** The GPU operators, other than attention, that have both an ONNX Runtime and a fused implementation. */
export interface GpuOperators
  extends Pick<GraphBackend, 'gatedDeltaNet' | 'streamOperators' | 'ngramOperators' | 'mtpOperators' | 'addTopK'> {
  /** Returns `norm` of `input`, or with `residual`, of the sum of both, which becomes the tensor `residual.sum`. */
  addNorm(graph: Graph, type: FloatType, input: string, norm: Norm, residual?: NormResidual): string;
  /** Adds `layer` up to its activation, without its norm. `addProjection` adds one GEMM of the layer's input. */
  addGatedActivation(
    graph: Graph,
    layer: LinearLayer,
    addProjection: (projections: readonly Projection[]) => string,
  ): string;
  /** Converts `input` to f32 as the graph output `output`, and applies the layer's `scale` and `softCap`. */
  addLogits(graph: Graph, input: string, output: string, layer: LinearLayer): string;
}
