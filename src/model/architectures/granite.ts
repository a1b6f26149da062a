import type { ConfigReader } from '../config-reader.ts';
import type { Moe } from '../model-spec.ts';
import { type Checkpoint, type ModelArchitecture, readActivation } from './architecture.ts';
import { readExpertCounts, readExperts } from './experts.ts';
import { llama } from './llama.ts';
import { createLlamaSpec, type FeedForwardReader } from './llama-base.ts';
import { type LlamaLayerReader, readLlamaBiases } from './llama-layer.ts';

/** Llama with four scalar multipliers. */
export const granite: ModelArchitecture = {
  name: 'granite',
  modelTypes: ['granite'],
  defaults: llama.defaults,
  createSpec: (checkpoint) => createGraniteSpec(checkpoint, (layer) => layer.readMlp()),
};

export const graniteMoe: ModelArchitecture = {
  name: 'granitemoe',
  modelTypes: ['granitemoe'],
  defaults: { ...llama.defaults, num_local_experts: 8, num_experts_per_tok: 2 },
  createSpec: (checkpoint) => createGraniteSpec(checkpoint, (layer) => readMoe(checkpoint.config, layer)),
};

function createGraniteSpec(checkpoint: Checkpoint, readFeedForward: FeedForwardReader) {
  const { config } = checkpoint;
  const residualScale = config.getPositiveNumber('residual_multiplier', 1);
  const spec = createLlamaSpec(checkpoint, {
    biases: readLlamaBiases(config),
    attentionScale: config.getPositiveNumber('attention_multiplier', 1),
    readLayer: (layer) => ({ mixer: layer.readAttention(), feedForward: readFeedForward(layer), residualScale }),
  });
  return {
    ...spec,
    embeddingScale: config.getPositiveNumber('embedding_multiplier', 1),
    logitsScale: 1 / config.getPositiveNumber('logits_scaling', 1),
  };
}

function readMoe(config: ConfigReader, layer: LlamaLayerReader): Moe {
  const { hiddenSize } = layer;
  const weights = layer.weights.getSubmodule('block_sparse_moe');
  const { expertCount, expertsPerToken } = readExpertCounts(config, 'num_local_experts');
  // The first is the name in transformers' modules, and the second the name in the published files.
  const routerName = weights.hasTensor('router.weight') ? 'router' : 'router.layer';
  return {
    kind: 'moe',
    inputNorm: layer.readFeedForwardInputNorm(),
    router: {
      projection: weights.readProjection(routerName, expertCount, hiddenSize),
      expertsPerToken,
      normalizesSelected: true,
    },
    experts: readExperts(weights, {
      expertCount,
      hiddenSize,
      intermediateSize: config.getPositiveInteger('intermediate_size'),
      stackedNames: ['input_linear.weight', 'output_linear.weight'],
    }),
    activation: readActivation(config, 'hidden_act'),
  };
}
