import type { ConfigReader } from '../config-reader.ts';

/** What a scaling method depends on, besides its section of the config. */
export interface RopeContext {
  readonly theta: number;
  readonly rotarySize: number;
  /** The context length of pretraining. */
  readonly originalLength: number;
  /** `max_position_embeddings`. */
  readonly configuredLength: number;
  /** The context length being served. */
  readonly maxModelLength: number;
}

export interface RopeScaling {
  readonly scaleFrequency: (inverseFrequency: number, pairIndex: number) => number;
  readonly attentionFactor?: number;
}

/** By `rope_type`. */
export const ROPE_SCALINGS = new Map<string, (rope: ConfigReader, context: RopeContext) => RopeScaling>([
  ['default', () => createLinearScaling(1)],
  // Dynamic NTK scaling starts beyond max_position_embeddings. There it would invalidate cached keys with each token.
  ['dynamic', () => createLinearScaling(1)],
  ['linear', (rope) => createLinearScaling(rope.getPositiveNumber('factor'))],
  ['proportional', readProportionalScaling],
  ['llama3', readLlama3Scaling],
  ['yarn', readYarnScaling],
  ['longrope', readLongRopeScaling],
]);

function createLinearScaling(factor: number): RopeScaling {
  return { scaleFrequency: (inverseFrequency) => inverseFrequency / factor };
}

/** The frequencies are those of the whole head, and only the highest `partial_rotary_factor` of them are nonzero. */
function readProportionalScaling(rope: ConfigReader, { rotarySize }: RopeContext): RopeScaling {
  const rotatedPairCount = Math.floor((readRotaryFactor(rope) * rotarySize) / 2);
  const factor = rope.getPositiveNumber('factor', 1);
  return {
    scaleFrequency: (inverseFrequency, pairIndex) => (pairIndex < rotatedPairCount ? inverseFrequency / factor : 0),
  };
}

export function readRotaryFactor(config: ConfigReader): number {
  const isValid = (value: unknown) => typeof value === 'number' && value > 0 && value <= 1;
  return config.get('partial_rotary_factor', 'a number greater than 0 and at most 1', isValid, 1);
}

/** Divides low frequencies by `factor`, keeps high frequencies, and interpolates between the two. */
function readLlama3Scaling(rope: ConfigReader, { originalLength }: RopeContext): RopeScaling {
  const factor = rope.getPositiveNumber('factor');
  const lowFrequencyFactor = rope.getPositiveNumber('low_freq_factor');
  const highFrequencyFactor = rope.getPositiveNumber('high_freq_factor');
  return {
    scaleFrequency(inverseFrequency) {
      const rotationCount = (originalLength * inverseFrequency) / (2 * Math.PI);
      const smoothFactor =
        rotationCount >= highFrequencyFactor
          ? 1
          : rotationCount <= lowFrequencyFactor
            ? 0
            : (rotationCount - lowFrequencyFactor) / (highFrequencyFactor - lowFrequencyFactor);
      return inverseFrequency * (smoothFactor + (1 - smoothFactor) / factor);
    },
  };
}

export function readExtensionFactor(
  rope: ConfigReader,
  { configuredLength, originalLength }: Pick<RopeContext, 'configuredLength' | 'originalLength'>,
): number {
  return rope.getPositiveNumber('factor', configuredLength / originalLength);
}

/**
 * YaRN (Peng et al., 2023) keeps the pairs that rotate more than `beta_fast` times in the original context, divides
 * those that rotate less than `beta_slow` times by `factor`, and interpolates by pair index between the two.
 */
function readYarnScaling(rope: ConfigReader, context: RopeContext): RopeScaling {
  const { theta, rotarySize, originalLength } = context;
  const factor = readExtensionFactor(rope, context);
  // transformers treats 0 as unset for these keys.
  const readOption = (key: string) => rope.getNonNegativeNumber(key, 0) || undefined;
  const getPairIndex = (rotationCount: number) =>
    (rotarySize * Math.log(originalLength / (rotationCount * 2 * Math.PI))) / (2 * Math.log(theta));
  const [fastIndex, slowIndex] = [
    getPairIndex(readOption('beta_fast') ?? 32),
    getPairIndex(readOption('beta_slow') ?? 1),
  ];
  const truncates = rope.withDefaults({ truncate: true }).getBoolean('truncate');
  const rampStart = Math.max(truncates ? Math.floor(fastIndex) : fastIndex, 0);
  const rampEnd = Math.min(truncates ? Math.ceil(slowIndex) : slowIndex, rotarySize - 1);

  const getMagnitude = (weight: number) => (factor <= 1 ? 1 : 0.1 * weight * Math.log(factor) + 1);
  const [mscale, mscaleAllDim] = [readOption('mscale'), readOption('mscale_all_dim')];
  const magnitude = mscale && mscaleAllDim ? getMagnitude(mscale) / getMagnitude(mscaleAllDim) : getMagnitude(1);
  return {
    attentionFactor: rope.getPositiveNumber('attention_factor', magnitude),
    scaleFrequency(inverseFrequency, pairIndex) {
      const ramp = Math.min(Math.max((pairIndex - rampStart) / (rampEnd - rampStart || 0.001), 0), 1);
      return inverseFrequency * (1 - ramp + ramp / factor);
    },
  };
}

/**
 * LongRoPE (Ding et al., 2024) has one list of divisors for sequences within the original context, and one for longer
 * sequences. transformers selects by the length of each sequence, so a token's key depends on what follows it. Cached
 * keys must not, so the served context length selects for all sequences.
 */
function readLongRopeScaling(rope: ConfigReader, context: RopeContext): RopeScaling {
  const { rotarySize, originalLength, maxModelLength } = context;
  for (const key of ['short_mscale', 'long_mscale'])
    if (rope.has(key)) throw rope.createError(`${key} is not supported`);
  const pairCount = rotarySize / 2;
  const isValid = (value: unknown) =>
    Array.isArray(value) && value.length === pairCount && value.every((item) => Number.isFinite(item) && item > 0);
  const key = maxModelLength > originalLength ? 'long_factor' : 'short_factor';
  const divisors = rope.get<number[]>(key, `a list of ${pairCount} positive numbers`, isValid);
  const factor = readExtensionFactor(rope, context);
  const magnitude = factor <= 1 ? 1 : Math.sqrt(1 + Math.log(factor) / Math.log(originalLength));
  return {
    attentionFactor: rope.getPositiveNumber('attention_factor', magnitude),
    scaleFrequency: (inverseFrequency, pairIndex) => inverseFrequency / divisors[pairIndex]!,
  };
}
