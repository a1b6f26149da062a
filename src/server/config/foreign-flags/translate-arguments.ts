// Rewrites a command line in vLLM's syntax to the one that Commander parses.
import { SetupError } from '../../../common/errors.ts';
import { isJsonObject, type JsonObject, mergeJsonObjects } from '../../../common/json/json-file.ts';
import { ALL_SETTINGS } from '../config-schema.ts';
import { getFlagName, listSettings } from '../setting.ts';
import { jsonObject, parseJson, parseScaledInteger } from '../value-types.ts';
import { defineRedundantSwitch, type ForeignFlag } from './foreign-flag.ts';
import { LLAMA_CPP_FLAGS, OLLAMA_FLAGS } from './llama-cpp-flags.ts';
import { VLLM_FLAGS } from './vllm-flags.ts';

const FOREIGN_FLAGS = [...VLLM_FLAGS, ...LLAMA_CPP_FLAGS, ...OLLAMA_FLAGS];
const MODEL_FLAG = '--model';
const SETTINGS = new Map(listSettings(ALL_SETTINGS).map(([, setting]) => [getFlagName(setting), setting]));

export interface Translation {
  readonly args: string[];
  /** For the start-up summary: why some of the flags have no effect. */
  readonly notes: string[];
}

/** A flag with its value. `--` and the arguments after it have no `name`. */
interface Argument {
  readonly name?: string;
  readonly value?: string;
  /** The values after the first. Defined only for a flag that takes several. */
  readonly extraValues?: string[];
}

/** Throws one error that lists every rejected flag. It has no values but those of partly supported flags. */
export function translateArguments(args: readonly string[]): Translation {
  const translated: Argument[] = [];
  const errors = new Set<string>();
  const namesByAdvice = new Map<string, string[]>();
  for (const argument of mergeJsonArguments(keepLastLists(splitArguments(args)))) {
    const { name, value = '' } = argument;
    const flag = name === undefined ? undefined : findForeignFlag(name);
    if (!flag) {
      translated.push(argument);
      continue;
    }
    const replacement = flag.translate(value);
    if (!replacement) errors.add(formatRejection(argument, flag));
    else if (replacement.length === 0) namesByAdvice.getOrInsert(flag.advice, []).push(name!);
    else translated.push({ name: replacement[0], value: replacement[1] });
  }
  if (errors.size > 0) throw new SetupError([...errors].join('\n       '));
  // The model goes first, where no flag with several values can take it.
  const models = translated.filter(({ name }) => name === MODEL_FLAG).map(({ value }) => value!);
  const rest = mergeJsonArguments(translated.filter(({ name }) => name !== MODEL_FLAG));
  const texts = rest.flatMap(({ name, value, extraValues = [] }) => [name, value, ...extraValues]);
  return {
    args: [...models, ...texts.filter((text) => text !== undefined)],
    notes: [...namesByAdvice].map(([advice, names]) => `Not needed: ${names.join(', ')}. ${advice}.`),
  };
}

function formatRejection({ name, value }: Argument, { acceptedText, advice }: ForeignFlag): string {
  if (acceptedText === undefined) return `${name} is not supported. ${advice}.`;
  return `${name} ${value} is not supported (accepted: ${acceptedText}). ${advice}.`;
}

function findForeignFlag(name: string): ForeignFlag | undefined {
  if (SETTINGS.has(name)) return undefined;
  const matchesPrefix = (pattern: string) => pattern.endsWith('*') && name.startsWith(pattern.slice(0, -1));
  const flag =
    FOREIGN_FLAGS.find(({ names }) => names.includes(name)) ??
    FOREIGN_FLAGS.find(({ names }) => names.some(matchesPrefix));
  if (flag) return flag;
  // vLLM negates every `--enable-x` in these two ways.
  const enableName = name.replace(/^--(no-enable|disable)-/, '--enable-');
  const isMissingFeature = enableName !== name && findForeignFlag(enableName)?.isAlwaysRejected;
  return isMissingFeature ? defineRedundantSwitch(name, 'This is always off') : undefined;
}

/** Pairs each flag with its value, replaces underscores in its name, and converts a dotted key to JSON. */
function splitArguments(args: readonly string[]): Argument[] {
  const result: Argument[] = [];
  for (let index = 0; index < args.length; index++) {
    const text = args[index]!;
    if (text === '--') return [...result, ...args.slice(index).map((value) => ({ value }))];
    const [, spelling, keyPath, inlineValue] = /^(--?[a-z][^.=]*)(?:\.([^=]+))?(?:=(.*))?$/is.exec(text) ?? [];
    if (spelling === undefined) {
      // Decided here: once a redundant flag is removed, the argument after it would extend an earlier flag's values.
      const extraValues = result.at(-1)?.extraValues;
      if (extraValues) extraValues.push(text);
      else result.push({ name: MODEL_FLAG, value: text });
      continue;
    }
    const name = spelling.replaceAll('_', '-');
    const [setting, flag] = [SETTINGS.get(name), findForeignFlag(name)];
    if (!(name === MODEL_FLAG || setting?.flag.includes('<') || flag?.takesValue)) {
      const isSwitch = setting !== undefined || (flag !== undefined && !flag.isAlwaysRejected);
      if (isSwitch && text !== spelling) throw new SetupError(`${name} takes no value.`);
      // The value of an unknown flag is dropped, because Commander would print it and it may be a key.
      result.push({ name });
      continue;
    }
    const value = inlineValue ?? args[++index];
    if (value === undefined || (inlineValue === undefined && /^--[a-z]/.test(value)))
      throw new SetupError(`${name} needs a value.`);
    if (keyPath && setting && setting.type !== jsonObject) throw new SetupError(`${name} takes no dotted keys.`);
    const extraValues = setting?.flag.endsWith('...>') ? [] : undefined;
    result.push({ name, value: keyPath ? JSON.stringify(expandDottedKey(keyPath, value)) : value, extraValues });
  }
  return result;
}

/** As in vLLM, a repeated flag replaces its earlier values. Commander would append, so a replaced key would stay valid. */
function keepLastLists(args: readonly Argument[]): Argument[] {
  return args.filter(({ name, extraValues }, index) => {
    if (!extraValues || args.findLastIndex((argument) => argument.name === name) === index) return true;
    // The last of the values may be the model.
    if (extraValues.length > 0) throw new SetupError(`${name} is repeated after several values. Pass it once.`);
    return false;
  });
}

/** `a.b` and `1k` give `{"a": {"b": 1000}}`. After a key that ends in `+`, the value is a comma-separated list. */
function expandDottedKey(keyPath: string, text: string): JsonObject {
  const json = parseJson(text);
  const scalar = json === undefined ? (parseScaledInteger(text) ?? text) : json;
  const value = keyPath.endsWith('+') ? text.split(',') : scalar;
  const keys = keyPath.replace(/\+$/, '').split('.');
  return keys.reduceRight<unknown>((inner, key) => ({ [key]: inner }), value) as JsonObject;
}

/** Merges the JSON objects of a repeated flag, as dotted keys produce. */
function mergeJsonArguments(args: readonly Argument[]): Argument[] {
  const result: Argument[] = [];
  for (const argument of args) {
    const index = result.findIndex(({ name }) => name !== undefined && name === argument.name);
    const [first, second] = [result[index], argument].map((entry) => parseJson(entry?.value ?? ''));
    if (isJsonObject(first) && isJsonObject(second)) {
      result[index] = { name: argument.name, value: JSON.stringify(mergeJsonObjects(first, second)) };
    } else result.push(argument);
  }
  return result;
}
