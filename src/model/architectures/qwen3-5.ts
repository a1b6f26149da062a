import type { ConfigReader } from '../config-reader.ts';
import type { Attention, GatedDeltaNet } from '../model-spec.ts';
import { type Checkpoint, divideExactly, type ModelArchitecture } from './architecture.ts';
import { createLlamaSpec, type FeedForwardReader, LLAMA_BASE_DEFAULTS, readLayerTypes } from './llama-base.ts';
import { type LlamaLayerReader, readAttentionBiases } from './llama-layer.ts';
import { readQwenMoe } from './qwen-moe.ts';
import { readMtpHead } from './qwen-mtp.ts';
import { selectOutputs } from './weight-reader.ts';

const SILU_NAMES = ['silu', 'swish'];

/** Qwen3.5, 3.6 and 3.8. Their multimodal RoPE (`mrope_section`) equals plain RoPE for text. */
export const qwen3_5: ModelArchitecture = {
  name: 'qwen3_5',
  modelTypes: ['qwen3_5_text', 'qwen3_5'],
  defaults: {
    ...LLAMA_BASE_DEFAULTS,
    vocab_size: 248_320,
    hidden_size: 4096,
    intermediate_size: 12_288,
    num_hidden_layers: 32,
    num_attention_heads: 16,
    num_key_value_heads: 4,
    head_dim: 256,
    max_position_embeddings: 32_768,
    partial_rotary_factor: 0.25,
    full_attention_interval: 4,
    linear_conv_kernel_dim: 4,
    linear_key_head_dim: 128,
    linear_value_head_dim: 128,
    linear_num_key_heads: 16,
    linear_num_value_heads: 32,
  },
  createSpec: (checkpoint) => createQwen3_5Spec(checkpoint, (layer) => layer.readMlp()),
};

export const qwen3_5Moe: ModelArchitecture = {
  name: 'qwen3_5_moe',
  modelTypes: ['qwen3_5_moe_text', 'qwen3_5_moe'],
  defaults: {
    ...qwen3_5.defaults,
    hidden_size: 2048,
    num_hidden_layers: 40,
    num_key_value_heads: 2,
    moe_intermediate_size: 512,
    shared_expert_intermediate_size: 512,
    num_experts: 256,
    num_experts_per_tok: 8,
  },
  createSpec(checkpoint) {
    // transformers ignores this key for Qwen3.5, and always normalizes.
    const config = checkpoint.config.withOverrides({ norm_topk_prob: true });
    return createQwen3_5Spec(checkpoint, (layer) => readQwenMoe(config, layer, layer.readFeedForwardInputNorm()));
  },
};

function createQwen3_5Spec(checkpoint: Checkpoint, readFeedForward: FeedForwardReader) {
  const { config } = checkpoint;
  const variant = describeQwenHybrid(config, ['full_attention'], SILU_NAMES);
  const spec = createLlamaSpec(checkpoint, {
    ...variant,
    readLayer: (layer) => ({
      mixer:
        variant.layerTypes[layer.index] === 'linear_attention'
          ? readGatedDeltaNet(config, layer)
          : readGatedAttention(layer),
      feedForward: readFeedForward(layer),
    }),
  });
  const { hiddenSize } = spec;
  const head = readMtpHead(checkpoint, spec, variant, {
    readLayer: (layer) => ({ mixer: readGatedAttention(layer), feedForward: readFeedForward(layer) }),
    readEnds: (weights) => ({
      hiddenNorm: weights.readNorm('pre_fc_norm_hidden', hiddenSize),
      input: weights.readProjection('fc', hiddenSize, 2 * hiddenSize),
      finalNorm: weights.readNorm('norm', hiddenSize),
    }),
  });
  return { ...spec, ...head };
}

/** What Qwen3.5 and Qwen4 share. The lists have the supported values of `layer_types` and `output_gate_type`. */
export function describeQwenHybrid(
  config: ConfigReader,
  attentionTypes: readonly string[],
  outputGateTypes: readonly string[],
) {
  if (!config.getBoolean('attn_output_gate', true)) throw config.createError('attn_output_gate must be true');
  // These select the activations after the convolution and in the gated norm.
  for (const [key, supported] of Object.entries({ hidden_act: SILU_NAMES, output_gate_type: outputGateTypes })) {
    const activation = config.getString(key, 'silu');
    if (!supported.includes(activation)) throw config.createUnsupportedError(key, activation, supported);
  }
  const layerTypes = readLayerTypes(config, [...attentionTypes, 'linear_attention'], (index) =>
    (index + 1) % config.getPositiveInteger('full_attention_interval') ? 'linear_attention' : 'full_attention',
  );
  if (layerTypes.every((type) => type === 'linear_attention'))
    throw config.createError('layer_types must have at least one full_attention layer');
  const biases = readAttentionBiases(config);
  return { biases, hasQkNorm: true, normWeightOffset: 1, supportsPartialRotary: true, layerTypes };
}

/** q_proj holds each head's query rows, followed by that head's gate rows. */
export function readGatedAttention(layer: LlamaLayerReader): Attention {
  const { headCount, kvHeadCount, headSize } = layer.layout;
  const queryAndGate = layer.readHeadProjection('q', 2 * headCount);
  const selectHalf = (start: number) => selectOutputs(queryAndGate, { start, count: headSize, period: 2 * headSize });
  return layer.readAttention({
    qkv: [selectHalf(0), layer.readHeadProjection('k', kvHeadCount), layer.readHeadProjection('v', kvHeadCount)],
    outputGate: selectHalf(headSize),
  });
}

export function readGatedDeltaNet(config: ConfigReader, layer: LlamaLayerReader): GatedDeltaNet {
  const weights = layer.weights.getSubmodule('linear_attn');
  const keyHeadCount = config.getPositiveInteger('linear_num_key_heads');
  const valueHeadCount = keyHeadCount * divideExactly(config, 'linear_num_value_heads', 'linear_num_key_heads');
  const keyHeadSize = config.getPositiveInteger('linear_key_head_dim');
  const valueHeadSize = config.getPositiveInteger('linear_value_head_dim');
  const convolutionSize = config.getPositiveInteger('linear_conv_kernel_dim');
  const valueSize = valueHeadCount * valueHeadSize;
  const channelCount = 2 * keyHeadCount * keyHeadSize + valueSize;
  return {
    kind: 'gated-delta-net',
    keyHeadCount,
    valueHeadCount,
    keyHeadSize,
    valueHeadSize,
    inputNorm: layer.readMixerInputNorm(),
    inputs: Object.entries({ qkv: channelCount, z: valueSize, b: valueHeadCount, a: valueHeadCount }).map(
      ([name, outputSize]) => weights.readProjection(`in_proj_${name}`, outputSize, layer.hiddenSize),
    ),
    convolutionSize,
    convolution: weights.readTensor('conv1d.weight', [channelCount, 1, convolutionSize]),
    logDecayRate: weights.readTensor('A_log', [valueHeadCount]),
    timeStepBias: weights.readTensor('dt_bias', [valueHeadCount]),
    headNorm: weights.readNorm('norm', valueHeadSize, { weightOffset: undefined }),
    ...(config.getString('output_gate_type', 'silu') === 'sigmoid' && { hasSigmoidGate: true }),
    output: weights.readProjection('out_proj', layer.hiddenSize, valueSize),
  };
}
