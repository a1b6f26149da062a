/** A parser that yields whenever it needs more text, so that its result does not depend on chunk boundaries. */
export type Parser<Result = void> = Generator<void, Result, void>;

/** Holds the part of a text stream that has not been parsed yet. */
export class TextReader {
  text = '';

  consume(length = this.text.length): string {
    const consumed = this.text.slice(0, length);
    this.text = this.text.slice(length);
    return consumed;
  }

  /**
   * The leftmost of `markers` from `start` on. Without `marker`, `index` is where an incomplete one starts, or else the
   * text's length.
   */
  findMarker(markers: readonly string[], start = 0): { index: number; marker?: string } {
    const { text } = this;
    let leftmost: { index: number; marker?: string } = { index: text.length };
    for (const marker of markers) {
      const completeIndex = text.indexOf(marker, start);
      let index = completeIndex >= 0 ? completeIndex : Math.max(start, text.length - marker.length);
      while (completeIndex < 0 && !marker.startsWith(text.slice(index))) index++;
      if (index < leftmost.index) leftmost = { index, marker: completeIndex >= 0 ? marker : undefined };
    }
    return leftmost;
  }

  /** Returns the one of `prefixes` that the text starts with, without consuming it. */
  *peek(prefixes: readonly string[]): Parser<string | undefined> {
    for (; ; yield) {
      const match = prefixes.find((prefix) => this.text.startsWith(prefix));
      if (match !== undefined || !prefixes.some((prefix) => prefix.startsWith(this.text))) return match;
    }
  }

  /** Consumes `prefix` if the text starts with it, and returns whether it did. */
  *skip(prefix: string): Parser<boolean> {
    const isFound = (yield* this.peek([prefix])) !== undefined;
    if (isFound) this.consume(prefix.length);
    return isFound;
  }

  skipWhitespace(): Parser {
    return this.skipWhile(/^\s+/);
  }

  /** Consumes the run of characters that the anchored `pattern` matches. */
  *skipWhile(pattern: RegExp): Parser {
    for (this.text = this.text.replace(pattern, ''); this.text === ''; this.text = this.text.replace(pattern, ''))
      yield;
  }

  /** Consumes and returns the rest of a string with backslash escapes, up to and including its closing `quote`. */
  *readQuoted(quote: string): Parser<string> {
    for (let text = ''; ;) {
      text += yield* this.readUntil([quote, '\\']);
      if (this.text.startsWith(quote)) return text + this.consume(1);
      while (this.text.length < 2) yield;
      text += this.consume(2);
    }
  }

  /** Consumes and returns the text before the first of `markers`. */
  *readUntil(markers: readonly string[]): Parser<string> {
    for (let text = ''; ; yield) {
      const { index, marker } = this.findMarker(markers);
      text += this.consume(index);
      if (marker !== undefined) return text;
    }
  }

  /**
   * Streams unescaped text to `onText`, and consumes the one of `endMarkers` that ends it. Such text has no way to
   * escape a marker, so a marker ends it only if one of `followers` comes next, after any whitespace.
   */
  *streamUntil(endMarkers: readonly string[], followers: readonly string[], onText: (text: string) => void): Parser {
    for (let start = 0; ;) {
      const { index, marker } = this.findMarker(endMarkers, start);
      const rest = marker === undefined ? '' : this.text.slice(index + marker.length).trimStart();
      const isEnd = followers.some((follower) => rest.startsWith(follower));
      if (!isEnd && !followers.some((follower) => follower.startsWith(rest))) {
        start = index + marker!.length;
        continue;
      }
      if (index > 0) onText(this.consume(index));
      if (isEnd) return void this.consume(marker!.length);
      start = 0;
      yield;
    }
  }
}
