import { compareValues } from './comparison.ts';
import { checkDeadline } from './deadline.ts';
import { SENTINEL, SENTINELS } from './sentinel.ts';
import {
  asString,
  Collection,
  createTypeError,
  isDict,
  isList,
  isTuple,
  Markup,
  Undefined,
  type Value,
} from './values.ts';

export interface JsonStyle {
  readonly indent?: string;
  readonly separators?: readonly string[];
  readonly sortKeys: boolean;
  readonly asciiOnly: boolean;
}

const REPR_ESCAPES: Record<string, string> = {
  '\n': '\\n',
  '\r': '\\r',
  '\t': '\\t',
  '\\': '\\\\',
  ' ': ' ',
  [SENTINEL]: SENTINEL,
};
const HTML_ESCAPES: Record<string, string> = { '&': '&amp;', '<': '&lt;', '>': '&gt;', "'": '&#39;', '"': '&#34;' };

/** Python's `str`. */
export function toPythonString(value: Value): string {
  return asString(value) ?? (value instanceof Undefined ? '' : toPythonRepr(value));
}

/** Python's `repr`. Throws for generators and functions, of which Python prints a memory address. */
export function toPythonRepr(value: Value): string {
  checkDeadline();
  if (typeof value === 'string') return formatString(value);
  if (typeof value === 'boolean') return value ? 'True' : 'False';
  if (typeof value === 'bigint') return String(value);
  if (typeof value === 'number') return formatFloat(value);
  if (value === null) return 'None';
  if (isList(value)) return `[${value.map(toPythonRepr).join(', ')}]`;
  if (isDict(value)) return `{${Array.from(value, (entry) => entry.map(toPythonRepr).join(': ')).join(', ')}}`;
  if (value instanceof Undefined) return 'Undefined';
  if (value instanceof Markup) return `Markup(${formatString(value.text)})`;
  if (!(value instanceof Collection) || value.typeName === 'range') throw createTypeError('printing', value);
  const { typeName, items } = value;
  if (typeName !== 'tuple') return `${typeName}(${toPythonRepr(items)})`;
  return `(${items.map(toPythonRepr).join(', ')}${items.length === 1 ? ',' : ''})`;
}

function formatString(text: string): string {
  const quote = text.includes("'") && !text.includes('"') ? '"' : "'";
  const escaped = text.replace(
    /[\\\p{C}\p{Z}]/gu,
    (character) => REPR_ESCAPES[character] ?? escapeCodePoint(character),
  );
  return quote + escaped.replaceAll(quote, `\\${quote}`) + quote;
}

export function escapeCodePoint(character: string): string {
  const code = character.codePointAt(0)!;
  const [letter, width] = code < 0x100 ? ['x', 2] : code < 0x10000 ? ['u', 4] : ['U', 8];
  return `\\${letter}${code.toString(16).padStart(width, '0')}`;
}

function formatFloat(number: number): string {
  if (!Number.isFinite(number)) return String(number).replace('Infinity', 'inf').toLowerCase();
  if (Object.is(number, -0)) return '-0.0';
  const magnitude = Math.abs(number);
  if (magnitude >= 1e16 || (magnitude < 1e-4 && magnitude > 0))
    return number.toExponential().replace(/(?<=e[+-])\d$/, '0$&');
  return Number.isInteger(number) ? `${number}.0` : String(number);
}

/** MarkupSafe's `escape`. */
export function escapeHtml(value: Value): string {
  if (value instanceof Markup) return value.text;
  return toPythonString(value).replace(/[&<>'"]/g, (character) => HTML_ESCAPES[character]!);
}

/** Python's `json.dumps`. */
export function toPythonJson(value: Value, style: JsonStyle, linePrefix = '\n'): string {
  checkDeadline();
  const text = asString(value);
  if (text !== undefined) return formatJsonString(text, style);
  const { indent } = style;
  const [comma = ', ', colon = ': '] = style.separators ?? (indent === undefined ? [] : [',']);
  const inner = linePrefix + (indent ?? '');
  let members: string[];
  if (isDict(value)) {
    const keys = [...value.keys()];
    if (style.sortKeys) keys.sort(compareValues);
    members = keys.map((key) => {
      const name = formatJsonString(asString(key) ?? formatJsonScalar(key), style);
      return name + colon + toPythonJson(value.get(key)!, style, inner);
    });
  } else if (isList(value) || isTuple(value)) {
    members = (isList(value) ? value : value.items).map((item) => toPythonJson(item, style, inner));
  } else return formatJsonScalar(value);
  const body =
    indent === undefined || members.length === 0
      ? members.join(comma)
      : inner + members.join(comma + inner) + linePrefix;
  return isDict(value) ? `{${body}}` : `[${body}]`;
}

function formatJsonScalar(value: Value): string {
  if (typeof value === 'object' && value !== null) throw createTypeError('tojson', value);
  return typeof value === 'number' && Number.isFinite(value) ? formatFloat(value) : String(value);
}

function formatJsonString(text: string, style: JsonStyle): string {
  if (!text.isWellFormed()) {
    const segments = text
      .split(SENTINELS)
      .map((segment) => formatJsonString(segment.toWellFormed(), style).slice(1, -1));
    return `"${segments.join(SENTINEL)}"`;
  }
  const json = JSON.stringify(text);
  if (!style.asciiOnly) return json;
  return json.replace(/[\x7f-\uffff]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`);
}
