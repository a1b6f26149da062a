import { isUtf8 } from 'node:buffer';
import { Transform } from 'node:stream';
import type { preParsingHookHandler } from 'fastify';
import { LIMITS } from '../../generation/limits.ts';

// An agent resends every image of its conversation, so a few screenshots would exceed `LIMITS.bodyBytes` on every later
// turn. The model reads none of that data, so a body over the limit loses it while it is being received.

/** The base64 characters that remain. They decode to invalid UTF-8, so the value is still read as a binary file. */
const KEPT_CHARACTERS = 512;
/** Makes the loss visible if the value was not an attachment after all, but a tool's argument of the same name. */
const TRUNCATION_MARKER = ' [truncated]';
/** The JSON encoders of PHP and Swift escape `/`, and that of .NET escapes `+`. */
const BASE64_CHARACTER = String.raw`(?:[\w+/-]|\\/|\\u002[Bb])`;
const VALUE_START = String.raw`\s{0,64}"(?:data:[\w/\\.+=;-]{0,128},)?(${BASE64_CHARACTER}{${KEPT_CHARACTERS}})(?=${BASE64_CHARACTER})`;
/** Inside a JSON string every quote is escaped, so this matches only a key and the start of its value. */
const DATA_START_PATTERN = new RegExp(
  String.raw`"(?:data|file_data|images|(?:image_|audio_|video_)?url)" ?: ?\[?${VALUE_START}`,
  'g',
);
/** Matches from the closing quote of an item of Ollama's `images`. */
const NEXT_IMAGE_PATTERN = new RegExp(`",${VALUE_START}`, 'y');
/** An escape has up to 6 characters. */
const MAX_MATCH_LENGTH = 6 * KEPT_CHARACTERS + 256;
const DATA_END_PATTERN = /[^\w+/=\\-]|\\(?![/u])/g;

/** Must run after the tenant's memory has been charged, because it removes `Content-Length`. */
export const truncateOversizedAttachments: preParsingHookHandler = ({ raw }, _reply, payload, done) => {
  const byteCount = Number(raw.headers['content-length']);
  const isOversized = byteCount > LIMITS.bodyBytes && byteCount <= LIMITS.bodyBytesWithAttachments;
  if (!isOversized || raw.method !== 'POST') return done(null, payload);
  // Fastify then applies its limit to the truncated stream.
  delete raw.headers['content-length'];
  const truncator = createAttachmentTruncator();
  // `pipeline` would destroy the connection on which an error response must be sent.
  payload.once('error', (error) => truncator.destroy(error));
  done(null, payload.pipe(truncator));
};

/** Shortens the binary base64 values of a JSON stream. The output does not depend on how the input is chunked. */
export function createAttachmentTruncator(): Transform {
  /** The end of the previous chunk, in which a match may begin. */
  let pendingText = '';
  let isInsideData = false;
  /** The last truncated value is an item of `images`, and nothing after it has been emitted. */
  let followsImage = false;

  function truncate(text: string): string {
    let [output, position] = ['', 0];
    while (true) {
      if (isInsideData) {
        position = findMatch(DATA_END_PATTERN, text, position)?.index ?? text.length;
        // A chunk may end inside an escape.
        isInsideData = ['', '\\'].includes(text.slice(position));
      }
      const nextImageMatch = followsImage ? findMatch(NEXT_IMAGE_PATTERN, text, position) : null;
      const match = nextImageMatch ?? findMatch(DATA_START_PATTERN, text, position);
      if (!match) break;
      const keptEnd = match.index + match[0].length;
      isInsideData = isBinary(Buffer.from(JSON.parse(`"${match[1]}"`), 'base64'));
      followsImage = isInsideData && (nextImageMatch !== null || match[0].startsWith('"images"'));
      output += text.slice(position, keptEnd) + (isInsideData ? TRUNCATION_MARKER : '');
      position = keptEnd;
    }
    const pendingStart = Math.max(position, text.length - MAX_MATCH_LENGTH);
    pendingText = text.slice(pendingStart);
    followsImage &&= pendingStart === position;
    return output + text.slice(position, pendingStart);
  }

  // Latin-1 maps bytes to characters one to one, so a chunk may end inside a UTF-8 sequence.
  return new Transform({
    transform: (chunk: Buffer, _encoding, next) =>
      next(null, Buffer.from(truncate(pendingText + chunk.toString('latin1')), 'latin1')),
    flush: (next) => next(null, Buffer.from(pendingText, 'latin1')),
  });
}

function findMatch(pattern: RegExp, text: string, startIndex: number): RegExpExecArray | null {
  pattern.lastIndex = startIndex;
  return pattern.exec(text);
}

/** The last character of a text's first bytes may lack up to three of its bytes. */
function isBinary(firstBytes: Buffer): boolean {
  return ![0, 1, 2, 3].some((count) => isUtf8(firstBytes.subarray(0, firstBytes.length - count)));
}
