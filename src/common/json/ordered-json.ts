/**
 * JSON as Python parses it. An object is a `Map`, which keeps "10" before "2"; an integer beyond 2^53 is a bigint; and
 * a float with an integral value, such as `1.0`, is a boxed number. All three survive a structured clone.
 */
export type OrderedJson = null | boolean | number | bigint | string | IntegralFloat | OrderedJson[] | OrderedObject;
export type OrderedObject = Map<string, OrderedJson>;
type IntegralFloat = InstanceType<NumberConstructor>;

export const MAX_JSON_DEPTH = 128;
/** Python's own limit. Converting more digits than this takes more than linear time. */
const MAX_INTEGER_DIGITS = 4300;
const [QUOTE, BACKSLASH, COMMA, COLON, SPACE] = Buffer.from('"\\,: ');
/** V8 copies a shorter slice. A slice of this length or more would retain the entire text. */
const MIN_SHARED_SLICE_LENGTH = 13;
const LITERAL = /[^\s,\]}]+/y;

/** Throws a SyntaxError on text that is not JSON or is nested too deeply. */
export function parseOrderedJson(text: string): OrderedJson {
  JSON.parse(text);
  return parseValidJson(text);
}

/** `parseOrderedJson` for text that is known to be JSON. */
export function parseValidJson(text: string): OrderedJson {
  return new ValidJsonReader(text).readValue(0);
}

/** Reads text that `JSON.parse` has accepted, so it checks no syntax. */
class ValidJsonReader {
  private readonly text: string;
  private position = 0;

  constructor(text: string) {
    this.text = text;
  }

  readValue(depth: number): OrderedJson {
    const first = this.peek();
    if (first === '"') return this.readString();
    if (first !== '[' && first !== '{') return this.readLiteral();
    if (depth >= MAX_JSON_DEPTH) throw new SyntaxError(`JSON is nested more than ${MAX_JSON_DEPTH} levels deep`);
    this.position++;
    const container = first === '[' ? this.readItems(depth + 1) : this.readEntries(depth + 1);
    this.position++;
    return container;
  }

  private readItems(depth: number): OrderedJson[] {
    const items: OrderedJson[] = [];
    while (this.peek() !== ']') items.push(this.readValue(depth));
    return items;
  }

  private readEntries(depth: number): OrderedObject {
    const entries: OrderedObject = new Map();
    while (this.peek() !== '}') entries.set(this.readString(), this.readValue(depth));
    return entries;
  }

  private readString(): string {
    const start = this.position;
    const { text } = this;
    let end = start + 1;
    let hasEscapes = false;
    for (let code = text.charCodeAt(end); code !== QUOTE; code = text.charCodeAt(++end)) {
      if (code !== BACKSLASH) continue;
      hasEscapes = true;
      end++;
    }
    this.position = end + 1;
    const isPlain = !hasEscapes && end - start - 1 < MIN_SHARED_SLICE_LENGTH;
    return isPlain ? text.slice(start + 1, end) : JSON.parse(text.slice(start, end + 1));
  }

  private readLiteral(): OrderedJson {
    LITERAL.lastIndex = this.position;
    const literal = LITERAL.exec(this.text)![0];
    this.position += literal.length;
    const value: number | boolean | null = JSON.parse(literal);
    if (typeof value !== 'number') return value;
    if (/[.eE]/.test(literal)) return Number.isInteger(value) ? Object(value) : value;
    if (literal.length > MAX_INTEGER_DIGITS) throw new SyntaxError(`an integer has over ${MAX_INTEGER_DIGITS} digits`);
    return Number.isSafeInteger(value) ? value : BigInt(literal);
  }

  private peek(): string | undefined {
    let code = this.text.charCodeAt(this.position);
    while (code <= SPACE! || code === COMMA || code === COLON) code = this.text.charCodeAt(++this.position);
    return this.text[this.position];
  }
}

/** Converts ordered or unparsed JSON to what `JSON.parse` would return. Plain data is returned unchanged. */
export function toPlainJson(value: unknown): unknown {
  if (value instanceof String) return JSON.parse(value.valueOf());
  if (value instanceof Map) return Object.fromEntries(Array.from(value, ([key, item]) => [key, toPlainJson(item)]));
  if (Array.isArray(value)) return value.map(toPlainJson);
  return typeof value === 'bigint' || value instanceof Number ? Number(value) : value;
}
