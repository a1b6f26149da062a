import { LocalTier } from '../../../src/kv-cache/offload/local-tier.ts';

/** A stand-in for the disk tier, whose calls end without I/O. */
export class MemoryTier extends LocalTier {
  name = 'disk';

  async read(key, target) {
    const bytes = this.index.peek(key)?.subarray(0, target.length);
    if (bytes) target.set(bytes);
    return bytes?.length ?? 0;
  }

  async write(key, bytes, ageMs = 0) {
    this.insert(key, bytes.slice(), ageMs);
  }

  async close() {}

  onEntryRemoved() {}
}
