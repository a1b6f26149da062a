// An MTP head runs in two graphs. The decoder graph only writes its KV: slot `i` is for token `i` and the hidden state
// of position `i - 1`, so no slot depends on a later token, and the last hidden state is part of the recurrent state.
// The draft graph runs the whole head on one token of each sequence, before the decoder graph overwrites its slots.
import { getHiddenStateSize, type MtpHead } from '../../model/mtp-spec.ts';
import type { Weight } from '../../model/weights/quantized-weight.ts';
import type { FloatType } from '../../model/weights/stored-tensor.ts';
import type { RecurrentLayer } from './graph-backend.ts';
import { ResidualStreams } from './hyper-connections.ts';
import { LayerBuilder } from './layer-builder.ts';
import { Graph } from './onnx/graph.ts';
import { addSublayerOutput } from './residual-branch.ts';
import { addReshape, addScale } from './standard-nodes.ts';
import type { StepInputName } from './step-inputs.ts';

/** The decoder graph's `tokens`, over its whole capacity. A pass reads its input there, and writes its draft token. */
export const STEP_TOKENS = 'stepTokens';
/** The hidden states of the previous pass and of this one. They may share their memory. */
export const [PREVIOUS_HIDDEN_STATES, DRAFT_HIDDEN_STATES] = ['previousHiddenStates', 'draftHiddenStates'];

/**
 * Row `i` of the result is row `previousRows[i]` of `hiddenStates`. If that is -1, it is the hidden state in the
 * sequence's initial recurrent state. Afterwards row `i` of `hiddenStates` is stored in the state `stateTargets[i]`.
 */
export interface HiddenStateShift extends RecurrentLayer {
  readonly hiddenStates: string;
  readonly hiddenStateSize: number;
  /** False if every entry of `stateTargets` is -1. */
  readonly writesStates: boolean;
}

/** Writes each row's argmax to `stepTokens[tokenIndices[row] + 1]`, unless that entry of `tokenIndices` is -1. */
export interface DraftSelection {
  readonly inputs: readonly [logits: string, tokenIndices: string, stepTokens: string];
  /** Present if the logits are approximate. The best few are then computed again, with the decoder graph's LM head. */
  readonly rescoring?: { readonly lmHeadInput: string; readonly lmHead: Weight; readonly isTied: boolean };
}

export interface MtpOperators {
  addShift(graph: Graph, shift: HiddenStateShift): string;
  addDraftSelection(graph: Graph, selection: DraftSelection): void;
}

export interface DraftGraph {
  /** It also reads the decoder graph's pool, and some of its constants. */
  readonly graph: Graph;
  readonly stepInputs: readonly StepInputName[];
  readonly hiddenStateSize: number;
  readonly hiddenStateType: FloatType;
}

/** Adds the nodes that write the head's KV to the decoder graph. Both arguments have a row for each token. */
export function addMtpCacheWrite(builder: LayerBuilder, embeddings: string, hiddenStates: string): void {
  const { spec, cacheLayout } = builder.context;
  const { qkv } = addHeadInput(builder, embeddings, addShift(builder, hiddenStates, true));
  builder.addAttention(spec.mtpHead!.layer.mixer, qkv, { placement: cacheLayout.mtp!.kv, isCacheOnly: true });
}

export function buildDraftGraph({ graph: decoderGraph, context }: LayerBuilder): DraftGraph {
  const { spec, backend } = context;
  const head = spec.mtpHead!;
  const graph = new Graph(decoderGraph);
  const builder = new LayerBuilder(graph, context);
  const [type, hiddenStateSize] = [backend.activationType, getHiddenStateSize(head)];
  graph.addInput({ name: STEP_TOKENS, type: 'i32', shape: ['maxBatchTokens'] });
  graph.addInput({ name: PREVIOUS_HIDDEN_STATES, type, shape: ['maxRowCount', hiddenStateSize] });
  graph.addOutput({ name: DRAFT_HIDDEN_STATES, type, shape: ['tokenCount', hiddenStateSize] });

  const tokenIndices = builder.getStepInput('tokenIndices');
  const embeddings = builder.addEmbeddings(graph.addNode('Gather', [STEP_TOKENS, tokenIndices]));
  const { hiddenStates, lmHeadInput } = addHead(builder, embeddings, addShift(builder, PREVIOUS_HIDDEN_STATES, false));
  addScale(graph, type, hiddenStates, 1, DRAFT_HIDDEN_STATES);
  const addLogits = () =>
    backend.addLinear(graph, lmHeadInput, { projections: [{ weight: head.lmHead ?? spec.lmHead }], isLmHead: true });
  const logits = head.lmHead ? addLogits() : graph.shareConstants('lmHead', addLogits);
  backend.mtpOperators!.addDraftSelection(graph, {
    inputs: [logits, tokenIndices, STEP_TOKENS],
    rescoring: head.lmHead && { lmHeadInput, lmHead: spec.lmHead, isTied: spec.lmHead === spec.tokenEmbedding },
  });
  return { graph, stepInputs: [...builder.stepInputs], hiddenStateSize, hiddenStateType: type };
}

