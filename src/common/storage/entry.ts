import { createHash } from 'node:crypto';
import { crc32 } from 'node:zlib';

/** Versions keys, entries and records. docs/tiers.md specifies the format, and test/fixtures/tiers has examples. */
export const FORMAT_VERSION = 1;
export const HEADER_BYTES = 64;
/** Direct I/O requires buffer addresses and lengths to be multiples of this. */
export const IO_BLOCK_BYTES = 4096;
const MAGIC = 'RPKV';

export function getEntryBytes(payloadBytes: number): number {
  return Math.ceil((HEADER_BYTES + payloadBytes) / IO_BLOCK_BYTES) * IO_BLOCK_BYTES;
}

export function asBuffer(bytes: ArrayBufferView): Buffer {
  return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength);
}

/** The header includes a hash of `key`, so a valid entry stored under another key is rejected too. */
function computeHeader(key: string, payload: Uint8Array): Buffer {
  return createHeader(key, payload.length, crc32(payload));
}

/** `checksum` is the payload's CRC-32. */
export function createHeader(key: string, payloadBytes: number, checksum: number): Buffer {
  const header = Buffer.alloc(HEADER_BYTES);
  header.write(MAGIC);
  header.writeUInt32LE(FORMAT_VERSION, 4);
  header.writeUInt32LE(payloadBytes, 8);
  header.writeUInt32LE(checksum, 12);
  createHash('sha256').update(key).digest().copy(header, 16);
  return header;
}

/** Writes the header and padding in place, around the payload at offset `HEADER_BYTES` of `buffer`. */
export function encodeEntry(key: string, buffer: Uint8Array, payloadBytes: number): Uint8Array {
  const end = HEADER_BYTES + payloadBytes;
  buffer.set(computeHeader(key, buffer.subarray(HEADER_BYTES, end)));
  return buffer.subarray(0, getEntryBytes(payloadBytes)).fill(0, end);
}

/** Returns the payload, or `undefined` if `entry` is corrupt or was encoded for another key. */
export function decodeEntry(key: string, entry: Uint8Array): Uint8Array | undefined {
  if (entry.length < HEADER_BYTES) return undefined;
  const payload = entry.subarray(HEADER_BYTES, HEADER_BYTES + asBuffer(entry).readUInt32LE(8));
  return computeHeader(key, payload).equals(entry.subarray(0, HEADER_BYTES)) ? payload : undefined;
}
