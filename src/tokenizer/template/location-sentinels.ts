import { isHighSurrogate } from '../../common/surrogates.ts';
import { SENTINEL, SENTINELS } from '../jinja/sentinel.ts';
import { stripEnd } from '../jinja/strings.ts';
import { type Dict, isDict, isList, type Value } from '../jinja/values.ts';

const LOCATION_SENTINEL = new RegExp(`${SENTINEL}@(\\d+);`);

/** Reveals where a template renders the text before it. Client text is well formed, so it cannot contain one. */
export function createLocationSentinel(index: number): string {
  return `${SENTINEL}@${index};`;
}

/** The sentinels of the locations within one tool or message. */
export type LocationSentinels = { readonly sentinel: string; readonly offset?: number }[];

/** Returns a copy of `value` that contains `sentinels`, or undefined if it cannot contain them. */
export type Tagger = (value: Value, sentinels: string) => Value | undefined;

/** Appends `sentinels` to a tool's name, to its descriptions and to its schema's type, which most templates render. */
export function appendToToolFields(value: Value, sentinels: string, parentKey?: unknown): Value {
  if (!isDict(value)) return value;
  const isTagged = (key: unknown) =>
    key === 'description' ||
    (parentKey === 'function' && key === 'name') ||
    (parentKey === 'parameters' && key === 'type');
  return new Map(
    [...value].map(([key, field]) => [
      key,
      typeof field === 'string' && field !== '' && isTagged(key)
        ? field + sentinels
        : appendToToolFields(field, sentinels, key),
    ]),
  );
}

/** Appends `sentinels` to the last string, key or value, in the JSON of `value`. Undefined if it has no string. */
export function appendToLastString(value: Value, sentinels: string): Value | undefined {
  if (typeof value === 'string') return value + sentinels;
  const entries = isDict(value) ? [...value] : [];
  const last = isList(value) ? value.at(-1) : entries.at(-1)?.[1];
  if (last === undefined) return undefined;
  const tagged = appendToLastString(last, sentinels);
  if (isList(value)) return tagged && value.with(-1, tagged);
  const [key] = entries.at(-1)!;
  if (!tagged && isDict(last)) {
    // The key stays unchanged, because a template may look it up, as it does a tool call's empty `arguments`.
    const earlier = appendToLastString(new Map(entries.slice(0, -1)), sentinels);
    return earlier && new Map([...(earlier as Dict), [key, last]]);
  }
  return new Map(entries.with(-1, tagged ? [key, tagged] : [key + sentinels, last]));
}

export function appendSentinels(
  value: Value,
  sentinels: LocationSentinels,
  tagValue: Tagger = appendToLastString,
): Value {
  return sentinels.length === 0
    ? value
    : (tagValue(value, sentinels.map(({ sentinel }) => sentinel).join('')) ?? value);
}

/**
 * Never inserts into leading or trailing whitespace, which a template may trim, or into an empty text, which it may
 * test for.
 */
export function insertSentinels(content: string, sentinels: LocationSentinels): string {
  const end = sentinels.length > 0 ? stripEnd(content).length : 0;
  const start = content.length - content.trimStart().length;
  const insertions = sentinels.map(({ sentinel, offset = end }) => ({
    sentinel,
    position: Math.min(Math.max(offset, start), end),
  }));
  let [tagged, copiedEnd] = ['', 0];
  for (const { sentinel, position } of end > 0
    ? insertions.sort((left, right) => left.position - right.position)
    : []) {
    const insertionOffset = isHighSurrogate(content.charCodeAt(position - 1)) ? position - 1 : position;
    tagged += content.slice(copiedEnd, insertionOffset) + sentinel;
    copiedEnd = insertionOffset;
  }
  return tagged + content.slice(copiedEnd);
}

/**
 * Finds each location's offset in `text` from `taggedText`, a second rendering with location sentinels. The offset is 0
 * if the template omitted the location, and the last if it rendered several. If the sentinels changed the rendering, the locations within the changed range
 * move to its start.
 */
export function findLocationOffsets(text: string, taggedText: string, locationCount: number): number[] {
  const offsets = Array<number>(locationCount).fill(0);
  let strippedText = '';
  taggedText.split(LOCATION_SENTINEL).forEach((segment, index) => {
    if (index % 2 === 0) strippedText += segment.replace(SENTINELS, '');
    else offsets[Number(segment)] = strippedText.length;
  });
  if (strippedText === text) return offsets;
  let [prefixLength, suffixLength] = [0, 0];
  while (prefixLength < text.length && text[prefixLength] === strippedText[prefixLength]) prefixLength++;
  while (suffixLength < text.length - prefixLength && text.at(-suffixLength - 1) === strippedText.at(-suffixLength - 1))
    suffixLength++;
  return offsets.map((offset) => {
    const fromEnd = strippedText.length - offset;
    return offset > prefixLength && fromEnd <= suffixLength ? text.length - fromEnd : Math.min(offset, prefixLength);
  });
}
