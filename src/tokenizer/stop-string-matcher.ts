import { isHighSurrogate } from '../common/surrogates.ts';

/** A state of the Aho-Corasick automaton: the longest suffix of the text so far that is a prefix of a stop string. */
interface AutomatonState {
  readonly prefix: string;
  readonly next: Map<number, AutomatonState>;
  failureLink?: AutomatonState;
  /** The longest stop string that is a suffix of `prefix`. */
  stop?: string;
}

/** Finds the first stop string to complete in streamed text, regardless of chunk boundaries. */
export class StopStringMatcher {
  private root: AutomatonState = { prefix: '', next: new Map() };
  private state = this.root;
  private pendingSurrogate = '';

  constructor(stopStrings: readonly string[]) {
    for (const stop of stopStrings) if (stop !== '' && stop.isWellFormed()) this.insertStopString(stop);
    const queue = [this.root];
    for (const parent of queue) {
      for (const [codeUnit, child] of parent.next) {
        child.failureLink = this.getNextState(parent.failureLink, codeUnit);
        child.stop ??= child.failureLink.stop;
        queue.push(child);
      }
    }
  }

  /** Creates a matcher for another stream, which shares this automaton. */
  fork(): StopStringMatcher {
    const other = new StopStringMatcher([]);
    other.root = this.root;
    other.state = this.root;
    return other;
  }

  /** Returns the text that cannot be part of a stop string. If `stop` is set, the text ends just before it. */
  push(text: string): { text: string; stop?: string } {
    if (this.root.next.size === 0 && this.pendingSurrogate === '' && text.isWellFormed()) return { text };
    const received = this.pendingSurrogate + text;
    const end = received.length - (isHighSurrogate(received.charCodeAt(received.length - 1)) ? 1 : 0);
    const newText = received.slice(0, end).toWellFormed();
    this.pendingSurrogate = received.slice(end);
    const { prefix } = this.state;
    for (let index = 0; index < end; index++) {
      this.state = this.getNextState(this.state, newText.charCodeAt(index));
      const { stop } = this.state;
      if (stop !== undefined) {
        this.flush();
        return { text: sliceConcatenation(prefix, newText, index + 1 - stop.length), stop };
      }
    }
    return { text: sliceConcatenation(prefix, newText, end - this.state.prefix.length) };
  }

  /** Returns the buffered text, at the end of the stream. */
  flush(): string {
    const bufferedText = this.state.prefix + this.pendingSurrogate.toWellFormed();
    this.state = this.root;
    this.pendingSurrogate = '';
    return bufferedText;
  }

  private insertStopString(stop: string): void {
    let state = this.root;
    for (let index = 0; index < stop.length; index++) {
      const child = state.next.get(stop.charCodeAt(index)) ?? { prefix: stop.slice(0, index + 1), next: new Map() };
      state.next.set(stop.charCodeAt(index), child);
      state = child;
    }
    state.stop = stop;
  }

  private getNextState(from: AutomatonState | undefined, codeUnit: number): AutomatonState {
    for (let state = from; state; state = state.failureLink) {
      const next = state.next.get(codeUnit);
      if (next) return next;
    }
    return this.root;
  }
}

/**
 * `prefix + newText` up to `offset` in `newText`, which may be negative. The part that stays buffered is not copied.
 */
function sliceConcatenation(prefix: string, newText: string, offset: number): string {
  return offset < 0 ? prefix.slice(0, offset) : prefix + newText.slice(0, offset);
}
