import {
  type DecoderLayer,
  type HyperConnection,
  listLayers,
  type ModelSpec,
  type Norm,
} from '../../model/model-spec.ts';
import { type CacheLayout, createCacheLayout, type KvPlacement, type StatePlacement } from '../cache-layout.ts';
import type { GraphBackend } from './graph-backend.ts';
import { ResidualStreams } from './hyper-connections.ts';
import { LayerBuilder } from './layer-builder.ts';
import { addMtpCacheWrite, buildDraftGraph, type DraftGraph } from './mtp-graph.ts';
import { Graph } from './onnx/graph.ts';
import { addPerLayerEmbeddings } from './per-layer-embeddings.ts';
import { addSublayerOutput } from './residual-branch.ts';
import { withSplitLinear } from './split-linear.ts';
import { addColumnSlice } from './standard-nodes.ts';
import type { StepInputName } from './step-inputs.ts';
import { addWeightConstant } from './weight-constants.ts';

export const LOGITS = 'logits';

/** The graph outputs that the sampler reads. Their names are fields of `HostLogits`. */
export function describeTopKOutputs(candidateCount: number) {
  return [
    { name: 'candidateIds', type: 'i32', shape: ['logitsRowCount', candidateCount] },
    { name: 'candidateLogits', type: 'f32', shape: ['logitsRowCount', candidateCount] },
    { name: 'sumExp', type: 'f32', shape: ['logitsRowCount', 1] },
    { name: 'temperatureScaledSumExp', type: 'f32', shape: ['logitsRowCount', 1] },
  ] as const;
}

export interface DecoderGraph {
  readonly graph: Graph;
  /** The step inputs that this graph reads. */
  readonly stepInputs: readonly StepInputName[];
  /** The names of the pool's tensors, by `CacheLocation.tensorIndex`. */
  readonly caches: readonly string[];
  readonly cacheLayout: CacheLayout;
  /** Present if the model has an MTP head. */
  readonly draftGraph?: DraftGraph;
}

/** The constants of both graphs, in load order. */
export function listConstants({ graph, draftGraph }: Pick<DecoderGraph, 'graph' | 'draftGraph'>) {
  return [...graph.constants, ...(draftGraph?.graph.constants ?? [])];
}

export function buildDecoderGraph(spec: ModelSpec, backend: GraphBackend): DecoderGraph {
  return new DecoderGraphBuilder(spec, withSplitLinear(backend)).build();
}

/** The last layer's result. */
interface LayersOutput {
  /** For the logits rows. */
  readonly lmHeadInput: string;
  /** What the LM head must still apply to its input. */
  readonly norm?: Norm;
  /** For every token. Present if the model has an MTP head. */
  readonly hiddenStates?: string;
}

class DecoderGraphBuilder {
  private readonly spec: ModelSpec;
  private readonly backend: GraphBackend;
  private readonly graph = new Graph();
  private readonly builder: LayerBuilder;
  /**
   * The index of the last layer whose mixer runs on every token. The rest of the graph runs on the logits rows. It is
   * past the last layer if an MTP head needs every token's hidden state.
   */
  private readonly lastAllTokensLayer: number;

  constructor(spec: ModelSpec, backend: GraphBackend) {
    this.spec = spec;
    this.backend = backend;
    const cacheLayout = createCacheLayout(spec, backend.kvFormat, backend.gatedDeltaNet?.getStateUnits);
    const { tensorCount, type, pageShape } = cacheLayout.pool;
    const caches = Array.from({ length: tensorCount }, (_, index) =>
      this.graph.addInput({ name: `cache.${index}`, type, shape: ['pageCount', ...pageShape] }),
    );
    this.builder = new LayerBuilder(this.graph, { spec, backend, cacheLayout, caches, ropeTables: new Map() });
    this.lastAllTokensLayer = listLayers(spec).findLastIndex(
      ({ mixer }) => !backend.supportsQueryIndices || mixer.kind !== 'attention' || mixer.kvSourceLayer === undefined,
    );
  }

  build(): DecoderGraph {
    const { spec, graph, backend, builder } = this;
    const embeddings = builder.addEmbeddings(builder.getStepInput('tokens'));
    const { lmHeadInput, norm, hiddenStates } = spec.finalConnection
      ? this.addHyperConnectedLayers(embeddings, spec.finalConnection)
      : this.describeOutput(this.addLayers(embeddings));
    const output = graph.addOutput({ name: LOGITS, type: 'f32', shape: ['logitsRowCount', spec.vocabularySize] });
    const { lmHead: weight, logitsScale: scale, logitsSoftCap: softCap } = spec;
    graph.shareConstants('lmHead', () =>
      backend.addLinear(graph, lmHeadInput, {
        norm,
        projections: [{ weight }],
        scale,
        softCap,
        output,
        isLmHead: true,
      }),
    );
    backend.addTopK?.(graph, output, builder.getStepInput('temperatures'));
    if (hiddenStates) addMtpCacheWrite(builder, embeddings, hiddenStates);
    const { caches, cacheLayout } = builder.context;
    const draftGraph = spec.mtpHead && buildDraftGraph(builder);
    return { graph, stepInputs: [...builder.stepInputs], caches, cacheLayout, draftGraph };
  }

