// Command-line syntax for a configuration schema.
import { type Command, InvalidArgumentError } from 'commander';
import { SetupError } from '../../common/errors.ts';
import { ALL_SETTINGS } from './config-schema.ts';
import { translateArguments } from './foreign-flags/translate-arguments.ts';
import { type ConfigInput, resolveConfig } from './resolve-config.ts';
import { SERVER_DEFAULTS, type ServerOptions } from './server-options.ts';
import { type ConfigSchema, listSettings, type OptionValues } from './setting.ts';
import type { ValueType } from './value-types.ts';

/** For a flag that has no environment variable, which Commander parses itself. */
export function createArgumentParser<T>({ expected, parse }: ValueType<T>): (text: string) => T {
  return (text) => {
    const value = parse(text);
    if (value === undefined) throw new InvalidArgumentError(`It must be ${expected}.`);
    return value;
  };
}

export function addFlags<Config>(command: Command, schema: ConfigSchema<Config>): void {
  for (const [, { flag, description, defaultText, enableDescription }] of listSettings(schema)) {
    if (enableDescription) command.option(flag.replace('--no-', '--'), enableDescription);
    command.option(flag, defaultText === undefined ? description : `${description} (default: ${defaultText})`);
  }
}

/**
 * Only the flags that were given. Commander's handling of variables is not used, because any value, "0" included,
 * turns a switch on.
 */
export function getFlagValues(command: Command): OptionValues {
  const entries = Object.entries(command.opts());
  return Object.fromEntries(entries.filter(([name]) => command.getOptionValueSource(name) === 'cli'));
}

/** The command also accepts vLLM's flags and syntax. The option `flagNotes` says which of them have no effect. */
export function addServeFlags(command: Command): Command {
  addFlags(command, ALL_SETTINGS);
  const parseOptions = command.parseOptions.bind(command);
  command.parseOptions = (rawArguments) => {
    const { args, notes } = translateArguments(rawArguments);
    command.setOptionValueWithSource('flagNotes', notes, 'implied');
    return parseOptions(args);
  };
  return command
    .argument('[model]', `a Hub id, a directory or a catalog name; also --model (default: ${SERVER_DEFAULTS.model})`)
    .addHelpText(
      'after',
      '\nEach flag has a variable: --kv-memory is REPRISE_KV_MEMORY. The model is REPRISE_MODEL.\nREPRISE_API_KEY or VLLM_API_KEY turns authentication on with one key.\nThe flags of vllm serve are accepted too, or rejected with an alternative: see docs/migration.md.',
    );
}

/** The model and the flags of a parsed `addServeFlags` command. */
export function readServeArguments(command: Command, modelOption?: string): Pick<ConfigInput, 'model' | 'values'> {
  const [model = modelOption] = command.args;
  const values = getFlagValues(command);
  if (model !== undefined) return { model, values };
  // A flag with several values also takes a model that follows it. The model's name must not become a valid key.
  const { apiKey = [], servedModelName: names = [] } = values as Record<string, string[] | undefined>;
  if (apiKey.length > 1)
    throw new SetupError(
      '--api-key has several values, and no model argument is given. Put the model first, or use --model.',
    );
  if (names.length < 2) return { values };
  return { model: names.at(-1), values: { ...values, servedModelName: names.slice(0, -1) } };
}

export function readServeFlags(command: Command, env: NodeJS.ProcessEnv): ServerOptions {
  return resolveConfig({ ...readServeArguments(command), env });
}
