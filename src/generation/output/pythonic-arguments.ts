import { escapeJsonString } from '../../common/parsing/delimited-json.ts';
import { PYTHON_QUOTES, streamPythonString } from '../../common/parsing/python-literal.ts';
import type { Parser, TextReader } from '../../common/parsing/text-reader.ts';
import { ALL_TYPES, type TypeSet } from './parameter-types.ts';
import { UnquotedValueConverter } from './unquoted-value.ts';

/** A schema's property names need not be identifiers. */
const KEY_CHARACTERS = /^[^=(),"'\n]*/;
const KEY_AFTER_COMMA = /,\s*([\w$@.:\x80-\uffff-]+)\s*$/;
/** vLLM's template for Gemma 3 omits the commas between arguments. */
const KEY_AFTER_LITERAL = /(?<=^-?[\d.]+|^true|^false|^null|[\]}])([a-zA-Z_][\w.-]*)$/;
const MAX_KEY_LENGTH = 256;

/** Whether the text after a call's `(` is a keyword argument or the closing parenthesis. It consumes only whitespace. */
export function* peekKeywordArguments(reader: TextReader): Parser<boolean> {
  yield* reader.skipWhitespace();
  for (; ; yield) {
    const text = reader.text.slice(0, MAX_KEY_LENGTH);
    const key = KEY_CHARACTERS.exec(text)![0];
    const next = text.charAt(key.length);
    if (next !== '' || text.length === MAX_KEY_LENGTH) return next === '=' || (key === '' && next === ')');
  }
}

/**
 * Converts the keyword arguments of a Python call to a JSON object, and consumes the closing parenthesis. Some templates
 * render strings without quotes, and models imitate that, so the schema decides the type of an unquoted value.
 */
export function* convertKeywordArguments(
  reader: TextReader,
  getTypes: (key: string) => TypeSet,
  emit: (json: string) => void,
): Parser {
  emit('{');
  for (let separator = ''; !(yield* reader.skip(')')); separator = ', ') {
    // Anything else is malformed, and leaves the JSON incomplete.
    if (!(yield* peekKeywordArguments(reader))) return;
    const key = (yield* reader.readUntil(['='])).trim();
    reader.consume(1);
    emit(`${separator}${JSON.stringify(key)}: `);
    yield* reader.skipWhitespace();
    if (PYTHON_QUOTES.includes(reader.text[0]!)) yield* convertString(reader, emit);
    else yield* convertUnquotedValue(reader, getTypes(key), emit);
    yield* reader.skipWhitespace();
    if (yield* reader.skip(',')) yield* reader.skipWhitespace();
  }
  emit('}');
}

function* convertString(reader: TextReader, emit: (json: string) => void): Parser {
  const tripleQuote = reader.text[0]!.repeat(3);
  const quote = (yield* reader.skip(tripleQuote)) ? tripleQuote : reader.consume(1);
  emit('"');
  yield* streamPythonString(reader, quote, (text) => emit(escapeJsonString(text)));
  emit('"');
}

/** Stops before the next key or the closing parenthesis. */
function* convertUnquotedValue(reader: TextReader, types: TypeSet, emit: (json: string) => void): Parser {
  // Outside a container, a quote is an apostrophe or part of the text.
  const isContainer = '[{('.includes(reader.text[0]!);
  const isOnlyString = types.size === 1 && types.has('string');
  const markers = isContainer && !isOnlyString ? [...'=()[]{}"\''] : [...'=()'];
  let [text, marker, depth] = ['', '', 0];
  for (;;) {
    const segment = yield* reader.readUntil(markers);
    // Slicing `text` instead would flatten it at every marker.
    const latestText = marker + segment;
    text += segment;
    marker = reader.text[0]!;
    if (depth === 0 && marker === ')') break;
    const tail = depth === 0 && marker === '=' ? latestText.slice(-MAX_KEY_LENGTH) : '';
    const nextKey = KEY_AFTER_COMMA.exec(tail) ?? (isOnlyString ? null : KEY_AFTER_LITERAL.exec(tail));
    if (nextKey) {
      reader.text = nextKey[1] + reader.text;
      text = text.slice(0, -nextKey[0].length);
      break;
    }
    reader.consume(1);
    if ('([{'.includes(marker)) depth++;
    else if (')]}'.includes(marker)) depth = Math.max(0, depth - 1);
    text += PYTHON_QUOTES.includes(marker) ? marker + (yield* reader.readQuoted(marker)) : marker;
  }
  const value = new UnquotedValueConverter(isOnlyString ? types : ALL_TYPES, emit);
  // The last argument may have a trailing comma, and a tuple is an array.
  value.push(
    isOnlyString
      ? text
      : text
          .trimEnd()
          .replace(/,$/, '')
          .replace(/^\((.*)\)$/s, '[$1]'),
  );
  value.end();
}
