import type { ConfigReader } from '../config-reader.ts';
import type { Moe } from '../model-spec.ts';
import type { ModelArchitecture } from './architecture.ts';
import { readExpertCounts, readExperts } from './experts.ts';
import { createLlamaSpec } from './llama-base.ts';
import { type LlamaLayerReader, readAttentionBiases } from './llama-layer.ts';

const DEFAULT_ROPE_PARAMETERS = {
  rope_type: 'yarn',
  factor: 32,
  truncate: false,
  original_max_position_embeddings: 4096,
};

export const gptOss: ModelArchitecture = {
  name: 'gpt_oss',
  modelTypes: ['gpt_oss'],
  defaults: {
    vocab_size: 201_088,
    hidden_size: 2880,
    intermediate_size: 2880,
    num_hidden_layers: 36,
    num_attention_heads: 64,
    num_key_value_heads: 8,
    head_dim: 64,
    attention_bias: true,
    sliding_window: 128,
    max_position_embeddings: 131_072,
    rms_norm_eps: 1e-5,
    rope_theta: 150_000,
    num_local_experts: 128,
    num_experts_per_tok: 4,
    swiglu_alpha: 1.702,
    swiglu_limit: 7,
  },
  createSpec({ config: givenConfig, ...checkpoint }) {
    const hasRopeParameters = givenConfig.has('rope_parameters') || givenConfig.has('rope_scaling');
    const config = givenConfig.withOverrides(hasRopeParameters ? {} : { rope_parameters: DEFAULT_ROPE_PARAMETERS });
    return createLlamaSpec(
      { ...checkpoint, config },
      {
        biases: readAttentionBiases(config),
        isSlidingWindowLayer: (layerIndex) => layerIndex % 2 === 0,
        readLayer: (layer) => ({
          mixer: layer.readAttention({ sinks: layer.weights.readTensor('self_attn.sinks', [layer.layout.headCount]) }),
          feedForward: readMoe(config, layer),
        }),
      },
    );
  },
};

function readMoe(config: ConfigReader, layer: LlamaLayerReader): Moe {
  const { hiddenSize } = layer;
  const weights = layer.weights.getSubmodule('mlp');
  const countKey = config.has('num_experts') ? 'num_experts' : 'num_local_experts';
  const { expertCount, expertsPerToken } = readExpertCounts(config, countKey);
  const intermediateSize = config.getPositiveInteger('intermediate_size');
  return {
    kind: 'moe',
    inputNorm: layer.readFeedForwardInputNorm(),
    router: {
      projection: weights.readProjection('router', expertCount, hiddenSize, true),
      expertsPerToken,
      normalizesSelected: true,
    },
    experts: readExperts(weights, { expertCount, hiddenSize, intermediateSize, isGptOss: true }),
    activation: { alpha: config.getPositiveNumber('swiglu_alpha'), limit: config.getPositiveNumber('swiglu_limit') },
  };
}
