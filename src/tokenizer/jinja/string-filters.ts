import { modulo, multiply } from './arithmetic.ts';
import { createDict } from './comparison.ts';
import { escapeHtml, toPythonJson, toPythonString } from './python-format.ts';
import { type Builtin, defineBuiltin } from './signature.ts';
import { readOptionalString } from './string-methods.ts';
import { capitalize, join, replace, SPACE_CLASS, splitLines, strip } from './strings.ts';
import {
  asString,
  createTuple,
  createTypeError,
  isTruthy,
  iterate,
  Markup,
  preserveMarkup,
  requireInteger,
  requireString,
  type Value,
} from './values.ts';

/** The words of the `title` filter, which differ from those of `str.title`. */
const TITLE_WORDS = new RegExp(`([^${SPACE_CLASS}[\\-\\(\\{\\[<]])([^${SPACE_CLASS}[\\-\\(\\{\\[<]]*)`, 'gv');

function defineTransform(signature: string, transform: (text: string, ...values: Value[]) => string): Builtin {
  return defineBuiltin(signature, (value, ...values) =>
    preserveMarkup(value, transform(toPythonString(value), ...values)),
  );
}

/** A string, or a number of spaces. */
const readIndentation = (width: Value) => asString(width) ?? (multiply(' ', width) as string);

function indent(value: Value, width: Value = 4n, first: Value = false, blank: Value = false): Value {
  const text = asString(value);
  if (text === undefined) throw createTypeError('indent', value);
  const indentation = readIndentation(width);
  const lines = splitLines(`${text}\n`).map((line, index) => {
    const isIndented = index === 0 ? isTruthy(first) : line !== '' || isTruthy(blank);
    return isIndented ? indentation + line : line;
  });
  return preserveMarkup(value, join(lines, '\n'));
}

/** transformers replaces Jinja's filter with `json.dumps`. */
function toJson(
  value: Value,
  asciiOnly: Value = false,
  width: Value = null,
  separators: Value = null,
  sortKeys: Value = false,
): string {
  const pair =
    separators === null ? undefined : Array.from(iterate(separators), (item) => requireString(item, 'a separator'));
  if (pair && pair.length !== 2) throw new TypeError(`separators must have 2 items, got ${pair.length}`);
  return toPythonJson(value, {
    asciiOnly: isTruthy(asciiOnly),
    indent: width === null || asString(value) !== undefined ? undefined : readIndentation(width),
    separators: pair,
    sortKeys: isTruthy(sortKeys),
  });
}

const escapeFilter = defineBuiltin('', (value) => new Markup(escapeHtml(value)));

export const STRING_FILTERS: Record<string, Builtin> = {
  string: defineTransform('', (text) => text),
  upper: defineTransform('', (text) => text.toUpperCase()),
  lower: defineTransform('', (text) => text.toLowerCase()),
  capitalize: defineTransform('', capitalize),
  trim: defineTransform('chars?', (text, chars = null) => strip(text, readOptionalString(chars, 'chars'))),
  title: defineBuiltin('', (value) =>
    toPythonString(value).replace(
      TITLE_WORDS,
      (_, first: string, rest: string) => first.toUpperCase() + rest.toLowerCase(),
    ),
  ),
  replace: defineBuiltin('old new count?', (value, old, replacement, count = null) =>
    replace(
      toPythonString(value),
      toPythonString(old),
      toPythonString(replacement),
      requireInteger(count ?? -1n, 'count'),
    ),
  ),
  format(value, { positional, keywords }) {
    if (positional.length > 0 && keywords.size > 0)
      throw new TypeError('format takes positional or keyword arguments, not both');
    return modulo(
      preserveMarkup(value, toPythonString(value)),
      keywords.size > 0 ? createDict(keywords) : createTuple(positional),
    );
  },
  wordcount: defineBuiltin('', (value) => BigInt(toPythonString(value).match(/[\p{L}\p{N}_]+/gu)?.length ?? 0)),
  indent: defineBuiltin('width? first? blank?', indent),
  tojson: defineBuiltin('ensure_ascii? indent? separators? sort_keys?', toJson),
  safe: defineBuiltin('', (value) => new Markup(toPythonString(value))),
  escape: escapeFilter,
  e: escapeFilter,
};
