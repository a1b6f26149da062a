import type { ConfigReader } from '../config-reader.ts';
import type { Attention, DenseMlp, Moe, PerLayerEmbedding, PerLayerInput } from '../model-spec.ts';
import { selectRows } from '../weights/derived-tensors.ts';
import {
  type ArchitectureSpec,
  type Checkpoint,
  type ModelArchitecture,
  readActivation,
  readLogitsSoftCap,
} from './architecture.ts';
import { readExpertCounts, readExperts } from './experts.ts';
import { type Gemma4Layer, readGemma4Layers, readGemma4RopeConfig } from './gemma4-config.ts';
import { createLlamaSpec, createWeightReader } from './llama-base.ts';
import { type LlamaLayerReader, readAttentionBiases } from './llama-layer.ts';

export const gemma4: ModelArchitecture = {
  name: 'gemma4',
  modelTypes: ['gemma4_text', 'gemma4'],
  defaults: {
    vocab_size: 262_144,
    hidden_size: 2304,
    intermediate_size: 9216,
    num_hidden_layers: 30,
    num_attention_heads: 8,
    num_key_value_heads: 4,
    head_dim: 256,
    global_head_dim: 512,
    hidden_activation: 'gelu_pytorch_tanh',
    max_position_embeddings: 131_072,
    rms_norm_eps: 1e-6,
    sliding_window: 512,
    tie_word_embeddings: true,
    vocab_size_per_layer_input: 262_144,
    hidden_size_per_layer_input: 256,
  },
  createSpec: (checkpoint) =>
    createGemma4Spec(checkpoint, checkpoint.config.getNonNegativeInteger('hidden_size_per_layer_input', 0)),
};

/** The 12B size. Its language model is Gemma 4's, with no per-layer embeddings. */
export const gemma4Unified: ModelArchitecture = {
  name: 'gemma4',
  modelTypes: ['gemma4_unified_text', 'gemma4_unified'],
  defaults: { ...gemma4.defaults, max_position_embeddings: 262_144, sliding_window: 1024 },
  createSpec: (checkpoint) => createGemma4Spec(checkpoint, 0),
};

/** A `perLayerSize` of 0 means no per-layer embeddings. */
function createGemma4Spec(checkpoint: Checkpoint, perLayerSize: number): ArchitectureSpec {
  const { config } = checkpoint;
  // "vision" affects only image tokens.
  config.get('use_bidirectional_attention', '"vision" or null', (value) => value === 'vision', 'vision');
  const layers = readGemma4Layers(config);
  const intermediateSize = config.getPositiveInteger('intermediate_size');
  const spec = createLlamaSpec(checkpoint, {
    biases: readAttentionBiases(config),
    hasOutputNorms: true,
    activationKey: 'hidden_activation',
    attentionScale: 1,
    layerTypes: layers.map(({ type }) => type),
    getLayerConfig: (layerIndex) => layers[layerIndex]!.config,
    getRopeConfig: (layerType) => readGemma4RopeConfig(config, layerType),
    readLayer(layer) {
      const layerConfig = layers[layer.index]!;
      const isDoubleWide = config.getBoolean('use_double_wide_mlp') && layerConfig.kvSourceLayer !== undefined;
      const mixer = readAttention(layer, layerConfig);
      const mlp = layer.readMlp({ intermediateSize: isDoubleWide ? 2 * intermediateSize : intermediateSize });
      return {
        mixer,
        feedForward: config.getBoolean('enable_moe_block') ? readMoe(config, layer, mlp) : mlp,
        perLayerInput: perLayerSize ? readPerLayerInput(config, layer, perLayerSize) : undefined,
        outputScale: layer.weights.readTensor('layer_scalar', [1]),
      };
    },
  });
  return {
    ...spec,
    embeddingScale: Math.sqrt(spec.hiddenSize),
    perLayerEmbedding: perLayerSize ? readPerLayerEmbedding(checkpoint, spec, perLayerSize) : undefined,
    logitsSoftCap: readLogitsSoftCap(config),
  };
}

