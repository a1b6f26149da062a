import { isDeepStrictEqual } from 'node:util';
import type { JsonObject } from '../../common/json/json-file.ts';
import type { ConfigReader } from '../config-reader.ts';
import { type AttentionLayerType, readAttentionLayerTypes } from './llama-base.ts';
import { readHeadShape } from './llama-layer.ts';
import { getRopeConfig } from './rope.ts';

export interface Gemma4Layer {
  readonly type: AttentionLayerType;
  /** The model's config, with this layer's head shape. */
  readonly config: ConfigReader;
  readonly kvSourceLayer?: number;
}

const FULL_ATTENTION_INTERVAL = 6;
const PER_LAYER_KEYS = ['head_dim', 'num_key_value_heads'];
const DEFAULT_ROPE_PARAMETERS = {
  sliding_attention: { rope_type: 'default', rope_theta: 10_000 },
  full_attention: { rope_type: 'proportional', partial_rotary_factor: 0.25, rope_theta: 1_000_000 },
};

export function readGemma4Layers(config: ConfigReader): Gemma4Layer[] {
  // transformers makes the last layer a full attention layer, whatever layer_types says.
  const isSlidingWindowLayer = (index: number) => (index + 1) % FULL_ATTENTION_INTERVAL !== 0;
  const types = readAttentionLayerTypes(config, isSlidingWindowLayer).with(-1, 'full_attention');
  const configs = config.has('per_layer_config')
    ? readPerLayerConfigs(config, types.length)
    : types.map((type) => (type === 'full_attention' ? getFullAttentionConfig(config) : config));
  const sharedLayerCount = config.getNonNegativeInteger('num_kv_shared_layers', 0);
  const cachingTypes = types.slice(0, Math.max(types.length - sharedLayerCount, 0));
  return types.map((type, index) => {
    if (index < cachingTypes.length) return { type, config: configs[index]! };
    const kvSourceLayer = cachingTypes.lastIndexOf(type);
    if (kvSourceLayer < 0)
      throw config.createError(`num_kv_shared_layers (${sharedLayerCount}) leaves no ${type} layer with its own KV`);
    if (!isDeepStrictEqual(readHeadShape(configs[index]!), readHeadShape(configs[kvSourceLayer]!)))
      throw config.createError(`layer ${index} shares the KV of layer ${kvSourceLayer}, but has another head shape`);
    return { type, config: configs[index]!, kvSourceLayer };
  });
}

/** The spelling of the published checkpoints. */
function getFullAttentionConfig(config: ConfigReader): ConfigReader {
  const kvHeadsKey = 'num_global_key_value_heads';
  const hasOwnKvHeadCount = config.getBoolean('attention_k_eq_v') && config.has(kvHeadsKey);
  return config.withOverrides({
    head_dim: config.getPositiveInteger('global_head_dim'),
    ...(hasOwnKvHeadCount && { num_key_value_heads: config.getPositiveInteger(kvHeadsKey) }),
  });
}

/** The spelling that transformers saves: overrides by layer index, which may have leading zeros. */
function readPerLayerConfigs(config: ConfigReader, layerCount: number): ConfigReader[] {
  const section = config.getSection('per_layer_config');
  const configs = Array.from({ length: layerCount }, () => config);
  for (const indexKey of section.listKeys()) {
    if (!/^\d+$/.test(indexKey) || Number(indexKey) >= layerCount)
      throw section.createError(`keys must be layer indices below ${layerCount}, got ${JSON.stringify(indexKey)}`);
    const layer = section.getSection(indexKey);
    const overrides: JsonObject = {};
    for (const key of layer.listKeys()) {
      if (!PER_LAYER_KEYS.includes(key)) throw layer.createUnsupportedError('key', key, PER_LAYER_KEYS);
      overrides[key] = layer.getPositiveInteger(key);
    }
    configs[Number(indexKey)] = config.withOverrides(overrides);
  }
  return configs;
}

export function readGemma4RopeConfig(config: ConfigReader, layerType: AttentionLayerType): ConfigReader {
  const rope = getRopeConfig(
    config.has('rope_parameters') ? config : config.withOverrides({ rope_parameters: DEFAULT_ROPE_PARAMETERS }),
  );
  if (!rope.has(layerType)) throw rope.createError(`${layerType} is missing`);
  return rope.getSection(layerType);
}
