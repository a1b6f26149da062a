import { type ModelArchitecture, readLayerCount, readLayerFlags } from './architecture.ts';
import { createLlamaSpec, createWeightReader } from './llama-base.ts';
import { readAttentionBiases } from './llama-layer.ts';

/** Counted from the last layer, which has full attention and no RoPE. */
const FULL_ATTENTION_INTERVAL = 4;

export const museGlimmer: ModelArchitecture = {
  name: 'muse_glimmer',
  modelTypes: ['muse_glimmer_text', 'muse_glimmer'],
  defaults: {
    vocab_size: 202_048,
    hidden_size: 6656,
    intermediate_size: 19_968,
    num_hidden_layers: 52,
    num_attention_heads: 32,
    num_key_value_heads: 2,
    head_dim: 128,
    hidden_activation: 'silu',
    max_position_embeddings: 131_072,
    rms_norm_eps: 1e-5,
    post_norm_eps: 1e-8,
    rope_theta: 10_000,
    sliding_window: 2048,
    qk_scale_factor: 3.87,
    output_multiplier: 0.19611613513818404,
    final_logit_softcapping: 20,
  },
  createSpec(checkpoint) {
    const { config } = checkpoint;
    const lastIndex = readLayerCount(config) - 1;
    const isLocalLayer = (layerIndex: number) => (lastIndex - layerIndex) % FULL_ATTENTION_INTERVAL !== 0;
    const spec = createLlamaSpec(checkpoint, {
      biases: readAttentionBiases(config),
      hasOutputNorms: true,
      outputNormEpsilon: config.getPositiveNumber('post_norm_eps'),
      normWeightOffset: 1,
      activationKey: 'hidden_activation',
      isSlidingWindowLayer: isLocalLayer,
      // As in transformers, a nonzero entry only enables RoPE. The base is rope_theta.
      hasRope: readLayerFlags(config, 'layer_rope_theta') ?? isLocalLayer,
      readLayer(layer) {
        const { headCount, headSize } = layer.layout;
        const headNorm = layer.weights.createGainlessNorm(headSize);
        const mixer = layer.readAttention({
          queryNorm: headNorm,
          keyNorm: headNorm,
          attentionScale: config.getPositiveNumber('qk_scale_factor') * headSize ** -0.5,
          outputGate: layer.weights.readProjection('self_attn.gate_proj', headCount * headSize, layer.hiddenSize),
        });
        return { mixer, feedForward: layer.readMlp() };
      },
    });
    return {
      ...spec,
      embeddingNorm: createWeightReader(checkpoint).createGainlessNorm(spec.hiddenSize),
      // Unlike the layers' norms, the final norm stores its gain.
      finalNorm: { ...spec.finalNorm!, weightOffset: undefined },
      logitsScale: config.getPositiveNumber('output_multiplier'),
      logitsSoftCap: config.getPositiveNumber('final_logit_softcapping'),
    };
  },
};