function readAttention(layer: LlamaLayerReader, { type, config, kvSourceLayer }: Gemma4Layer): Attention {
  const { headCount, kvHeadCount, headSize } = layer.layout;
  const query = layer.readHeadProjection('q', headCount);
  const queryNorm = layer.readHeadNorm('q');
  if (kvSourceLayer !== undefined) return layer.readAttention({ qkv: [query], queryNorm, kvSourceLayer });
  const key = layer.readHeadProjection('k', kvHeadCount);
  const sharesKvWeight = type === 'full_attention' && config.getBoolean('attention_k_eq_v');
  return layer.readAttention({
    qkv: [query, key, sharesKvWeight ? key : layer.readHeadProjection('v', kvHeadCount)],
    queryNorm,
    keyNorm: layer.readHeadNorm('k'),
    valueNorm: layer.weights.createGainlessNorm(headSize),
  });
}

/** The experts run beside the dense MLP, and each side has its own norms. */
function readMoe(config: ConfigReader, { weights, hiddenSize }: LlamaLayerReader, mlp: DenseMlp): Moe {
  const { expertCount, expertsPerToken } = readExpertCounts(config, 'num_experts', 'top_k_experts');
  const intermediateSize = config.getPositiveInteger('moe_intermediate_size');
  // Some ModelOpt exports use vLLM's name for the experts' parent.
  const expertsParent = weights.hasTensor('moe.experts.0.up_proj.weight') ? weights.getSubmodule('moe') : weights;
  return {
    kind: 'moe',
    inputNorm: weights.readNorm('pre_feedforward_layernorm_2', hiddenSize),
    router: {
      norm: { ...weights.createGainlessNorm(hiddenSize), weight: weights.readTensor('router.scale', [hiddenSize]) },
      projection: weights.readProjection('router.proj', expertCount, hiddenSize),
      logitsScale: hiddenSize ** -0.5,
      expertsPerToken,
      normalizesSelected: true,
      expertScales: weights.readTensor('router.per_expert_scale', [expertCount]),
    },
    experts: readExperts(expertsParent, { expertCount, hiddenSize, intermediateSize }),
    activation: mlp.activation,
    expertsNorm: weights.readNorm('post_feedforward_layernorm_2', hiddenSize),
    sharedExpert: { ...mlp, outputNorm: weights.readNorm('post_feedforward_layernorm_1', hiddenSize) },
    outputNorm: mlp.outputNorm,
  };
}

function readPerLayerInput(
  config: ConfigReader,
  { weights, hiddenSize }: LlamaLayerReader,
  size: number,
): PerLayerInput {
  return {
    gate: weights.readProjection('per_layer_input_gate', size, hiddenSize),
    activation: readActivation(config, 'hidden_activation'),
    output: weights.readProjection('per_layer_projection', hiddenSize, size),
    outputNorm: weights.readNorm('post_per_layer_input_norm', hiddenSize),
  };
}

function readPerLayerEmbedding(checkpoint: Checkpoint, spec: ArchitectureSpec, size: number): PerLayerEmbedding {
  const { vocabularySize, hiddenSize, layers } = spec;
  const { config } = checkpoint;
  const rowCount = config.getPositiveInteger('vocab_size_per_layer_input');
  if (rowCount < vocabularySize)
    throw config.createError(
      `vocab_size_per_layer_input must be at least vocab_size (${vocabularySize}), got ${rowCount}`,
    );
  const weights = createWeightReader(checkpoint);
  const table = weights.readTensor('embed_tokens_per_layer.weight', [rowCount, layers.length * size]);
  return {
    size,
    table: selectRows(table, { start: 0, count: vocabularySize }),
    tableScale: Math.sqrt(size),
    projection: weights.readProjection('per_layer_model_projection', layers.length * size, hiddenSize),
    projectionScale: hiddenSize ** -0.5,
    norm: weights.readNorm('per_layer_projection_norm', size),
    outputScale: Math.SQRT1_2,
  };
}
