/** The text around the first difference between two prompts. */
export interface Excerpt {
  readonly shared: string;
  readonly previous: string;
  readonly current: string;
}

const MONTHS =
  'Jan(uary)?|Feb(ruary)?|Mar(ch)?|Apr(il)?|May|June?|July?|Aug(ust)?|Sep(t|tember)?|Oct(ober)?|Nov(ember)?|Dec(ember)?';

const toGlobalPatterns = (...patterns: RegExp[]) => patterns.map((pattern) => new RegExp(pattern, 'g'));

const TIMESTAMP_PATTERNS = toGlobalPatterns(
  /(?<!\d)\d{4}-\d\d-\d\d([T _]\d\d[:-]\d\d([:-]\d\d([.,]\d+)?)?)?/,
  /(?<![\d.])(\d{1,2}[/.]\d{1,2}[/.]\d{4}|\d{4}[/.]\d{1,2}[/.]\d{1,2}|\d{1,2}\/\d{1,2}\/\d\d)(?!\d)/,
  /(?<![\d:])\d{1,2}:\d\d(:\d\d(\.\d+)?)?(?!\d)/,
  /\d{4}年\d{1,2}月(\d{1,2}日)?/,
  /\b20\d{6}T?\d{6}/,
  // Unix time in seconds or milliseconds.
  /\b[12]\d{9}(\d{3}|\.\d+)?\b/,
  /\b(Mon|Tues?|Wed(nes)?|Thu(rs)?|Fri|Sat(ur)?|Sun)(day)?\b/,
  new RegExp(`\\b(\\d{1,2}(st|nd|rd|th)? )?(${MONTHS})\\b\\.?,? +\\d{1,4}(st|nd|rd|th)?(,? \\d{4})?`),
  /\b\d+ (second|minute|hour|day)s? ago/,
);

const IDENTIFIER_PATTERNS = toGlobalPatterns(
  /\b[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}/,
  /[\w.+-]+@[\w.-]+/,
  // A long number, a reference such as #12, or a word with both letters and digits.
  /\b\d{4,}\b|#\d+|\b(?=[\w-]*\d)(?=[\w-]*[a-zA-Z])[\w-]{5,}/,
  /([Uu]ser|[Nn]ame|[Cc]ustomer|[Aa]ccount|[Tt]enant|[Tt]ier|[Pp]lan|[Rr]ole|[Ss]ession|[Rr]equest|[Tt]race|\b[Ii][Dd]|_id|Id|ID)"?( is|:|=|>) ?[^\n]{1,40}/,
  /[\w-]+ (tier|plan|customer|subscription)\b/,
  // A capitalized word inside a sentence is most likely a name.
  /(?<=[a-z,] )[A-Z][a-z]+( [A-Z][a-z]+)?/,
);

/** Classifies the value that contains the first difference, if it is of the same kind in both prompts. */
export function classifyChangedValue({ shared, previous, current }: Excerpt): 'timestamp' | 'identifier' | undefined {
  const matchesAtDifference = (patterns: readonly RegExp[], suffix: string) =>
    patterns
      .flatMap((pattern) => [...(shared + suffix).matchAll(pattern)])
      .some(({ index, 0: { length } }) => index <= shared.length && index + length >= shared.length);
  if (matchesAtDifference(TIMESTAMP_PATTERNS, previous) && matchesAtDifference(TIMESTAMP_PATTERNS, current))
    return 'timestamp';
  return matchesAtDifference(IDENTIFIER_PATTERNS, previous) && matchesAtDifference(IDENTIFIER_PATTERNS, current)
    ? 'identifier'
    : undefined;
}

export function containsTimestamp(text: string): boolean {
  return TIMESTAMP_PATTERNS.some((pattern) => text.search(pattern) >= 0);
}

/** Returns the length of the prefix of `current` that matches `previous` when whitespace is ignored. */
export function getMatchLengthIgnoringWhitespace(previous: string, current: string): number {
  let [previousIndex, currentIndex] = [0, 0];
  for (;;) {
    if (currentIndex < current.length && previous.charCodeAt(previousIndex) === current.charCodeAt(currentIndex)) {
      previousIndex++;
      currentIndex++;
    } else if (previousIndex < previous.length && isWhitespace(previous.charCodeAt(previousIndex))) previousIndex++;
    else if (currentIndex < current.length && isWhitespace(current.charCodeAt(currentIndex))) currentIndex++;
    else return currentIndex;
  }
}

function isWhitespace(code: number): boolean {
  return code < 0x80 ? code === 0x20 || (code >= 0x09 && code <= 0x0d) : /[\s\u200b]/.test(String.fromCharCode(code));
}
