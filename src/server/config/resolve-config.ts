import { SetupError } from '../../common/errors.ts';
import { readGenerationOverrides } from '../../model/generation-defaults.ts';
import { type KeyOptions, readKeys } from './api-keys.ts';
import { ALL_SETTINGS, SERVER_SCHEMA } from './config-schema.ts';
import { RUNNER_SCHEMA } from './runner-schema.ts';
import type { ServerOptions } from './server-options.ts';
import { getOptionName, listSettings, type OptionValues, parseSettings, readVariable } from './setting.ts';

export interface ConfigInput {
  readonly model?: string;
  readonly values: OptionValues;
  /** Supplies what `model` and `values` leave unset. The library passes none. */
  readonly env?: NodeJS.ProcessEnv;
  /** The library's keys. */
  readonly keys?: KeyOptions;
}

const OPTION_NAMES = new Set(listSettings(ALL_SETTINGS).map(([, setting]) => getOptionName(setting)));

/** Validates the configuration of `reprise serve` and of the library, so that both have the same checks and defaults. */
export function resolveConfig({ model, values, env = {}, keys }: ConfigInput): ServerOptions {
  const unknownName = Object.keys(values).find((name) => values[name] !== undefined && !OPTION_NAMES.has(name));
  if (unknownName) throw new SetupError(`unknown option '${unknownName}'`);
  // Either option for the KV cache's size overrides both variables.
  const hasSizeOption = values.kvMemory !== undefined || values.kvTokens !== undefined;
  const runnerEnv = hasSizeOption ? { ...env, REPRISE_KV_MEMORY: '', REPRISE_KV_TOKENS: '' } : env;
  const runner = parseSettings(RUNNER_SCHEMA, values, runnerEnv);
  if (runner.kvMemoryBytes && runner.kvTokens) throw new SetupError('Set --kv-memory or --kv-tokens, not both.');
  const settings = parseSettings(SERVER_SCHEMA, values, env);
  // Throws before the model's download.
  readGenerationOverrides(settings.generationOverrides);
  const apiKey = values.apiKey == null ? undefined : [values.apiKey].flat().map(String);
  return {
    ...settings,
    ...readKeys(values.apiKeys as string | undefined, env, { ...keys, apiKey }),
    model: model ?? readVariable(env, 'REPRISE_MODEL'),
    runner,
  };
}
