import { createHash } from 'node:crypto';
import type { CacheGroups } from '../../common/cache-groups.ts';
import type { KvPageEvent } from '../../kv-cache/kv-event-log.ts';
import { parseScope } from '../../kv-cache/scope.ts';

/** vLLM's name for the primary KV pool on any device. Routers score it highest. */
const MEDIUM = 'GPU';
const HASH_DIGITS = 32;

/** vLLM's events, which are MessagePack maps. Its decoder requires the LoRA fields even when they are null. */
export type KvEvent =
  | {
      type: 'BlockStored';
      block_hashes: Buffer[];
      parent_block_hash: Buffer | null;
      token_ids: number[];
      block_size: number;
      lora_id: null;
      medium: string;
      lora_name: null;
      extra_keys?: (string[] | null)[];
      group_idx?: number;
      kv_cache_spec_kind?: 'full_attention';
    }
  | { type: 'BlockRemoved'; block_hashes: Buffer[]; medium: string; group_idx?: number }
  | { type: 'AllBlocksCleared' };

/**
 * Converts page events to vLLM's block events. A router knows a request's tokens and salt but not its tenant, so a
 * block's hash covers only those, and the block counts as stored while any tenant has it.
 */
export class BlockIndex {
  private readonly pageSize: number;
  /**
   * Routers index only a hybrid model's full-attention group, so the other groups are not published. A model with only
   * window layers names no group, because routers discard `sliding_window` events.
   */
  private readonly namesGroup: boolean;
  private readonly hashesByScope = new Map<string, Map<number, string>>();
  private readonly refCounts = new Map<string, number>();

  constructor(pageSize: number, cacheGroups?: CacheGroups) {
    this.pageSize = pageSize;
    this.namesGroup = cacheGroups?.hasFullAttention ?? false;
  }

  toKvEvents(pageEvent: KvPageEvent): KvEvent[] {
    switch (pageEvent.type) {
      case 'cleared':
        this.hashesByScope.clear();
        this.refCounts.clear();
        return [{ type: 'AllBlocksCleared' }];
      case 'stored':
        return this.storeBlocks(pageEvent);
      case 'removed':
        return this.removeBlocks(pageEvent.scope, [pageEvent.page]);
      case 'moved': {
        const hashes = this.hashesByScope.get(pageEvent.scope)!;
        hashes.set(pageEvent.to, hashes.get(pageEvent.from)!).delete(pageEvent.from);
        return [];
      }
      case 'scopeDeleted':
        return this.removeBlocks(
          pageEvent.scope,
          [...(this.hashesByScope.get(pageEvent.scope)?.keys() ?? [])].reverse(),
        );
    }
  }

  private storeBlocks({ scope, parent, pages, tokens }: Extract<KvPageEvent, { type: 'stored' }>): KvEvent[] {
    const hashes = this.hashesByScope.getOrInsertComputed(scope, () => new Map<number, string>());
    const salt = parseScope(scope).cacheScope;
    const addedHashes: string[] = [];
    let previousHash = parent === undefined ? undefined : hashes.get(parent);
    // A scope that has a block also has its ancestors, so the new blocks are a suffix.
    let lastKnownHash = previousHash;
    for (const [index, page] of pages.entries()) {
      const block = tokens.subarray(index * this.pageSize, (index + 1) * this.pageSize);
      const hash = hashBlock(previousHash ?? JSON.stringify(salt), block);
      hashes.set(page, hash);
      const refCount = this.refCounts.get(hash) ?? 0;
      this.refCounts.set(hash, refCount + 1);
      if (refCount === 0) addedHashes.push(hash);
      else lastKnownHash = hash;
      previousHash = hash;
    }
    if (addedHashes.length === 0) return [];
    const event: KvEvent = {
      type: 'BlockStored',
      block_hashes: addedHashes.map(toHashBytes),
      parent_block_hash: lastKnownHash ? toHashBytes(lastKnownHash) : null,
      token_ids: Array.from(tokens.subarray(-addedHashes.length * this.pageSize)),
      block_size: this.pageSize,
      lora_id: null,
      medium: MEDIUM,
      lora_name: null,
      ...(this.namesGroup && { group_idx: 0, kv_cache_spec_kind: 'full_attention' }),
    };
    if (salt && !lastKnownHash) event.extra_keys = addedHashes.map((_, index) => (index === 0 ? [salt] : null));
    return [event];
  }

  private removeBlocks(scope: string, pages: readonly number[]): KvEvent[] {
    const hashes = this.hashesByScope.get(scope);
    if (!hashes) return [];
    const removedHashes: string[] = [];
    for (const page of pages) {
      const hash = hashes.get(page)!;
      hashes.delete(page);
      const refCount = this.refCounts.get(hash)! - 1;
      if (refCount > 0) {
        this.refCounts.set(hash, refCount);
      } else {
        this.refCounts.delete(hash);
        removedHashes.push(hash);
      }
    }
    if (hashes.size === 0) this.hashesByScope.delete(scope);
    return removedHashes.length > 0
      ? [
          {
            type: 'BlockRemoved',
            block_hashes: removedHashes.map(toHashBytes),
            medium: MEDIUM,
            ...(this.namesGroup && { group_idx: 0 }),
          },
        ]
      : [];
  }
}

function hashBlock(parentHash: string, block: Int32Array): string {
  return createHash('sha256').update(parentHash).update(block).digest('hex').slice(0, HASH_DIGITS);
}

/** Hashes are sent as bytes, since MessagePack encodes a small number in a type that llm-d rejects. */
function toHashBytes(hash: string): Buffer {
  return Buffer.from(hash, 'hex');
}
