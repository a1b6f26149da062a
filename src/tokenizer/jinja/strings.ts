import { checkDeadline } from './deadline.ts';
import { createSlicer, removeSentinels, splitCodePoints } from './sentinel.ts';
import { checkLength } from './values.ts';

/** What Python's `str.isspace` accepts. JavaScript's `trim` differs on six characters. */
const SPACES =
  '\t\n\v\f\r\x1c\x1d\x1e\x1f \x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u2028\u2029\u202f\u205f\u3000';
export const SPACE_CLASS = `[${SPACES}]`;
const WORDS = new RegExp(`[^${SPACES}]+`, 'g');
const LINE_BREAK_CHARACTERS = '\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029';
const LINE_BREAKS = new RegExp(`\r\n|[${LINE_BREAK_CHARACTERS}]`, 'g');
const TITLECASE_LETTERS = 'ǅǈǋǲᾈᾉᾊᾋᾌᾍᾎᾏᾘᾙᾚᾛᾜᾝᾞᾟᾨᾩᾪᾫᾬᾭᾮᾯᾼῌῼ';

export function stripEnd(text: string, characters = SPACES): string {
  const untagged = removeSentinels(text);
  let end = untagged.length;
  while (end > 0) {
    checkDeadline();
    const start = end - (untagged.codePointAt(end - 2)! > 0xffff ? 2 : 1);
    if (!characters.includes(untagged.slice(start, end))) break;
    end = start;
  }
  return end === untagged.length ? text : createSlicer(text)(0, end);
}

export function stripStart(text: string, characters = SPACES): string {
  let start = 0;
  for (const character of removeSentinels(text)) {
    checkDeadline();
    if (!characters.includes(character)) break;
    start += character.length;
  }
  return start === 0 ? text : createSlicer(text)(start);
}

export function strip(text: string, characters?: string): string {
  return stripStart(stripEnd(text, characters), characters);
}

/** Python's `str.split`, or with `fromEnd` its `str.rsplit`. A negative `maxCount` is no limit. */
export function split(text: string, separator: string | undefined, maxCount = -1, fromEnd = false): string[] {
  if (separator === '') throw new Error('the separator must not be empty');
  const limit = maxCount < 0 ? Infinity : maxCount;
  if (separator === undefined) return splitWords(text, limit, fromEnd);
  const [untagged, needle, slice] = [removeSentinels(text), removeSentinels(separator), createSlicer(text)];
  const parts: string[] = [];
  let [start, end] = [0, untagged.length];
  while (parts.length < limit && end - start >= needle.length) {
    const index = fromEnd ? untagged.lastIndexOf(needle, end - needle.length) : untagged.indexOf(needle, start);
    if (index < 0) break;
    parts.push(fromEnd ? slice(index + needle.length, end) : slice(start, index));
    if (fromEnd) end = index;
    else start = index + needle.length;
  }
  parts.push(slice(start, end));
  return fromEnd ? parts.reverse() : parts;
}

function splitWords(text: string, limit: number, fromEnd: boolean): string[] {
  const matches = [...text.matchAll(WORDS)];
  const words = matches.map(([word]) => word);
  if (words.length <= limit) return words;
  if (!fromEnd) return [...words.slice(0, limit), text.slice(matches[limit]!.index)];
  const last = matches.at(-limit - 1)!;
  return [text.slice(0, last.index + last[0].length), ...words.slice(words.length - limit)];
}

export function splitLines(text: string, keepEnds = false): string[] {
  const lines: string[] = [];
  let start = 0;
  for (const { index, 0: lineBreak } of text.matchAll(LINE_BREAKS)) {
    lines.push(text.slice(start, keepEnds ? index + lineBreak.length : index));
    start = index + lineBreak.length;
  }
  return start < text.length ? [...lines, text.slice(start)] : lines;
}

export function join(parts: readonly string[], separator: string): string {
  checkLength(parts.reduce((length, part) => length + part.length, separator.length * (parts.length - 1)));
  return parts.join(separator);
}

/** Python's `str.replace`. A negative `maxCount` is no limit. */
export function replace(text: string, old: string, replacement: string, maxCount: number): string {
  if (old !== '') return join(split(text, old, maxCount), replacement);
  const parts = ['', ...splitCodePoints(text), ''];
  return join(
    maxCount < 0 || maxCount >= parts.length ? parts : [...parts.slice(0, maxCount), parts.slice(maxCount).join('')],
    replacement,
  );
}

/** The first character in title case, and the others in lower case. */
export function capitalize(text: string): string {
  const [first = ''] = text;
  return toTitleCase(first) + text.toLowerCase().slice(first.toLowerCase().length);
}

function toTitleCase(character: string): string {
  if (!/\p{Changes_When_Titlecased}/u.test(character)) return character;
  const letter = [...TITLECASE_LETTERS].find((candidate) => candidate.toLowerCase() === character.toLowerCase());
  if (letter) return letter;
  // Ligatures expand to several letters, and a Greek iota subscript stays a subscript.
  const expanded = character.toUpperCase().replace(/(?<=.)\u0399$/, '\u0345');
  return expanded.replace(/(?<=\p{Cased}).+/u, (rest) => rest.toLowerCase());
}

export const isLowerCase = (text: string) => /\p{Lowercase}/u.test(text) && !/[\p{Uppercase}\p{Lt}]/u.test(text);
export const isUpperCase = (text: string) => /\p{Uppercase}/u.test(text) && !/[\p{Lowercase}\p{Lt}]/u.test(text);
