/** Ends a code completion at a line boundary. 0 disables a limit. */
export interface LineLimits {
  /** The output ends before the text of a line, other than its first, with fewer leading spaces and tabs. */
  readonly minIndent: number;
  /** The output ends at the first line break that comes this long after its first token. */
  readonly timeoutMs: number;
}

/** Applies `LineLimits` to one choice's text. */
export class LineLimiter {
  private readonly limits: LineLimits;
  private startMs: number | undefined;
  /** The current line's indentation so far. Undefined on the first line, and once a line has other text. */
  private indent: number | undefined;

  constructor(limits: LineLimits) {
    this.limits = limits;
  }

  /** Returns the length of the part of `delta` that precedes a limit, or undefined if it reaches none. */
  findLimit(delta: string, nowMs = performance.now()): number | undefined {
    const { minIndent, timeoutMs } = this.limits;
    this.startMs ??= nowMs;
    for (let index = 0; index < delta.length; index++) {
      const character = delta[index];
      if (character === ' ' || character === '\t') {
        if (this.indent !== undefined) this.indent++;
        continue;
      }
      if (this.indent !== undefined && this.indent < minIndent) return index;
      if (character === '\n' && timeoutMs > 0 && nowMs - this.startMs > timeoutMs) return index + 1;
      this.indent = character === '\n' ? 0 : undefined;
    }
    return undefined;
  }
}
