import type { ConfigReader } from '../config-reader.ts';
import type { ModelSpec, RopeSpec } from '../model-spec.ts';
import { type Checkpoint, MAX_DIMENSION, resolveModelLength } from './architecture.ts';
import { ROPE_SCALINGS, readExtensionFactor, readRotaryFactor } from './rope-scaling.ts';

const { fround } = Math;

export interface RopeOptions {
  readonly headSize: number;
  readonly maxModelLength: number;
  /** Whether the architecture can rotate only the first `partial_rotary_factor` of a head. */
  readonly supportsPartialRotary?: boolean;
}

/** transformers 4 writes `rope_scaling` and `rope_theta`; 5 puts both in `rope_parameters`. */
export function getRopeConfig(config: ConfigReader): ConfigReader {
  const scaling = config.getSection('rope_scaling');
  return scaling.listKeys().length > 0 ? scaling : config.getSection('rope_parameters');
}

export function readRopeType(rope: ConfigReader): string {
  return rope.getString('rope_type', rope.getString('type', 'default'));
}

function readLengths(config: ConfigReader, rope: ConfigReader) {
  const configuredLength = config.getPositiveInteger('max_position_embeddings');
  // As in transformers, the top-level value takes precedence.
  const key = 'original_max_position_embeddings';
  return {
    configuredLength,
    originalLength: config.getPositiveInteger(key, rope.getPositiveInteger(key, configuredLength)),
  };
}

/** The context length to serve, for a model whose full attention layers have the RoPE parameters `rope`. */
export function readContextLength(
  checkpoint: Checkpoint,
  rope: ConfigReader,
): Pick<ModelSpec, 'maxModelLength' | 'longRopeLength'> {
  const lengths = readLengths(checkpoint.config, rope);
  const { configuredLength, originalLength } = lengths;
  const ropeType = readRopeType(rope);
  // The long factors lower the quality of short sequences, so they are opt-in, as in vLLM.
  if (ropeType === 'longrope' && originalLength < configuredLength && checkpoint.maxModelLength === undefined)
    return { maxModelLength: originalLength, longRopeLength: configuredLength };
  // Model cards say to add YaRN to a config and leave its max_position_embeddings unchanged.
  const yarnLength = ropeType === 'yarn' ? Math.round(originalLength * readExtensionFactor(rope, lengths)) : 0;
  return { maxModelLength: resolveModelLength(checkpoint, Math.max(configuredLength, yarnLength)) };
}

export function readRopeSpec(config: ConfigReader, rope: ConfigReader, options: RopeOptions): RopeSpec {
  const ropeType = readRopeType(rope);
  const readScaling = ROPE_SCALINGS.get(ropeType);
  if (!readScaling) throw config.createUnsupportedError('RoPE type', ropeType, ROPE_SCALINGS.keys());
  const parameters = rope.has('partial_rotary_factor')
    ? rope
    : rope.withOverrides({ partial_rotary_factor: readRotaryFactor(config) });
  // In transformers, the plain RoPE of an architecture with no partial rotation ignores partial_rotary_factor.
  const spansHead = ropeType === 'proportional' || (ropeType === 'default' && !options.supportsPartialRotary);
  const rotaryFactor = spansHead ? 1 : readRotaryFactor(parameters);
  const rotarySize = getRotarySize(config, rotaryFactor, options);
  const theta = (rope.has('rope_theta') ? rope : config).getPositiveNumber('rope_theta');
  const context = { theta, rotarySize, maxModelLength: options.maxModelLength, ...readLengths(config, rope) };
  const { scaleFrequency, attentionFactor } = readScaling(parameters, context);
  // Rounded to f32 at each step, as in training: large positions amplify an error in the last bit.
  const getBaseFrequency = (pairIndex: number) => fround(1 / fround(theta ** fround((2 * pairIndex) / rotarySize)));
  return {
    inverseFrequencies: Float32Array.from({ length: rotarySize / 2 }, (_, pairIndex) =>
      scaleFrequency(getBaseFrequency(pairIndex), pairIndex),
    ),
    attentionFactor,
  };
}

function getRotarySize(
  config: ConfigReader,
  rotaryFactor: number,
  { headSize, supportsPartialRotary }: RopeOptions,
): number {
  if (headSize % 2 || headSize > MAX_DIMENSION)
    throw config.createError(`the head size must be even and at most ${MAX_DIMENSION}, got ${headSize}`);
  if (rotaryFactor !== 1 && !supportsPartialRotary)
    throw config.createError(`partial_rotary_factor is not supported for this architecture, got ${rotaryFactor}`);
  const rotarySize = Math.floor(headSize * rotaryFactor);
  if (rotarySize % 2 || rotarySize === 0) {
    throw config.createError(
      `partial_rotary_factor (${rotaryFactor}) times the head size (${headSize}) must be positive and even, got ${rotarySize}`,
    );
  }
  return rotarySize;
}
