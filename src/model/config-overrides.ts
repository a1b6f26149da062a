// `--hf-overrides`.
import { isJsonObject, type JsonObject, mergeJsonObjects } from '../common/json/json-file.ts';

/** Two names for one setting. The first takes precedence in a config. */
const ROPE_KEYS = ['rope_scaling', 'rope_parameters'];
/** The RoPE parameters that do not depend on `rope_type`. */
const BASE_ROPE_KEYS = ['rope_theta', 'partial_rotary_factor'];
const LAYER_TYPES = ['full_attention', 'sliding_attention'];
/** These differ between a multimodal model and its language model. */
const OUTER_KEYS = ['model_type', 'architectures'];

/**
 * Merges `overrides` into the values of a config.json, recursively. A top-level key also applies to `text_config`,
 * which is where a multimodal checkpoint's language model reads it.
 */
export function applyConfigOverrides(config: JsonObject, overrides: JsonObject = {}): JsonObject {
  const { text_config: textOverrides, ...outerOverrides } = overrides;
  if (!isJsonObject(config.text_config)) {
    return mergeSection(mergeSection(config, outerOverrides), isJsonObject(textOverrides) ? textOverrides : {});
  }
  const sharedOverrides = Object.fromEntries(
    Object.entries(outerOverrides).filter(([key]) => !OUTER_KEYS.includes(key)),
  );
  const textConfig = mergeSection(config.text_config, sharedOverrides);
  return {
    ...mergeSection(config, outerOverrides),
    text_config: isJsonObject(textOverrides) ? mergeSection(textConfig, textOverrides) : (textOverrides ?? textConfig),
  };
}

function mergeSection(section: JsonObject, overrides: JsonObject): JsonObject {
  let merged = section;
  for (const [key, value] of Object.entries(overrides)) {
    const ropeKey = ROPE_KEYS.find((name) => isJsonObject(merged[name]) && Object.keys(merged[name]).length > 0);
    if (ropeKey && ROPE_KEYS.includes(key)) {
      merged = { ...merged, [ropeKey]: mergeRope(merged[ropeKey] as JsonObject, value) };
    } else {
      merged = mergeJsonObjects(merged, { [key]: value });
      // `rope_parameters` has its own copy, which would take precedence.
      if (ropeKey && BASE_ROPE_KEYS.includes(key)) {
        merged = { ...merged, [ropeKey]: mergeRope(merged[ropeKey] as JsonObject, { [key]: value }) };
      }
    }
  }
  return merged;
}

/** A new `rope_type` discards the parameters of the old one. Null removes the scaling. */
function mergeRope(rope: JsonObject, override: unknown): unknown {
  const values = override ?? { rope_type: 'default' };
  if (!isJsonObject(values)) return values;
  if (LAYER_TYPES.some((layerType) => layerType in rope)) {
    const valuesByLayerType = LAYER_TYPES.some((layerType) => layerType in values)
      ? values
      : { full_attention: values };
    const entries = Object.entries(valuesByLayerType).map(([layerType, value]) => {
      const layerRope = rope[layerType];
      return [layerType, isJsonObject(layerRope) ? mergeRope(layerRope, value) : value];
    });
    return { ...rope, ...Object.fromEntries(entries) };
  }
  const ropeType = values.rope_type ?? values.type;
  if (ropeType === undefined || ropeType === (rope.rope_type ?? rope.type)) return { ...rope, ...values };
  return { ...Object.fromEntries(Object.entries(rope).filter(([key]) => BASE_ROPE_KEYS.includes(key))), ...values };
}
