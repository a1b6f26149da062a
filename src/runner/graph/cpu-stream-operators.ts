import { getTableTypeIndex } from '../../model/ngram-spec.ts';
import { describeCpuState } from './cpu-gated-delta-net.ts';
import type { StreamOperators, StreamShape } from './hyper-connections.ts';
import type { NgramLayer, NgramOperators } from './ngram-embedding.ts';
import type { NodeOptions } from './onnx/graph.ts';

export type NodeOptionsFactory = (attributes: NodeOptions['attributes'], outputs?: readonly string[]) => NodeOptions;

const describeShape = ({ streamCount, hiddenSize }: StreamShape) => ({
  stream_count: streamCount,
  hidden_size: hiddenSize,
});

export function createCpuStreamOperators(createNodeOptions: NodeOptionsFactory): StreamOperators {
  return {
    addUpdate(graph, update) {
      const attributes = { ...describeShape(update), epsilon: { float: update.epsilon } };
      graph.addNode('UpdateStreams', update.inputs, createNodeOptions(attributes, update.outputs));
    },
    addMix: (graph, shape, normalized, gateLogits) =>
      graph.addNode('MixStreams', [normalized, gateLogits], createNodeOptions(describeShape(shape))),
  };
}

export function createCpuNgramOperators(createNodeOptions: NodeOptionsFactory): NgramOperators {
  const describeNode = (layer: NgramLayer) => {
    const { ngramSize, convolutionSize, headsPerNgram, eosTokenId, table, keyNorm } = layer.embedding;
    const state = describeCpuState(layer);
    const options = createNodeOptions({
      ...describeShape(layer),
      ...state.attributes,
      unit_size: layer.placement.unitBytes / Float32Array.BYTES_PER_ELEMENT,
      ngram_size: ngramSize,
      conv_kernel_size: convolutionSize,
      heads_per_ngram: headsPerNgram,
      head_size: table.columnCount,
      eos_token_id: eosTokenId,
      table_type: getTableTypeIndex(table.type),
      scale: { float: table.scale },
      epsilon: { float: keyNorm.epsilon },
    });
    return { stateInputs: state.inputs, options };
  };
  return {
    addLookup(graph, layer, inputs) {
      const { stateInputs, options } = describeNode(layer);
      return graph.addNode('LookUpNgrams', [layer.getStepInput('tokens'), ...stateInputs, ...inputs], options);
    },
    addInjection(graph, layer, { keysAndValues, streams, queries, keyNormWeight, convolutionWeights }) {
      const { stateInputs, options } = describeNode(layer);
      const inputs = [keysAndValues, ...stateInputs, streams, queries, keyNormWeight, convolutionWeights];
      return graph.addNode('InjectNgrams', inputs, options);
    },
  };
}
