import { Lexer, type Token } from './lexer.ts';

/** The parsers' cursor. A `word` is the text of a name or a symbol. */
export class TokenStream {
  private readonly lexer: Lexer;
  private readonly tokens: readonly Token[];
  private index = 0;

  constructor(source: string) {
    this.lexer = new Lexer(source);
    this.tokens = this.lexer.tokenize();
  }

  peek(distance = 0): Token {
    return this.tokens[Math.min(this.index + distance, this.tokens.length - 1)]!;
  }

  peekWord(distance = 0): string {
    const { type, value } = this.peek(distance);
    return type === 'name' || type === 'symbol' ? value : '';
  }

  next(): Token {
    const token = this.peek();
    this.index++;
    return token;
  }

  /** Consumes and returns the next token if it is one of `words`. */
  accept(...words: readonly string[]): string | undefined {
    return words.includes(this.peekWord()) ? this.next().value : undefined;
  }

  expect(word: string): void {
    if (!this.accept(word)) throw this.createMismatchError(word);
  }

  expectName(): string {
    if (this.peek().type !== 'name') throw this.createMismatchError('a name');
    return this.next().value;
  }

  /** Calls `parseItem` for each comma-separated item, and consumes `closing`. */
  parseList<Item>(closing: string, parseItem: () => Item): Item[] {
    const items: Item[] = [];
    while (this.peekWord() !== closing) {
      items.push(parseItem());
      if (!this.accept(',')) break;
    }
    this.expect(closing);
    return items;
  }

  createMismatchError(expected: string): SyntaxError {
    return this.createError(`expected ${expected}, got ${this.peek().value}`);
  }

  createError(message: string): SyntaxError {
    return this.lexer.createError(message, this.peek().offset);
  }
}
