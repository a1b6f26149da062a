import { JSON_NUMBER, LITERAL_SPELLINGS } from '../output-syntax.ts';
import { type Parser, TextReader } from './text-reader.ts';

const PUNCTUATION = [...'{}[],'];

/** The JSON text of a string, without its quotes. */
export function escapeJsonString(text: string): string {
  return JSON.stringify(text).slice(1, -1);
}

/** Converts the text of one value to JSON. */
export interface ValueConverter {
  push(text: string): void;
  end(): void;
}

/**
 * Converts one object or array in the notation of `DelimitedCallSyntax` to JSON, which it streams to `emit`. It stops
 * before any of `closingTags` outside a string. Malformed punctuation stays malformed. With `createConverter`, a
 * delimited member of the outermost object need not be a string.
 */
export function* convertDelimitedJson(
  reader: TextReader,
  delimiter: string,
  closingTags: readonly string[],
  emit: (json: string) => void,
  createConverter?: (key: string) => ValueConverter,
): Parser {
  const scalarEnds = [...PUNCTUATION, delimiter, '"', ...closingTags];
  const stringFollowers = [...'}],:', ...closingTags];
  const openBrackets: string[] = [];
  let expectsKey = false;
  let key = '';
  do {
    yield* reader.skipWhitespace();
    const token: string | undefined = yield* reader.peek(expectsKey ? scalarEnds : [...scalarEnds, ':']);
    if (token === undefined) {
      key = expectsKey ? yield* reader.readUntil([':', ...closingTags]) : '';
      const text = key + (yield* reader.readUntil(scalarEnds));
      emit(expectsKey ? convertMember(text) : convertScalar(text));
    } else if (closingTags.includes(token)) {
      return;
    } else if (reader.consume(token.length) === delimiter) {
      const isMember = openBrackets.length === 1 && !expectsKey;
      const value = isMember && createConverter ? createConverter(key) : startString(emit);
      yield* reader.streamUntil([delimiter], stringFollowers, (text) => value.push(text));
      value.end();
    } else if (token === '"') {
      // Models fall back on JSON's strings at times.
      emit(`"${yield* reader.readQuoted('"')}`);
    } else {
      emit(token === ',' || token === ':' ? `${token} ` : token);
      if (token === '{' || token === '[') openBrackets.push(token);
      else if (token === '}' || token === ']') openBrackets.pop();
    }
    expectsKey = (token === '{' || token === ',') && openBrackets.at(-1) === '{';
  } while (openBrackets.length > 0);
}

function startString(emit: (json: string) => void): ValueConverter {
  emit('"');
  return { push: (text) => emit(escapeJsonString(text)), end: () => emit('"') };
}

/** Parses a complete value. Returns `text` itself if it is malformed. */
export function parseDelimitedJson(text: string, delimiter: string): unknown {
  const reader = new TextReader();
  reader.text = `[${text}]`;
  let json = '';
  convertDelimitedJson(reader, delimiter, [], (delta) => (json += delta)).next();
  try {
    return JSON.parse(json)[0];
  } catch {
    return text;
  }
}

/** Converts a bare key, its colon and any bare value. Both the key and a bare string may contain colons. */
function convertMember(text: string): string {
  const lastColon = text.lastIndexOf(':');
  if (lastColon < 0) return JSON.stringify(text);
  const tail = text.slice(lastColon + 1).trim();
  const colon = tail === '' || !convertScalar(tail).startsWith('"') ? lastColon : text.indexOf(':');
  return `${JSON.stringify(text.slice(0, colon))}: ${convertScalar(text.slice(colon + 1))}`;
}

function convertScalar(paddedText: string): string {
  const text = paddedText.trim();
  return text === '' || JSON_NUMBER.test(text) ? text : (LITERAL_SPELLINGS.get(text) ?? JSON.stringify(text));
}
