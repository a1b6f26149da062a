import { join } from 'node:path';
import { type JsonObject, readJsonFile } from '../common/json/json-file.ts';
import { applyConfigOverrides } from './config-overrides.ts';
import { ConfigReader } from './config-reader.ts';
import { CONFIG_FILE } from './read-model-spec.ts';

export const GENERATION_CONFIG_FILE = 'generation_config.json';

/** A sampling parameter is present only if the checkpoint sets it. */
export interface GenerationDefaults {
  readonly temperature?: number;
  readonly topP?: number;
  /** 0 means no limit. */
  readonly topK?: number;
  readonly minP?: number;
  readonly repetitionPenalty?: number;
  /** These three come only from `--override-generation-config`. */
  readonly presencePenalty?: number;
  readonly frequencyPenalty?: number;
  /** A limit, which a request cannot raise. */
  readonly maxTokens?: number;
  readonly eosTokenIds: readonly number[];
  /** `suppress_tokens`: tokens that must not be sampled, such as Gemma 4's end-of-image token. */
  readonly suppressedTokenIds?: readonly number[];
}

export interface GenerationConfigOptions {
  /** The source of the sampling parameters: `auto` is the checkpoint, `vllm` is none, and any other is a directory. */
  readonly generationConfig?: string;
  readonly generationOverrides?: JsonObject;
  readonly configOverrides?: JsonObject;
}

const isNonNegativeInteger = (value: unknown) => Number.isSafeInteger(value) && Number(value) >= 0;
const createRangeCheck = (min: number, max: number) => (value: unknown) =>
  typeof value === 'number' && value >= min && value <= max;

const SAMPLING_PARAMETERS = [
  ['temperature', 'temperature', 'a number of at least 0', createRangeCheck(0, Number.MAX_VALUE)],
  ['topP', 'top_p', 'a number greater than 0 and at most 1', createRangeCheck(Number.MIN_VALUE, 1)],
  ['topK', 'top_k', 'an integer of at least -1', (value: unknown) => value === -1 || isNonNegativeInteger(value)],
  ['minP', 'min_p', 'a number from 0 to 1', createRangeCheck(0, 1)],
  [
    'repetitionPenalty',
    'repetition_penalty',
    'a number greater than 0',
    createRangeCheck(Number.MIN_VALUE, Number.MAX_VALUE),
  ],
] as const;

const OVERRIDABLE_PARAMETERS = [
  ...SAMPLING_PARAMETERS,
  ['presencePenalty', 'presence_penalty', 'a number from -2 to 2', createRangeCheck(-2, 2)],
  ['frequencyPenalty', 'frequency_penalty', 'a number from -2 to 2', createRangeCheck(-2, 2)],
  ['maxTokens', 'max_new_tokens', 'a positive integer', (value: unknown) => isNonNegativeInteger(value) && value !== 0],
] as const;

type Parameter = (typeof OVERRIDABLE_PARAMETERS)[number];

/** Reads each of `parameters` from the first of `sources` that sets it. */
function readParameters(parameters: readonly Parameter[], sources: readonly ConfigReader[]) {
  const values: Partial<Record<Parameter[0], number>> = {};
  for (const [field, key, expected, isValid] of parameters) {
    const value = sources.find((source) => source.has(key))?.get<number>(key, expected, isValid);
    // A top_k of -1 is equivalent to 0.
    if (value !== undefined) values[field] = field === 'topK' ? Math.max(0, value) : value;
  }
  return values;
}

/** Validates `--override-generation-config`. */
export function readGenerationOverrides(overrides: JsonObject = {}) {
  const config = new ConfigReader(overrides, '--override-generation-config');
  const keys: readonly string[] = OVERRIDABLE_PARAMETERS.map(([, key]) => key);
  const unknownKey = config.listKeys().find((key) => !keys.includes(key));
  if (unknownKey !== undefined) throw config.createUnsupportedError('key', unknownKey, keys);
  return readParameters(OVERRIDABLE_PARAMETERS, [config]);
}

/**
 * generation_config.json overrides config.json, where older checkpoints keep these. The EOS token ids of both are
 * merged.
 */
export function readGenerationDefaults(directory: string, options: GenerationConfigOptions = {}): GenerationDefaults {
  const { generationConfig = 'auto', generationOverrides, configOverrides } = options;
  const readConfig = (path: string, overrides?: JsonObject) =>
    new ConfigReader(applyConfigOverrides(readJsonFile(path, { optional: true }), overrides), path);
  const config = readConfig(join(directory, CONFIG_FILE), configOverrides);
  const sources = [readConfig(join(directory, GENERATION_CONFIG_FILE)), config];
  const listSamplingSources = () => {
    if (generationConfig === 'auto') return sources;
    return generationConfig === 'vllm' ? [] : [readConfig(join(generationConfig, GENERATION_CONFIG_FILE))];
  };
  const eosTokenIds = [...sources, config.getSection('text_config')].flatMap((source) =>
    readTokenIds(source, 'eos_token_id'),
  );
  const suppressingSource = sources.find((source) => source.has('suppress_tokens'));
  return {
    ...readParameters(SAMPLING_PARAMETERS, listSamplingSources()),
    ...readGenerationOverrides(generationOverrides),
    eosTokenIds: [...new Set(eosTokenIds)],
    ...(suppressingSource && { suppressedTokenIds: readTokenIds(suppressingSource, 'suppress_tokens') }),
  };
}

function readTokenIds(config: ConfigReader, key: string): number[] {
  const isValid = (ids: unknown) => [ids].flat().every(isNonNegativeInteger);
  return [config.get<number | number[]>(key, 'a token id or a list of them', isValid, [])].flat();
}
