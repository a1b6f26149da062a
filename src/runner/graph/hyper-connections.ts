import { SetupError } from '../../common/errors.ts';
import type { HyperConnection, Norm } from '../../model/model-spec.ts';
import type { GraphBackend } from './graph-backend.ts';
import { addNgramEmbedding, type NgramLayer } from './ngram-embedding.ts';
import type { Graph } from './onnx/graph.ts';
import { addNormConstants, addWeightConstant } from './weight-constants.ts';

export interface StreamShape {
  readonly streamCount: number;
  readonly hiddenSize: number;
}

export interface StreamUpdate extends StreamShape {
  /**
   * `streams` has one stream's width before the first update. `normWeight` is f32. Stream `s` gains `branch * 2 *
   * sigmoid(branchLogits[s])`.
   */
  readonly inputs: readonly [
    streams: string,
    normWeight: string,
    injection?: string,
    branch?: string,
    branchLogits?: string,
  ];
  /** The layout of `injectionLogits` belongs to the backend. It has one row for each token. */
  readonly outputs: readonly [streams: string, normalized: string, injectionLogits: string];
  readonly epsilon: number;
}

/** A backend's operators on residual streams, which are `[rows, streamCount * hiddenSize]`. */
export interface StreamOperators {
  /** In one pass: adds a branch to the streams, normalizes each stream, and projects the result with `injection`. */
  addUpdate(graph: Graph, update: StreamUpdate): void;
  /** Returns the sum over the streams of `normalized * sigmoid(gateLogits)`. */
  addMix(graph: Graph, shape: StreamShape, normalized: string, gateLogits: string): string;
}

/** The residual streams while their graph is built. The next read adds a branch's result, which saves a pass. */
export class ResidualStreams {
  private readonly graph: Graph;
  private readonly backend: GraphBackend;
  private readonly operators: StreamOperators;
  private readonly shape: StreamShape;
  private streams: string;
  private injectionLogits?: string;
  private pendingBranch?: string;

  constructor(graph: Graph, backend: GraphBackend, shape: StreamShape, embeddings: string) {
    if (!backend.streamOperators) {
      throw new SetupError('This model has hyper-connections, which only the CPU and the fused CUDA kernels run.');
    }
    this.graph = graph;
    this.backend = backend;
    this.operators = backend.streamOperators;
    this.shape = shape;
    this.streams = embeddings;
  }

  /** The streams as the last read saw them. */
  get value(): string {
    return this.streams;
  }

  /** Returns `norm` of each stream. */
  normalize(norm: Norm): string {
    return this.update(norm, 1);
  }

  /** Returns a branch's input. */
  read({ norm, down, up, injection, streamCount }: HyperConnection): string {
    const { graph, backend } = this;
    const injectionWeights = injection && addWeightConstant(graph, backend.activationType, injection);
    // Every use of the normalized streams is linear up to a division by `streamCount`, so the norm's weight includes it.
    const normalized = this.update(norm, 1 / streamCount, injectionWeights);
    const lowRank = backend.addLinear(graph, normalized, { projections: [down], activation: 'silu' });
    const gateLogits = backend.addLinear(graph, lowRank, { projections: [up] });
    return this.operators.addMix(graph, this.shape, normalized, gateLogits);
  }

  /** Adds the result of the branch whose input was read last. */
  write(branch: string): void {
    this.pendingBranch = branch;
  }

  injectNgramEmbedding(layer: Omit<NgramLayer, keyof StreamShape>): void {
    const queries = this.normalize(layer.embedding.queryNorm);
    this.streams = addNgramEmbedding(this.graph, this.backend, { ...this.shape, ...layer }, this.streams, queries);
  }

  /** Keeps the rows that `gatherRows` selects. Call it between a read and its write. */
  selectRows(gatherRows: (value: string) => string): void {
    this.streams = gatherRows(this.streams);
    this.injectionLogits = gatherRows(this.injectionLogits!);
  }

  /** Returns `norm` of each stream, times `scale`. */
  private update(norm: Norm, scale: number, injection?: string): string {
    const { graph, pendingBranch } = this;
    const [normWeight] = addNormConstants(graph, 'f32', norm, scale);
    const outputs = [`${normWeight}.streams`, `${normWeight}.normed`, `${normWeight}.injectionLogits`] as const;
    const inputs = [this.streams, normWeight, injection, pendingBranch, pendingBranch && this.injectionLogits] as const;
    this.operators.addUpdate(graph, { ...this.shape, inputs, outputs, epsilon: norm.epsilon });
    [this.streams, , this.injectionLogits] = outputs;
    this.pendingBranch = undefined;
    return outputs[1];
  }
}