  private readonly gatherLogitsRows = (value: string): string =>
    this.graph.addNode('Gather', [value, this.builder.getStepInput('logitsIndices')]);

  /** The LM head's norm takes the same operator with and without an MTP head, so that the logits are the same. */
  private describeOutput(lastLayerOutput: string): LayersOutput {
    const { finalNorm: norm, mtpHead } = this.spec;
    if (!mtpHead) return { lmHeadInput: lastLayerOutput, norm };
    const hiddenStates = this.builder.addNorm(lastLayerOutput, norm!);
    return this.backend.normalizeInput
      ? { lmHeadInput: this.gatherLogitsRows(hiddenStates), hiddenStates }
      : { lmHeadInput: this.gatherLogitsRows(lastLayerOutput), norm, hiddenStates };
  }

  /** Returns the last layer's output. */
  private addLayers(embeddings: string): string {
    const { graph, backend, gatherLogitsRows } = this;
    const { layers, perLayerEmbedding } = this.spec;
    let hiddenStates = embeddings;
    let perLayerEmbeddings =
      perLayerEmbedding &&
      addPerLayerEmbeddings(graph, backend, perLayerEmbedding, embeddings, this.builder.getStepInput('tokens'));
    for (const [index, { mixer, feedForward, residualScale: scale, perLayerInput, outputScale }] of layers.entries()) {
      let mixerOutput = this.addMixer(mixer, index, hiddenStates);
      if (index === this.lastAllTokensLayer) {
        [mixerOutput, hiddenStates] = [gatherLogitsRows(mixerOutput), gatherLogitsRows(hiddenStates)];
        perLayerEmbeddings &&= gatherLogitsRows(perLayerEmbeddings);
      }
      hiddenStates = addSublayerOutput(graph, backend, mixerOutput, mixer, { scale, residual: hiddenStates });
      hiddenStates = this.builder.addFeedForward(feedForward, hiddenStates, { scale, residual: hiddenStates });
      if (perLayerInput) {
        const { size } = perLayerEmbedding!;
        const gated = backend.addLinear(graph, hiddenStates, {
          projections: [perLayerInput.gate],
          activation: perLayerInput.activation,
          multiplier: addColumnSlice(graph, perLayerEmbeddings!, index * size, (index + 1) * size),
        });
        hiddenStates = addSublayerOutput(graph, backend, gated, perLayerInput, { residual: hiddenStates });
      }
      if (outputScale) {
        hiddenStates = graph.addNode('Mul', [
          hiddenStates,
          addWeightConstant(graph, backend.activationType, outputScale),
        ]);
      }
    }
    return hiddenStates;
  }

  private addHyperConnectedLayers(embeddings: string, finalConnection: HyperConnection): LayersOutput {
    const { graph, backend, gatherLogitsRows } = this;
    const shape = { streamCount: finalConnection.streamCount, hiddenSize: this.spec.hiddenSize };
    const streams = new ResidualStreams(graph, backend, shape, embeddings);
    for (const [index, { mixer, feedForward, connections, ngramEmbedding }] of this.spec.layers.entries()) {
      if (ngramEmbedding) {
        const state = this.builder.describeState(this.builder.context.cacheLayout.placements[index] as StatePlacement);
        streams.injectNgramEmbedding({ ...state, placement: state.placement.ngram!, embedding: ngramEmbedding });
      }
      let mixerOutput = this.addMixer(mixer, index, streams.read(connections!.mixer));
      if (index === this.lastAllTokensLayer) {
        mixerOutput = gatherLogitsRows(mixerOutput);
        streams.selectRows(gatherLogitsRows);
      }
      streams.write(addSublayerOutput(graph, backend, mixerOutput, mixer, {}));
      streams.write(this.builder.addFeedForward(feedForward, streams.read(connections!.feedForward), {}));
    }
    const lmHeadInput = streams.read(finalConnection);
    if (!this.spec.mtpHead) return { lmHeadInput };
    return { lmHeadInput: gatherLogitsRows(lmHeadInput), hiddenStates: streams.value };
  }

  /** Returns the input of the mixer's output projection. */
  private addMixer(mixer: DecoderLayer['mixer'], layerIndex: number, hiddenStates: string): string {
    const { builder } = this;
    const placement = builder.context.cacheLayout.placements[layerIndex];
    if (mixer.kind !== 'attention') return builder.addGatedDeltaNet(mixer, hiddenStates, placement as StatePlacement);
    return builder.addAttention(mixer, builder.addQkv(mixer, hiddenStates), {
      placement: placement as KvPlacement,
      queryIndices: layerIndex > this.lastAllTokensLayer ? builder.getStepInput('logitsIndices') : undefined,
    });
  }
}
