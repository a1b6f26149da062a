import { isUtf8 } from 'node:buffer';
import { LIMITS } from '../../generation/limits.ts';
import { parseJsonWithSource } from '../protocol/json-source.ts';
import { ApiError } from './api-error.ts';

const [QUOTE, BACKSLASH, COLON, COMMA, END_BRACE, END_BRACKET] = Buffer.from('"\\:,}]');
const IS_DELIMITER = Uint8Array.from({ length: 256 }, (_, byte) =>
  Number('":{[}]'.includes(String.fromCharCode(byte))),
);

export interface JsonCounts {
  /** Objects, arrays and keys. */
  readonly nodeCount: number;
  readonly commaCount: number;
  /** Nodes, strings and commas. Parse time grows with this count and with the body's length. */
  readonly elementCount: number;
}

/** Returns undefined for an empty body, because clients send a JSON content type even with no body. */
export function parseJsonBody(bytes: Buffer): unknown {
  if (bytes.length === 0) return undefined;
  const text = bytes.toString();
  try {
    return parseJsonWithSource(text.startsWith('\uFEFF') ? text.slice(1) : text);
  } catch (error) {
    throw new ApiError('invalid_request', `The request body is not valid JSON: ${(error as Error).message}`);
  }
}

/** Enforces `LIMITS.bodyNodes` and `LIMITS.bodyDepth` before parsing allocates anything. */
export function scanJsonBody(json: Buffer): JsonCounts {
  if (!isUtf8(json)) throw new ApiError('invalid_request', 'The request body must be uncompressed UTF-8 text.');
  let [nodeCount, commaCount, stringCount, depth] = [0, 0, 0, 0];
  for (let index = 0; index < json.length; index++) {
    const byte = json[index]!;
    // Branchless: in an array of token ids, a branch between digits and commas would often be mispredicted.
    commaCount += Number(byte === COMMA);
    if (IS_DELIMITER[byte] === 0) continue;
    if (byte === QUOTE) {
      index = findStringEnd(json, index);
      stringCount++;
    } else if (byte === END_BRACE || byte === END_BRACKET) depth--;
    else {
      if (byte !== COLON && ++depth > LIMITS.bodyDepth) {
        throw new ApiError('invalid_request', `The request body is nested more than ${LIMITS.bodyDepth} levels deep.`);
      }
      if (++nodeCount <= LIMITS.bodyNodes) continue;
      throw new ApiError(
        'request_too_large',
        `The request body has more than ${LIMITS.bodyNodes} objects, arrays and keys.`,
      );
    }
  }
  return { nodeCount, commaCount, elementCount: nodeCount + stringCount + commaCount };
}

/** Bodies consist mostly of strings, which `indexOf` scans much faster than a loop. */
function findStringEnd(json: Buffer, start: number): number {
  for (let index = json.indexOf(QUOTE!, start + 1); index >= 0; index = json.indexOf(QUOTE!, index + 1)) {
    let backslashCount = 0;
    while (json[index - 1 - backslashCount] === BACKSLASH) backslashCount++;
    if (backslashCount % 2 === 0) return index;
  }
  return json.length;
}