function addShift(builder: LayerBuilder, hiddenStates: string, writesStates: boolean): string {
  const { spec, backend, cacheLayout } = builder.context;
  const shift = { hiddenStates, hiddenStateSize: getHiddenStateSize(spec.mtpHead!), writesStates };
  return backend.mtpOperators!.addShift(builder.graph, { ...builder.describeState(cacheLayout.mtp!.state), ...shift });
}

function addHead(builder: LayerBuilder, embeddings: string, previousStates: string) {
  const { graph } = builder;
  const { spec, backend, cacheLayout } = builder.context;
  const { layer, finalNorm, finalConnection } = spec.mtpHead!;
  const { qkv, residual, streams } = addHeadInput(builder, embeddings, previousStates);
  const attention = builder.addAttention(layer.mixer, qkv, { placement: cacheLayout.mtp!.kv });
  const mixed = addSublayerOutput(graph, backend, attention, layer.mixer, { residual });
  if (!streams) {
    const output = builder.addFeedForward(layer.feedForward, mixed, { residual: mixed });
    const hiddenStates = builder.addNorm(output, finalNorm!);
    return { hiddenStates, lmHeadInput: hiddenStates };
  }
  streams.write(mixed);
  streams.write(builder.addFeedForward(layer.feedForward, streams.read(layer.connections!.feedForward), {}));
  const lmHeadInput = streams.read(finalConnection!);
  return { hiddenStates: streams.value, lmHeadInput };
}

/** Adds the head up to its attention's projections, which are too small a part of a step to be worth splitting. */
function addHeadInput(builder: LayerBuilder, embeddings: string, previousStates: string) {
  const { graph } = builder;
  const { spec, backend } = builder.context;
  const head = spec.mtpHead!;
  const { mixer, connections } = head.layer;
  return graph.shareConstants('headInput', () => {
    if (connections) {
      const streams = createInputStreams(builder, head, embeddings, previousStates);
      return { qkv: builder.addQkv(mixer, streams.read(connections.mixer)), streams };
    }
    const parts = [
      backend.addNorm(graph, embeddings, head.embeddingNorm),
      backend.addNorm(graph, previousStates, head.hiddenNorm),
    ];
    const input = graph.addNode('Concat', parts, { attributes: { axis: 1 } });
    const residual = backend.addLinear(graph, input, { projections: [head.input] });
    return { qkv: builder.addQkv(mixer, residual), residual };
  });
}

function createInputStreams(builder: LayerBuilder, head: MtpHead, embeddings: string, previousStates: string) {
  const { graph } = builder;
  const { spec, backend } = builder.context;
  const shape = { streamCount: head.finalConnection!.streamCount, hiddenSize: spec.hiddenSize };
  const normalized = new ResidualStreams(graph, backend, shape, previousStates).normalize(head.hiddenNorm);
  const streamRows = addReshape(graph, normalized, shape.hiddenSize);
  const projected = backend.addLinear(graph, streamRows, {
    projections: [head.input],
    rowsPerToken: shape.streamCount,
  });
  const embeddingLayer = { norm: head.embeddingNorm, projections: [head.embeddingProjection!] };
  const embeddingCopies = new Array(shape.streamCount).fill(backend.addLinear(graph, embeddings, embeddingLayer));
  const sum = graph.addNode('Add', [
    addReshape(graph, projected, getHiddenStateSize(head)),
    graph.addNode('Concat', embeddingCopies, { attributes: { axis: 1 } }),
  ]);
  return new ResidualStreams(graph, backend, shape, sum);
}
