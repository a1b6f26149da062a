import { LITERAL_SPELLINGS } from '../output-syntax.ts';
import type { Parser, TextReader } from './text-reader.ts';

export const PYTHON_QUOTES = ['"""', "'''", '"', "'"];

/** JSON's `\/` is included, because some templates write JSON strings in Python calls. */
const SIMPLE_ESCAPES = new Map(
  Object.entries({ n: '\n', r: '\r', t: '\t', b: '\b', f: '\f', v: '\v', a: '\x07', '\n': '' }).concat(
    [...`\\'"/`].map((character) => [character, character]),
  ),
);
const HEX_DIGIT_COUNTS: Readonly<Record<string, number>> = { x: 2, u: 4, U: 8 };
const ESCAPES = /\\(?:x[\da-fA-F]{2}|u[\da-fA-F]{4}|U00(?:0[\da-fA-F]|10)[\da-fA-F]{4}|.)/gs;
/** What differs from JSON: a string, which may be unterminated, a constant, a tuple's bracket or a trailing comma. */
const PYTHON_TOKENS =
  /'([^'\\]*(?:\\.[^'\\]*)*)'?|"([^"\\]*(?:\\.[^"\\]*)*)"?|\b(?:True|False|None)\b|[()]|,(?=\s*[\]})])/gs;
const JSON_PUNCTUATION: Readonly<Record<string, string>> = { '(': '[', ')': ']', ',': '' };

/** Rewrites a Python literal in JSON's syntax. The result is valid JSON only if `text` is a literal. */
export function convertPythonLiteral(text: string): string {
  return text.replace(PYTHON_TOKENS, (token, singleQuoted?: string, doubleQuoted?: string) => {
    const body = singleQuoted ?? doubleQuoted;
    if (body === undefined) return JSON_PUNCTUATION[token] ?? LITERAL_SPELLINGS.get(token)!;
    return token.length === body.length + 2 ? JSON.stringify(decodeEscapes(body)) : token;
  });
}

/** Streams the value of the string literal that `quote` has opened, and consumes its closing quote. */
export function* streamPythonString(reader: TextReader, quote: string, onText: (text: string) => void): Parser {
  for (;;) {
    const { index, marker } = reader.findMarker([quote, '\\']);
    if (index > 0) onText(reader.consume(index));
    if (marker === quote) return void reader.consume(quote.length);
    const digitCount = HEX_DIGIT_COUNTS[reader.text.charAt(1)] ?? 0;
    const digits = /^[\da-fA-F]*/.exec(reader.text.slice(2, 2 + digitCount))![0];
    const isIncomplete =
      reader.text.length < 2 || (digits.length < digitCount && reader.text.length === 2 + digits.length);
    if (marker === undefined || isIncomplete) yield;
    else onText(decodeEscapes(reader.consume(2 + digits.length)));
  }
}

/** As in Python, an unknown escape keeps its backslash. */
function decodeEscapes(text: string): string {
  return text.replace(ESCAPES, (sequence) =>
    sequence.length > 2
      ? String.fromCodePoint(Number.parseInt(sequence.slice(2), 16))
      : (SIMPLE_ESCAPES.get(sequence[1]!) ?? sequence),
  );
}
