import type { ConfigReader } from '../config-reader.ts';
import type { DecoderLayer, HyperConnection } from '../model-spec.ts';
import type { ArchitectureSpec, Checkpoint, ModelArchitecture } from './architecture.ts';
import { readIndexer } from './indexer.ts';
import { createLlamaSpec, createWeightReader } from './llama-base.ts';
import type { LlamaLayerReader } from './llama-layer.ts';
import { NGRAM_DEFAULTS, readNgramEmbedding, readNgramLayerIndices } from './ngram-embedding.ts';
import { readQwenMoe } from './qwen-moe.ts';
import { readMtpHead } from './qwen-mtp.ts';
import { describeQwenHybrid, qwen3_5, readGatedAttention, readGatedDeltaNet } from './qwen3-5.ts';
import type { WeightReader } from './weight-reader.ts';

/** Names for one layer type. transformers writes the first, and the published checkpoints have the second. */
const ATTENTION_TYPES = ['indexed_attention', 'full_attention', 'qwen_sparse_attention'];
const OUTPUT_GATE_TYPES = ['sigmoid', 'silu', 'swish'];
const MAX_STREAM_COUNT = 16;

const BASE_DEFAULTS = {
  ...qwen3_5.defaults,
  hidden_size: 2048,
  num_hidden_layers: 40,
  num_key_value_heads: 2,
  partial_rotary_factor: 1,
  hc_count: 4,
  hc_lowrank: 320,
};
const INDEXER_DEFAULTS = {
  indexer_kv_heads: 1,
  indexer_head_dim: 256,
  indexer_budget: 2048,
  indexer_compress_ratio: 4,
};

/** Qwen3.5's layers, with hyper-connections in place of the norms, and sparse attention. */
export const qwen4: ModelArchitecture = {
  name: 'qwen4',
  modelTypes: ['qwen4_text', 'qwen4'],
  defaults: { ...BASE_DEFAULTS, ...INDEXER_DEFAULTS, indexer_n_heads: 16 },
  createSpec: (checkpoint) => createQwen4Spec(checkpoint, (layer) => ({ feedForward: layer.readMlp() })),
};

/** Qwen3.8-Flash-Next, the preview of `qwen4_moe`. Without `indexer_n_heads`, its attention is dense. */
export const qwen4Exp: ModelArchitecture = {
  name: 'qwen4_exp',
  modelTypes: ['qwen4_exp_text', 'qwen4_exp'],
  defaults: {
    ...BASE_DEFAULTS,
    ...NGRAM_DEFAULTS,
    moe_intermediate_size: 512,
    shared_expert_intermediate_size: 512,
    num_experts: 512,
    num_experts_per_tok: 10,
    norm_topk_prob: true,
  },
  createSpec: (checkpoint) =>
    createQwen4Spec(checkpoint, (layer, layerTypes) => {
      const { config } = checkpoint;
      const embeddingIndex = readNgramLayerIndices(config, layerTypes).indexOf(layer.index);
      return {
        feedForward: readQwenMoe(config, layer),
        ngramEmbedding: embeddingIndex < 0 ? undefined : readNgramEmbedding(config, layer, embeddingIndex),
      };
    }),
};

export const qwen4Moe: ModelArchitecture = {
  ...qwen4Exp,
  name: 'qwen4_moe',
  modelTypes: ['qwen4_moe_text', 'qwen4_moe'],
  defaults: { ...qwen4Exp.defaults, ...INDEXER_DEFAULTS, indexer_n_heads: 4 },
};

function createQwen4Spec(
  checkpoint: Checkpoint,
  readRestOfLayer: (layer: LlamaLayerReader, layerTypes: readonly string[]) => Omit<DecoderLayer, 'mixer'>,
): ArchitectureSpec {
  const { config } = checkpoint;
  const variant = { ...describeQwenHybrid(config, ATTENTION_TYPES, OUTPUT_GATE_TYPES), hasInputNorms: false };
  const readAttention = (layer: LlamaLayerReader) => ({
    ...readGatedAttention(layer),
    indexer: config.has('indexer_n_heads') ? readIndexer(config, layer) : undefined,
  });
  const readLayer = <Mixer>(layer: LlamaLayerReader, mixer: Mixer) => ({
    mixer,
    ...readRestOfLayer(layer, variant.layerTypes),
    connections: {
      mixer: readHyperConnection(config, layer.weights.getSubmodule('attn_hyper_connection'), true),
      feedForward: readHyperConnection(config, layer.weights.getSubmodule('mlp_hyper_connection'), true),
    },
  });
  const readFinalConnection = (weights: WeightReader) =>
    readHyperConnection(config, weights.getSubmodule('hyper_connection_mixer'), false);
  const spec = createLlamaSpec(checkpoint, {
    ...variant,
    readLayer: (layer) => {
      const isRecurrent = variant.layerTypes[layer.index] === 'linear_attention';
      return readLayer(layer, isRecurrent ? readGatedDeltaNet(config, layer) : readAttention(layer));
    },
  });
  const finalConnection = readFinalConnection(createWeightReader(checkpoint, variant.normWeightOffset));
  const { hiddenSize } = spec;
  const head = readMtpHead(checkpoint, spec, variant, {
    readLayer: (layer) => readLayer(layer, readAttention(layer)),
    readEnds: (weights) => ({
      hiddenNorm: weights.readNorm('pre_fc_norm_hidden', finalConnection.streamCount * hiddenSize),
      input: weights.readProjection('fc_hidden', hiddenSize, hiddenSize),
      embeddingProjection: weights.readProjection('fc_embedding', hiddenSize, hiddenSize),
      finalConnection: readFinalConnection(weights),
    }),
  });
  return { ...spec, finalConnection, ...head };
}

function readHyperConnection(config: ConfigReader, weights: WeightReader, hasInjection: boolean): HyperConnection {
  const streamCount = config.getIntegerInRange('hc_count', 2, MAX_STREAM_COUNT);
  const width = streamCount * config.getPositiveInteger('hidden_size');
  const rank = config.getPositiveInteger('hc_lowrank');
  return {
    streamCount,
    norm: weights.readNorm('hc_norm', width),
    down: weights.readProjection('input_mix_weight_down', rank, width),
    up: weights.readProjection('input_mix_weight_up', width, rank),
    injection: hasInjection ? weights.readProjection('block_inject_weight', streamCount, width).weight : undefined,
  };
}
