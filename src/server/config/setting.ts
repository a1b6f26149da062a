import { SetupError } from '../../common/errors.ts';
import { isJsonObject } from '../../common/json/json-file.ts';
import type { ValueType } from './value-types.ts';

/** One setting: its flag, from which its variable and its library option take their names, and how its value is parsed. */
export interface Setting<T> {
  /** As in `--port <number>`. Without a value it is a switch, and `--no-x` sets false. `<name...>` takes several. */
  readonly flag: string;
  /** Shown by `--help` and in the manual. */
  readonly description: string;
  readonly type: ValueType<T>;
  /** Describes the default, which the component that uses the setting applies. */
  readonly defaultText?: string | number;
  /** The manual's page on the subject, relative to docs/. */
  readonly docsLink?: string;
  /** For a `--no-x` switch, the description of the `--x` that sets true. */
  readonly enableDescription?: string;
  /** The setting has no effect without an HTTP server, so `loadModel` rejects it. */
  readonly isHttpOnly?: boolean;
}

/** A setting for each field of `Config` that users can set. */
export type ConfigSchema<Config> = { readonly [Key in keyof Config]?: Setting<NonNullable<Config[Key]>> };

/** Unparsed values, from the command line or the library, keyed by `getOptionName`. */
export type OptionValues = Readonly<Record<string, unknown>>;

export function listSettings<Config>(schema: ConfigSchema<Config>): [key: string, setting: Setting<unknown>][] {
  return Object.entries(schema as Record<string, Setting<unknown>>);
}

/** `--kv-memory` for `--kv-memory <size>`. */
export function getFlagName({ flag }: Setting<unknown>): string {
  return flag.split(' ')[0]!;
}

/** `kvMemory` for `--kv-memory`, and `prefixCache` for `--no-prefix-cache`. */
export function getOptionName(setting: Setting<unknown>): string {
  return getFlagName(setting)
    .replace(/^--(no-)?/, '')
    .replace(/-(\w)/g, (_, letter: string) => letter.toUpperCase());
}

/** Parses each setting from `values`, or else from its variable in `env`. Unset settings are omitted. */
export function parseSettings<Config>(
  schema: ConfigSchema<Config>,
  values: OptionValues,
  env: NodeJS.ProcessEnv,
): Config {
  const entries = listSettings(schema).map(([key, setting]) => [key, parseSetting(setting, values, env)]);
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
}

/** An empty variable counts as unset, and a CR left by a Windows editor is dropped. */
export function readVariable(env: NodeJS.ProcessEnv, name: string): string | undefined {
  return env[name]?.trim() || undefined;
}

function parseSetting(setting: Setting<unknown>, values: OptionValues, env: NodeJS.ProcessEnv): unknown {
  const flagName = getFlagName(setting);
  const optionValue = values[getOptionName(setting)];
  const parseOption = (value: unknown) =>
    parseValue(setting.type, isJsonObject(value) ? JSON.stringify(value) : String(value), flagName);
  if (Array.isArray(optionValue) && optionValue.length > 1 && setting.flag.endsWith('...>'))
    return optionValue.map(parseOption);
  if (optionValue !== undefined) return parseOption(optionValue);
  const variableName = `REPRISE_${flagName.slice('--'.length).toUpperCase().replaceAll('-', '_')}`;
  const parseVariable = (name: string) => {
    const text = readVariable(env, name);
    return text && parseValue(setting.type, text, name);
  };
  const value = parseVariable(variableName);
  if (!flagName.startsWith('--no-')) return value;
  return value === undefined ? parseVariable(variableName.replace('_NO_', '_')) : !value;
}

function parseValue(type: ValueType<unknown>, text: string, sourceName: string): unknown {
  if (type.defaultTexts?.includes(text.toLowerCase())) return undefined;
  const value = type.parse(text);
  if (value !== undefined) return value;
  const actual = type.isSecret ? '' : `, not ${JSON.stringify(text)}`;
  throw new SetupError(`${sourceName} must be ${type.expected}${actual}.`);
}
