/**
 * An escape, a character class, a Python group or quantifier, a quantifier, or a brace or bracket that is a literal. A
 * class's leading `]` is a member, as in `[^]]`, if ECMAScript's reading would leave the next `]` unmatched.
 */
const PATTERN_TOKEN =
  /\\(?:[pPu]\{[^}]*\}|.)|\[\^?\](?:[^[\]\\]|\\.)*\]|\[(?:[^\]\\]|\\.)*\]|\(\?P<|\(\?P=\w+\)|\{\d+(?:,\d*)?\}|\{,\d+\}|[{}\]]/gsu;
const CLASS_TOKEN = /\\[dDsSwW]-|-\\[dDsSwW]|\\.|\](?!$)/gsu;
/** A POSIX class, a one-letter or named property, a braced or eight-digit code point, or any other escape. */
const RUST_TOKEN = /\[:([a-z]+):\]|\\([pP])(?:([A-Z])|\{(\w+)\})|\\x\{(\w+)\}|\\U(\p{AHex}{8})|\\./gsu;
const POSIX_CLASSES = new Map(
  Object.entries({
    alnum: '0-9A-Za-z',
    alpha: 'A-Za-z',
    ascii: String.raw`\x00-\x7f`,
    blank: String.raw`\t\x20`,
    cntrl: String.raw`\x00-\x1f\x7f`,
    digit: '0-9',
    graph: '!-~',
    lower: 'a-z',
    print: ' -~',
    punct: String.raw`!-/:-@\x5b-\x60\x7b-~`,
    space: String.raw`\x20\t-\r`,
    upper: 'A-Z',
    word: '_0-9A-Za-z',
    xdigit: '0-9A-Fa-f',
  }),
);
const LEADING_FLAGS = /^\(\?([ims]+)\)/;
const ANCHORS = new Map([
  [String.raw`\A`, '(?-m:^)'],
  [String.raw`\Z`, '(?-m:$)'],
  [String.raw`\z`, '(?-m:$)'],
]);

/**
 * A schema's `pattern` in the syntax of Unicode mode, for the grammar and for validation alike. A pattern that this
 * mode rejects is read as Python's, as legacy JavaScript or as Rust's, which Pydantic uses: `(?i)`, `(?P<name>…)`, `\A`,
 * `\Z`, `\_`, `[\w-.]`, `[[:alpha:]]` and `\p{Han}`. Throws a SyntaxError if it is none of these.
 */
export function normalizePattern(pattern: string): string {
  try {
    return new RegExp(pattern, 'u').source;
  } catch {
    const [prefix = '', flags] = LEADING_FLAGS.exec(pattern) ?? [];
    const body = pattern
      .slice(prefix.length)
      .replace(RUST_TOKEN, translateRustToken)
      .replace(PATTERN_TOKEN, translateToken);
    return new RegExp(flags ? `(?${flags}:${body})` : body, 'u').source;
  }
}

export function compilePattern(pattern: string): RegExp {
  // The branch that never matches disables V8's shortcut for end-anchored patterns, by which `[^a]$` misses "😀".
  return new RegExp(`${normalizePattern(pattern)}|(?!)`, 'u');
}

function translateRustToken(
  token: string,
  ...[className, sign, letter, name, bracedDigits, fixedDigits]: (string | undefined)[]
): string {
  if (className) return POSIX_CLASSES.get(className) ?? token;
  if (letter) return `\\${sign}{${letter}}`;
  if (name && isScriptName(name)) return `\\${sign}{Script=${name}}`;
  const codePoint = bracedDigits ?? fixedDigits;
  return codePoint ? `\\u{${codePoint}}` : token;
}

function isScriptName(name: string): boolean {
  try {
    return new RegExp(`\\p{Script=${name}}`, 'u').unicode;
  } catch {
    return false;
  }
}

function translateToken(token: string): string {
  if (token.startsWith('\\')) return ANCHORS.get(token) ?? translateEscape(token);
  if (token.startsWith('[')) return token.replace(CLASS_TOKEN, translateClassToken);
  if (token === '(?P<') return '(?<';
  if (token.startsWith('(?P=')) return `\\k<${token.slice(4, -1)}>`;
  if (token.startsWith('{,')) return `{0${token.slice(1)}`;
  return token.length === 1 ? `\\${token}` : token;
}

function translateClassToken(token: string): string {
  if (token === ']') return '\\]';
  return token.length === 3 && token.includes('-') ? token.replace('-', '\\-') : translateEscape(token);
}

function translateEscape(token: string): string {
  return /^\\[a-zA-Z0-9]/.test(token) ? token : `\\u{${token.codePointAt(1)!.toString(16)}}`;
}
