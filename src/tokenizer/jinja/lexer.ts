import { escapeCodePoint } from './python-format.ts';
import { SPACE_CLASS, stripEnd } from './strings.ts';

export interface Token {
  /** A `symbol` is an operator or a tag delimiter. */
  readonly type: 'text' | 'name' | 'string' | 'integer' | 'float' | 'symbol' | 'end';
  readonly value: string;
  /** Offset in the source, after newline normalization. */
  readonly offset: number;
}

const SPACES = `${SPACE_CLASS}*`;
const DIGITS = String.raw`\d+(?:_\d+)*`;
/** `-` strips all following whitespace. `trim_blocks` strips one newline, unless `+` disables it. */
const buildBlockEndPattern = (delimiter: string) =>
  `(?:\\+${delimiter}\\}|-${delimiter}\\}${SPACES}|${delimiter}\\}\\n?)`;

const TAG_START = /\{([{%#])([-+]?)/g;
const RAW_START = new RegExp(`${SPACES}raw${SPACES}(?:-%\\}${SPACES}|%\\})`, 'y');
const RAW_END = new RegExp(`\\{(%)([-+]?)${SPACES}endraw${SPACES}${buildBlockEndPattern('%')}`, 'g');
const COMMENT_END = new RegExp(buildBlockEndPattern('#'), 'g');
const STATEMENT_END = new RegExp(buildBlockEndPattern('%'), 'y');
const EXPRESSION_END = new RegExp(`-\\}\\}${SPACES}|\\}\\}`, 'y');
const WHITESPACE = new RegExp(SPACES, 'y');
const TOKEN_PATTERNS = [
  ['float', new RegExp(`(?<!\\.)${DIGITS}(?:(?:\\.${DIGITS})?e[-+]?${DIGITS}|\\.${DIGITS})`, 'iy')],
  ['integer', /0b(?:_?[01])+|0o(?:_?[0-7])+|0x(?:_?[\da-f])+|[1-9](?:_?\d)*|0(?:_?0)*/iy],
  ['name', /[\p{XID_Start}_]\p{XID_Continue}*/uy],
  ['string', /'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*"/sy],
  ['symbol', /\*\*|\/\/|[=!<>]=|[-+*/%~()[\]{}<>=.:|,]/y],
] as const;
const ESCAPES: Record<string, string> = { a: '\x07', b: '\b', f: '\f', n: '\n', r: '\r', t: '\t', v: '\v', '\n': '' };

/** Reads a template as Jinja does with `trim_blocks` and `lstrip_blocks`. */
export class Lexer {
  private readonly source: string;
  private readonly tokens: Token[] = [];
  private offset = 0;

  constructor(source: string) {
    this.source = source.replace(/\r\n?/g, '\n').replace(/\n$/, '');
  }

  tokenize(): Token[] {
    for (let tag = this.readTextUntil(TAG_START); tag; tag = this.readTextUntil(TAG_START)) {
      if (tag[1] === '{') this.readTag('{{', EXPRESSION_END, '}}');
      else if (tag[1] === '#') {
        if (!this.consume(COMMENT_END)) throw this.createError('a comment is not closed');
      } else if (!this.consume(RAW_START)) this.readTag('{%', STATEMENT_END, '%}');
      else if (!this.readTextUntil(RAW_END)) throw this.createError('raw has no endraw');
    }
    this.addToken('end', 'the end of the template');
    return this.tokens;
  }

  createError(message: string, offset = this.offset): SyntaxError {
    return new SyntaxError(`line ${this.source.slice(0, offset).split('\n').length}: ${message}`);
  }

  private readTextUntil(tagPattern: RegExp): RegExpExecArray | null {
    const { source, offset: start } = this;
    const tag = this.consume(tagPattern);
    let text = source.slice(start, tag?.index);
    if (tag?.[2] === '-') text = stripEnd(text);
    else if (tag?.[2] === '' && tag[1] !== '{') {
      const lineStart = text.lastIndexOf('\n') + 1;
      const startsLine = lineStart > 0 || start === 0 || source[start - 1] === '\n';
      if (startsLine && stripEnd(text.slice(lineStart)) === '') text = text.slice(0, lineStart);
    }
    if (text !== '') this.addToken('text', text);
    return tag;
  }

  private readTag(opening: string, endPattern: RegExp, closing: string): void {
    this.addToken('symbol', opening);
    for (let depth = 0; ;) {
      this.consume(WHITESPACE);
      if (depth === 0 && this.consume(endPattern)) break;
      const { type, value } = this.readToken(closing);
      if (type === 'symbol') depth += Number('([{'.includes(value)) - Number(')]}'.includes(value));
    }
    this.addToken('symbol', closing);
  }

  private readToken(closing: string): Token {
    for (const [type, pattern] of TOKEN_PATTERNS) {
      const text = this.consume(pattern)?.[0];
      if (text) return this.addToken(type, type === 'string' ? this.decodeEscapes(text.slice(1, -1)) : text);
    }
    const character = this.source[this.offset];
    throw this.createError(character ? `unexpected character ${character}` : `expected ${closing}`);
  }

  /** Jinja escapes non-ASCII characters and then decodes the literal with Python's `unicode-escape`. */
  private decodeEscapes(literal: string): string {
    const sequences = /\\([0-7]{1,3}|x\p{AHex}{2}|u\p{AHex}{4}|U\p{AHex}{8}|.)/gsu;
    return literal.replace(/\P{ASCII}/gu, escapeCodePoint).replace(sequences, (sequence, code: string) => {
      if (/^[0-7]/.test(code)) return String.fromCodePoint(Number.parseInt(code, 8));
      if (code.length > 1) return String.fromCodePoint(Number.parseInt(code.slice(1), 16));
      if ('xuUN'.includes(code)) throw this.createError(`unsupported or incomplete escape sequence ${sequence}`);
      return ESCAPES[code] ?? (`\\'"`.includes(code) ? code : sequence);
    });
  }

  private consume(pattern: RegExp): RegExpExecArray | null {
    pattern.lastIndex = this.offset;
    const match = pattern.exec(this.source);
    if (match) this.offset = pattern.lastIndex;
    return match;
  }

  private addToken(type: Token['type'], value: string): Token {
    const token = { type, value, offset: this.offset };
    this.tokens.push(token);
    return token;
  }
}
