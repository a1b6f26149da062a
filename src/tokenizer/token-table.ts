/** The vocabulary for decoding, in flat arrays that are cheap to copy from the tokenizer worker. */
export interface TokenTable {
  readonly bytes: Uint8Array;
  /** Token `t` is `bytes[offsets[t]]` up to `bytes[offsets[t + 1]]`. */
  readonly offsets: Uint32Array;
  readonly specialTokenIds: ReadonlySet<number>;
  /** Whether encoding prepends a space to a text, which decoding must strip. */
  readonly stripsLeadingSpace: boolean;
}

export interface DecoderOptions {
  readonly skipSpecialTokens: boolean;
  /** The texts of the special tokens that are never skipped. */
  readonly preservedSpecialTokens?: readonly string[];
  /** Whether the first token starts a text, where a SentencePiece vocabulary strips its leading space. */
  readonly atTextStart: boolean;
}

/** Decodes one sequence token by token, and buffers the bytes of an incomplete UTF-8 character. */
export interface TokenDecoder {
  push(token: number): string;
  flush(): string;
}

const NO_BYTES = new Uint8Array(0);
const SPACE = 0x20;
const FOUR_BYTE_LEAD = 0xf0;
const CONTINUATION_BITS = 0b10;

export function getTokenBytes(table: Pick<TokenTable, 'bytes' | 'offsets'>, token: number): Uint8Array {
  const start = table.offsets[token];
  const end = table.offsets[token + 1];
  return start === undefined || end === undefined ? NO_BYTES : table.bytes.subarray(start, end);
}

export function getTokenByteCount({ offsets }: Pick<TokenTable, 'offsets'>, token: number): number {
  return token + 1 < offsets.length ? offsets[token + 1]! - offsets[token]! : 0;
}

/** The UTF-16 length of the characters that start in `tokens`. It allocates no string, because prompts are long. */
export function getDecodedLength({ bytes, offsets }: TokenTable, tokens: Int32Array): number {
  let length = 0;
  for (let index = 0; index < tokens.length; index++) {
    const token = tokens[index]!;
    for (let byteIndex = offsets[token]!, end = offsets[token + 1]!; byteIndex < end; byteIndex++) {
      const byte = bytes[byteIndex]!;
      if (byte >= FOUR_BYTE_LEAD) length += 2;
      else if (byte >> 6 !== CONTINUATION_BITS) length++;
    }
  }
  return length;
}

/** The bytes of all `tokens`, without a view or a string for each. */
export function concatTokenBytes(table: TokenTable, tokens: Int32Array): Buffer {
  const { bytes, offsets } = table;
  let byteCount = 0;
  for (let index = 0; index < tokens.length; index++) byteCount += getTokenByteCount(table, tokens[index]!);
  const output = Buffer.allocUnsafe(byteCount);
  for (let index = 0, outputOffset = 0; index < tokens.length; index++) {
    const token = tokens[index]!;
    for (let byteIndex = offsets[token]!, end = offsets[token + 1]!; byteIndex < end; byteIndex++)
      output[outputOffset++] = bytes[byteIndex]!;
  }
  return output;
}

export function isSkippedSpecialToken(
  table: TokenTable,
  token: number,
  preservedSpecialTokens: readonly string[] = [],
): boolean {
  return (
    table.specialTokenIds.has(token) &&
    !preservedSpecialTokens.includes(Buffer.from(getTokenBytes(table, token)).toString())
  );
}

export function createTokenDecoder(table: TokenTable, options: DecoderOptions): TokenDecoder {
  const utf8 = new TextDecoder('utf-8', { ignoreBOM: true });
  let shouldStripSpace = options.atTextStart && table.stripsLeadingSpace;
  return {
    push(token) {
      if (options.skipSpecialTokens && isSkippedSpecialToken(table, token, options.preservedSpecialTokens)) return '';
      let bytes = getTokenBytes(table, token);
      if (shouldStripSpace && bytes.length > 0) {
        shouldStripSpace = false;
        if (bytes[0] === SPACE) bytes = bytes.subarray(1);
      }
      return utf8.decode(bytes, { stream: true });
    },
    flush: () => utf8.decode(),
  };
}
