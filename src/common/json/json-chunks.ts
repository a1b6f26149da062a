/** Part of a JSON text. In a value that is serialized, a Buffer or a boxed string is JSON text too. */
export type JsonChunk = string | Buffer;

/** A chunk of about this length takes under a millisecond to produce. */
const CHUNK_LENGTH = 2 ** 16;
const ESTIMATED_BYTES_PER_VALUE = 16;
const MAX_EAGER_ITEM_COUNT = 16;
const INTEGERS_PER_CHUNK = 2 ** 13;

/** An array whose items are computed while it is serialized, so that they are never all in memory. */
class LazyArray {
  readonly iterate: () => Iterable<unknown>;

  constructor(iterate: () => Iterable<unknown>) {
    this.iterate = iterate;
  }

  toJSON(): unknown[] {
    return [...this.iterate()];
  }
}

/** `items.map(convert)`, for a result that is only serialized. */
export function mapLazily<Item>(items: readonly Item[], convert: (item: Item) => unknown): object {
  if (items.length <= MAX_EAGER_ITEM_COUNT) return items.map(convert);
  return new LazyArray(() => items.values().map(convert));
}

/**
 * Stops counting once the estimate exceeds `limit`. A value that `JSON.stringify` cannot serialize exceeds any finite
 * `limit`.
 */
export function estimateJsonBytes(value: unknown, limit = Infinity): number {
  if (typeof value === 'string') return ESTIMATED_BYTES_PER_VALUE + value.length;
  if (typeof value !== 'object' || value === null) return ESTIMATED_BYTES_PER_VALUE;
  if (value instanceof String) return limit === Infinity ? value.length : Infinity;
  if (ArrayBuffer.isView(value) || value instanceof LazyArray) return Infinity;
  let byteCount = ESTIMATED_BYTES_PER_VALUE;
  if (Array.isArray(value) || value instanceof Map) {
    for (const item of value) {
      byteCount += estimateJsonBytes(item, limit - byteCount);
      if (byteCount > limit) break;
    }
    return byteCount;
  }
  for (const key in value) {
    byteCount += key.length + estimateJsonBytes(Reflect.get(value, key), limit - byteCount);
    if (byteCount > limit) break;
  }
  return byteCount;
}

/** Whether `JSON.stringify` can serialize `value` in one short step. */
export function isSmallJson(value: unknown): boolean {
  return estimateJsonBytes(value, CHUNK_LENGTH) <= CHUNK_LENGTH;
}

/** `JSON.stringify` in short steps, with typed arrays as arrays. `value` must not change before the last chunk. */
export function* serializeJson(value: unknown): Generator<JsonChunk, void> {
  if (isSmallJson(value)) return yield JSON.stringify(value);
  const output = { text: '' };
  yield* writeLargeValue(value, output);
  if (output.text !== '') yield output.text;
}

/** Text that has not been yielded yet. */
interface OutputBuffer {
  text: string;
}

function flushOutput(output: OutputBuffer): string {
  const { text } = output;
  output.text = '';
  return text;
}

function* writeLargeValue(value: unknown, output: OutputBuffer): Generator<JsonChunk, void> {
  if (typeof value === 'string') return yield* writeLongString(value, output);
  if (value instanceof String) {
    output.text += value;
    return;
  }
  if (value instanceof Buffer) {
    if (output.text !== '') yield flushOutput(output);
    return yield value;
  }
  if (value instanceof Int32Array) return yield* writeIntegers(value, output);
  const items = value instanceof LazyArray ? value.iterate() : isArrayLike(value) ? value : undefined;
  output.text += items ? '[' : '{';
  let separator = '';
  for (const itemOrKey of items ?? Object.keys(value as object)) {
    const member = items ? (itemOrKey ?? null) : Reflect.get(value as object, itemOrKey as string);
    if (member === undefined) continue;
    output.text += items ? separator : `${separator}${JSON.stringify(itemOrKey)}:`;
    separator = ',';
    if (isSmallJson(member)) output.text += JSON.stringify(member);
    else yield* writeLargeValue(member, output);
    if (output.text.length >= CHUNK_LENGTH) yield flushOutput(output);
  }
  output.text += items ? ']' : '}';
}

function isArrayLike(value: unknown): value is Iterable<unknown> {
  return Array.isArray(value) || ArrayBuffer.isView(value);
}

/** `join` is several times faster than serializing each item. */
function* writeIntegers(values: Int32Array, output: OutputBuffer): Generator<JsonChunk, void> {
  output.text += '[';
  for (let start = 0; start < values.length; start += INTEGERS_PER_CHUNK) {
    output.text += (start > 0 ? ',' : '') + values.subarray(start, start + INTEGERS_PER_CHUNK).join();
    if (output.text.length >= CHUNK_LENGTH) yield flushOutput(output);
  }
  output.text += ']';
}

function* writeLongString(text: string, output: OutputBuffer): Generator<JsonChunk, void> {
  output.text += '"';
  for (let start = 0; start < text.length;) {
    const splitsSurrogatePair = (text.codePointAt(start + CHUNK_LENGTH - 1) ?? 0) > 0xffff;
    const end = start + CHUNK_LENGTH + Number(splitsSurrogatePair);
    output.text += JSON.stringify(text.slice(start, end)).slice(1, -1);
    yield flushOutput(output);
    start = end;
  }
  output.text += '"';
}
