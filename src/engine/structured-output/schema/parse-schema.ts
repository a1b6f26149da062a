/** For each double, the integers of a schema that round to it, as written. Only those beyond 2 ** 53 are listed. */
export type IntegerTexts = ReadonlyMap<unknown, ReadonlySet<string>>;

const LONG_INTEGER = /^-?\d{16,}$/;
const BOUND_KEYWORD = /^(?:m|exclusiveM)(?:in|ax)imum$/;

/** Keeps the digits that `JSON.parse` loses, so that a 64-bit id in `enum` or `const` is generated exactly. */
export function parseSchema(text: string): { document: unknown; integerTexts: IntegerTexts } {
  const integerTexts = new Map<unknown, Set<string>>();
  function recordInteger(key: string, value: unknown, { source = '' } = {}): unknown {
    if (LONG_INTEGER.test(source) && !Number.isSafeInteger(value) && !BOUND_KEYWORD.test(key)) {
      integerTexts.getOrInsert(value, new Set()).add(source);
    }
    return value;
  }
  // A reviver makes parsing several times slower.
  return { document: JSON.parse(text, /\d{16}/.test(text) ? recordInteger : undefined), integerTexts };
}
