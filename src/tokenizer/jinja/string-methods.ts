import { interpolateBraces } from './interpolation.ts';
import { createSlicer, removeSentinels, splitCodePoints } from './sentinel.ts';
import { type Builtin, defineBuiltin } from './signature.ts';
import * as strings from './strings.ts';
import {
  createTuple,
  getLength,
  isTruthy,
  isTuple,
  iterate,
  requireInteger,
  requireString,
  type Value,
} from './values.ts';

const defineMethod = defineBuiltin<string>;

export function readOptionalString(value: Value, parameter: string): string | undefined {
  return value === null ? undefined : requireString(value, parameter);
}

function defineStrip(strip: (text: string, characters?: string) => string): Builtin<string> {
  return defineMethod('chars? /', (text, chars = null) => strip(text, readOptionalString(chars, 'chars')));
}

function defineSplit(fromEnd: boolean): Builtin<string> {
  return defineMethod('sep? maxsplit?', (text, separator = null, maxCount = -1n) =>
    strings.split(text, readOptionalString(separator, 'sep'), requireInteger(maxCount, 'maxsplit'), fromEnd),
  );
}

function definePartition(fromEnd: boolean): Builtin<string> {
  return defineMethod('sep /', (text, separator) => {
    const needle = requireString(separator, 'sep');
    const [before = '', after] = strings.split(text, needle, 1, fromEnd);
    if (after === undefined) return createTuple(fromEnd ? ['', '', text] : [text, '', '']);
    // The separator is sliced from `text`, so that it gains no sentinel.
    return createTuple([before, text.slice(before.length, text.length - after.length), after]);
  });
}

/** `text[start:end]` without sentinels, and its start index. `region` is undefined if `start` is after `end`. */
function getSearchRegion(text: string, start: Value, end: Value): { region?: string; offset: number } {
  const untagged = removeSentinels(text);
  if (start === null && end === null) return { region: untagged, offset: 0 };
  const characters = splitCodePoints(untagged);
  const resolveIndex = (index: number) => (index < 0 ? Math.max(index + characters.length, 0) : index);
  const offset = resolveIndex(requireInteger(start ?? 0n, 'start'));
  const stop = Math.min(end === null ? Infinity : resolveIndex(requireInteger(end, 'end')), characters.length);
  return { region: offset > stop ? undefined : characters.slice(offset, stop).join(''), offset };
}

function defineAffixTest(method: 'startsWith' | 'endsWith'): Builtin<string> {
  return defineMethod('affix start? end? /', (text, affix, start = null, end = null) => {
    const { region } = getSearchRegion(text, start, end);
    return (isTuple(affix) ? affix.items : [affix]).some((candidate) => {
      const needle = removeSentinels(requireString(candidate, 'the prefix or suffix'));
      return region?.[method](needle);
    });
  });
}

function defineFind(method: 'indexOf' | 'lastIndexOf', isRequired: boolean): Builtin<string> {
  return defineMethod('sub start? end? /', (text, substring, start = null, end = null) => {
    const needle = removeSentinels(requireString(substring, 'sub'));
    const { region, offset } = getSearchRegion(text, start, end);
    const index = region?.[method](needle) ?? -1;
    if (index >= 0) return BigInt(offset + getLength(region!.slice(0, index)));
    if (isRequired) throw new Error('the substring was not found');
    return -1n;
  });
}

function defineClassTest(characterClass: string): Builtin<string> {
  const pattern = new RegExp(`^${characterClass}+$`, 'u');
  return defineMethod('', (text) => pattern.test(removeSentinels(text)));
}

export const STRING_METHODS: Record<string, Builtin<string>> = {
  strip: defineStrip(strings.strip),
  lstrip: defineStrip(strings.stripStart),
  rstrip: defineStrip(strings.stripEnd),
  split: defineSplit(false),
  rsplit: defineSplit(true),
  splitlines: defineMethod('keepends?', (text, keepEnds = false) => strings.splitLines(text, isTruthy(keepEnds))),
  partition: definePartition(false),
  rpartition: definePartition(true),
  startswith: defineAffixTest('startsWith'),
  endswith: defineAffixTest('endsWith'),
  find: defineFind('indexOf', false),
  rfind: defineFind('lastIndexOf', false),
  index: defineFind('indexOf', true),
  rindex: defineFind('lastIndexOf', true),
  count: defineMethod('sub start? end? /', (text, substring, start = null, end = null) => {
    const needle = requireString(substring, 'sub');
    const { region } = getSearchRegion(text, start, end);
    if (region === undefined) return 0n;
    return BigInt(needle === '' ? getLength(region) + 1 : strings.split(region, needle).length - 1);
  }),
  removeprefix: defineMethod('prefix /', (text, prefix) => {
    const needle = removeSentinels(requireString(prefix, 'prefix'));
    return removeSentinels(text).startsWith(needle) ? createSlicer(text)(needle.length) : text;
  }),
  removesuffix: defineMethod('suffix /', (text, suffix) => {
    const [untagged, needle] = [removeSentinels(text), removeSentinels(requireString(suffix, 'suffix'))];
    return untagged.endsWith(needle) ? createSlicer(text)(0, untagged.length - needle.length) : text;
  }),
  replace: defineMethod('old new count?', (text, old, replacement, count = -1n) =>
    strings.replace(text, requireString(old, 'old'), requireString(replacement, 'new'), requireInteger(count, 'count')),
  ),
  join: defineMethod('iterable /', (separator, items) =>
    strings.join(
      Array.from(iterate(items), (item) => requireString(item, 'each item of join')),
      separator,
    ),
  ),
  format: interpolateBraces,
  upper: defineMethod('', (text) => text.toUpperCase()),
  lower: defineMethod('', (text) => text.toLowerCase()),
  capitalize: defineMethod('', strings.capitalize),
  title: defineMethod('', (text) => text.replace(/\p{Cased}+/gu, strings.capitalize)),
  islower: defineMethod('', strings.isLowerCase),
  isupper: defineMethod('', strings.isUpperCase),
  isspace: defineClassTest(strings.SPACE_CLASS),
  isalpha: defineClassTest('\\p{L}'),
  isalnum: defineClassTest('[\\p{L}\\p{N}]'),
  isdecimal: defineClassTest('\\p{Nd}'),
};
