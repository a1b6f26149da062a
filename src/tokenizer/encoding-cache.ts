import { createHash } from 'node:crypto';
import { LRUCache } from 'lru-cache';

const DEFAULT_CAPACITY_BYTES = 64 * 2 ** 20;
/** The memory of an entry's map slot, LRU list node and typed array object. */
const ENTRY_OVERHEAD_BYTES = 320;
/** V8 hashes a string of 16K characters or more by its length alone, so such keys would collide. */
const MAX_UNHASHED_TEXT_LENGTH = 16_000;

/** The entries of one cache scope. `variant` is one character that distinguishes encodings of the same text. */
export interface ScopedEncodingCache {
  createKey(variant: string, text: string): string;
  get(key: string): Int32Array | undefined;
  set(key: string, tokens: Int32Array): void;
}

/** An LRU cache of the token ids of text chunks. Scopes share the capacity but no entries. */
export class EncodingCache {
  private readonly entries: LRUCache<string, Int32Array>;

  constructor(capacityBytes = DEFAULT_CAPACITY_BYTES) {
    this.entries = new LRUCache({
      maxSize: capacityBytes,
      sizeCalculation: (tokens, key) => tokens.byteLength + 2 * key.length + ENTRY_OVERHEAD_BYTES,
    });
  }

  getScope(scopeKey: string): ScopedEncodingCache {
    const scopeHash = hashText(scopeKey);
    return {
      // `join` copies `text`. `+` would retain a reference to it, and through it to the entire prompt.
      createKey: (variant, text) =>
        (text.length > MAX_UNHASHED_TEXT_LENGTH
          ? [scopeHash, variant, '#', hashText(text)]
          : [scopeHash, variant, ':', text]
        ).join(''),
      get: (key) => this.entries.get(key),
      set: (key, tokens) => void this.entries.set(key, tokens),
    };
  }

  clear(): void {
    this.entries.clear();
  }
}

function hashText(text: string): string {
  return createHash('sha256').update(text, 'utf16le').digest('base64');
}
