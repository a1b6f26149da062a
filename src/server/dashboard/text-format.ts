import { formatCount } from '../../common/format.ts';
import type { CacheReason, MissCause, WarningKind } from '../../observability/explain/explanation.ts';

/** Two texts are considered to have resynchronized once they match for this many characters. */
const MIN_RESYNC_LENGTH = 16;

const timeFormat = new Intl.DateTimeFormat('en-GB', { timeStyle: 'medium' });
const dollarFormat = new Intl.NumberFormat('en-US', {
  style: 'currency',
  currency: 'USD',
  maximumSignificantDigits: 3,
});

export const formatTime = (ms: number) => timeFormat.format(ms);
export const formatDollars = (amount: number) => dollarFormat.format(amount);
export const formatEnumValue = (code: MissCause | CacheReason | WarningKind) => code.replaceAll('_', ' ');

/** The two largest units, such as "4 min 59 s". */
export function formatDuration(ms: number): string {
  const seconds = Math.max(0, Math.floor(ms / 1000));
  const [minutes, hours, days] = [60, 3600, 86_400].map((unitSeconds) => Math.floor(seconds / unitSeconds));
  if (days) return `${formatCount(days)} d ${hours! % 24} h`;
  if (hours) return `${hours} h ${minutes! % 60} min`;
  return minutes ? `${minutes} min ${seconds % 60} s` : `${seconds} s`;
}

/** The text of a node, a segment or a lease or, if the server withholds that, its owner. */
export function formatPreview({ text, tenant, start = 0 }: { text?: string; tenant?: string; start?: number }): string {
  if (text !== undefined) return (start > 0 ? '…' : '') + escapeInvisibleCharacters(text);
  return tenant === undefined ? 'public prefix' : tenant || 'salted prompt';
}

/** Replaces control, zero-width and bidirectional formatting characters with visible symbols. */
export function escapeInvisibleCharacters(text: string): string {
  return text.replace(/[\p{Cc}\p{Bidi_Control}\u00a0\u200b\ufeff]/gu, (character) => {
    const symbol = { '\n': '↵', '\t': '⇥', '\r': '␍' }[character];
    return symbol ?? `‹${character.codePointAt(0)!.toString(16).toUpperCase().padStart(4, '0')}›`;
  });
}

/** In UTF-16 code units. It never splits a surrogate pair. */
export function getCommonPrefixLength(first: string, second: string): number {
  let length = 0;
  for (const character of first) {
    if (!second.startsWith(character, length)) break;
    length += character.length;
  }
  return length;
}

/** The length of each side before the two resynchronize, or its full length if they never do. */
export function getChangedLengths({ previous, current }: Record<'previous' | 'current', string>) {
  let length = 0;
  for (const character of current.slice(0, -MIN_RESYNC_LENGTH)) {
    const index = previous.indexOf(current.slice(length, length + MIN_RESYNC_LENGTH));
    if (index >= 0) return { previous: index, current: length };
    length += character.length;
  }
  return { previous: previous.length, current: current.length };
}
