import { HEADER_BYTES } from '../../../src/common/storage/entry.ts';

/** Returns a copy of `entry` with a random corruption in its header or payload, never only in its padding. */
export function corruptEntry(entry, random) {
  const bytes = Buffer.from(entry);
  const offset = random.nextInt(HEADER_BYTES + bytes.readUInt32LE(8));
  const flipBits = (mask) => bytes.fill(bytes[offset] ^ mask, offset, offset + 1);
  return random.pick([
    () => flipBits(1 << random.nextInt(8)),
    () => flipBits(255).fill(0, offset + 1),
    () => bytes.subarray(0, Math.max(1, offset)),
    () => bytes.fill(255, 8, 12),
    () => Buffer.concat([Buffer.from('\ufeff'), bytes]),
    () => Buffer.from(random.nextTokens(1 + random.nextInt(200), 256)),
  ])();
}
