/** One parser state. Frames are immutable, so that computing a mask can try many tokens from the same frames. */
export interface Frame {
  /** Adds to `step` whatever may follow `byte`. */
  advance(byte: number, step: ParseStep): void;
  /** Whether the output may end in this state. */
  readonly canEnd?: boolean;
  /** Present on frames that accept much of the vocabulary, whose masks are worth caching. */
  createScanner?(maxTokenBytes: number): TokenScanner;
  /** Whether the frame may reject a token that its scanner accepts. */
  isStricterThanScanner?(maxTokenBytes: number): boolean;
  /** Defined if only the length of a token's text before the exit byte matters. The scanner must have `countChars`. */
  getExit?(): FrameExit | undefined;
}

export interface FrameExit {
  /** Reads a token from its exit byte on. */
  readonly frame: Frame;
  /** Inclusive bounds on the number of characters before the exit byte. */
  readonly minCharCount: number;
  readonly maxCharCount: number;
}

export const REJECT = 0;
export const CONTINUE = 1;
/** The byte ends the frame, so the rest of the token depends on the context. */
export const EXIT = 2;

/** A scanner's state at the end of a token. */
export interface TokenEnd {
  readonly state: number;
  readonly charCount: number;
  /** The decoder's state, if the token ends inside a character. */
  readonly decoderState: number;
}

/** The context-independent part of a frame's behavior, in a form that runs fast over a vocabulary. */
export interface TokenScanner {
  /** Equal for scanners whose `scan` and `canEndAt` give equal results. */
  readonly key: string;
  /** Reads the byte at `index` of a token, after the bytes that were last read at the indices before it. */
  scan(index: number, byte: number): number;
  /** Whether a token may end with the byte that was last read at `index`. */
  canEndAt(index: number): boolean;
  /**
   * Returns `n` if, of the `PlainTokens`, the scanner accepts exactly those of at most `n` characters. They are then not
   * scanned. The scanner must have no `bounds`.
   */
  getPlainLength?(): number | undefined;
  /** The number of characters before the byte at `index`. */
  countChars?(index: number): number;
  /** Present near a length bound. The scan ignores bounds, so that it serves every length. */
  readonly bounds?: {
    /** Among scanners with one `key`, equal for those whose `allowsEnd` gives equal results. */
    readonly key: string;
    /** The same object for equal ends. */
    getEnd(index: number): TokenEnd;
    allowsEnd(end: TokenEnd): boolean;
  };
}

/** Adds to `step` the frames that follow a grammar element that has just ended. */
export type Continuation = (step: ParseStep) => void;

/** The bytes of the output, followed by those of the candidate token. */
export class InputBuffer {
  /** Incremented whenever a frame's decision depends on earlier text. */
  readCount = 0;
  private bytes = Buffer.alloc(1024);

  write(position: number, byte: number): void {
    if (position >= this.bytes.length) this.bytes = Buffer.concat([this.bytes], 2 * position);
    this.bytes[position] = byte;
  }

  readText(start: number, end: number): string {
    this.readCount++;
    return this.bytes.toString('utf8', start, end);
  }
}

/** Collects the frames that follow one byte. */
export class ParseStep {
  readonly frames: Frame[] = [];
  readonly input: InputBuffer;
  /** The number of bytes read, this step's included. */
  position: number;
  /** If true, no byte follows this one, so a frame that adds one successor may omit the others. */
  isLastByte = false;
  private memoized: Map<object, Map<string, unknown>> | undefined;

  constructor(input: InputBuffer, position: number) {
    this.input = input;
    this.position = position;
  }

  /** Reads `byte` at `position`, and returns whether any of `frames` accepts it. If not, the step can be reused. */
  advanceFrames(frames: readonly Frame[], byte: number, position: number): boolean {
    this.input.write(position, byte);
    this.position = position + 1;
    this.memoized = undefined;
    for (let index = 0; index < frames.length; index++) frames[index]!.advance(byte, this);
    return this.frames.length > 0;
  }

  /** Runs `create` once in a step for each owner and key. Ambiguous schemas would otherwise multiply the frames. */
  memoize<Result>(owner: object, key: string, create: () => Result): Result {
    this.memoized ??= new Map();
    return this.memoized.getOrInsertComputed(owner, () => new Map()).getOrInsertComputed(key, create) as Result;
  }
}

export function advanceFrames(frames: readonly Frame[], byte: number, input: InputBuffer, position: number): Frame[] {
  const step = new ParseStep(input, position);
  step.advanceFrames(frames, byte, position);
  return step.frames;
}

/** Reads one given character. */
export class CharFrame implements Frame {
  private readonly byte: number;
  private readonly next: Continuation;

  constructor(char: string, next: Continuation) {
    this.byte = char.charCodeAt(0);
    this.next = next;
  }

  advance(byte: number, step: ParseStep): void {
    if (byte === this.byte) this.next(step);
  }
}

/** Encodes `text` as one Latin-1 character for each of its UTF-8 bytes. */
export function toByteString(text: string): string {
  return Buffer.from(text).toString('latin1');
}

export interface Literal {
  /** From `toByteString`. */
  readonly bytes: string;
  readonly next: Continuation;
}

/** Reads one of several fixed texts. It is a trie whose nodes are built on first use. */
export class LiteralFrame implements Frame {
  private readonly literals: readonly Literal[];
  private readonly depth: number;
  private branches: Map<number, { readonly ended: Literal[]; readonly frame?: Frame }> | undefined;

  constructor(literals: readonly Literal[], depth = 0) {
    this.literals = literals;
    this.depth = depth;
  }

  advance(byte: number, step: ParseStep): void {
    this.branches ??= this.buildBranches();
    const branch = this.branches.get(byte);
    if (!branch) return;
    if (branch.frame) step.frames.push(branch.frame);
    for (const { next } of branch.ended) next(step);
  }

  private buildBranches() {
    const depth = this.depth + 1;
    const groups = Map.groupBy(this.literals, ({ bytes }) => bytes.charCodeAt(this.depth));
    return new Map(
      groups.entries().map(([byte, group]) => {
        const longer = group.filter(({ bytes }) => bytes.length > depth);
        const ended = group.filter(({ bytes }) => bytes.length === depth);
        return [byte, { ended, frame: longer.length > 0 ? new LiteralFrame(longer, depth) : undefined }];
      }),
    );
  }
}

/** Reads `text`, which must not be empty. */
export function createLiteralFrame(text: string, next: Continuation): Frame {
  const isOneByte = text.length === 1 && text < '\x80';
  return isOneByte ? new CharFrame(text, next) : new LiteralFrame([{ bytes: toByteString(text), next }]);
}
