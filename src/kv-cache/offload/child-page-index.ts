import { getCommonPrefixLength } from '../../common/radix.ts';
import { asBuffer, decodeEntry, encodeEntry, HEADER_BYTES } from '../../common/storage/entry.ts';
import { allocateAlignedMemory, BufferPool } from './buffer-pool.ts';
import type { FaultTolerantTier } from './fault-tolerant-tier.ts';
import { TIER_NAMES, type Tier } from './tier.ts';

const MAX_CHILD_PAGES = 32;
const MAX_PAGE_SIZE = 256;
/** Fits `MAX_CHILD_PAGES` pages of `MAX_PAGE_SIZE` tokens as JSON. */
const LIST_BYTES = 2 ** 17;
const LIST_BUFFER_COUNT = 16;

/** Stored format: do not rename the fields. */
export interface ChildPage {
  readonly tokens: readonly number[];
  readonly savedMs: number;
}

interface ChildMatch {
  readonly tokens: readonly number[];
  readonly matchLength: number;
}

/** Other programs can write to a shared tier, so a payload with a valid checksum may still be malformed. */
function parseChildList(text: string): ChildPage[] {
  try {
    const children: ChildPage[] = JSON.parse(text);
    return children.filter(({ tokens }) => tokens.length <= MAX_PAGE_SIZE && tokens.every(Number.isInteger));
  } catch {
    return [];
  }
}

let deletionBuffers: BufferPool | undefined;

/** Bypasses `FaultTolerantTier`, which serves no reads while a delete is pending. */
export async function readChildListDirectly(tier: Tier, key: string): Promise<ChildPage[]> {
  deletionBuffers ??= new BufferPool(allocateAlignedMemory(TIER_NAMES.length * LIST_BYTES));
  const buffer = await deletionBuffers.acquire(LIST_BYTES);
  try {
    const payload = decodeEntry(key, buffer.bytes.subarray(0, await tier.read(key, buffer.bytes)));
    return parseChildList(payload ? asBuffer(payload).toString() : '[]');
  } catch {
    // Without the list a deletion removes more, never less.
    return [];
  } finally {
    buffer.release();
  }
}

/**
 * Enables partial-page hits. A page key matches only identical tokens, so each parent hash also has a list of the pages
 * last saved after it. A list is only a hint: a lost update costs less than one page of prefill.
 */
export class ChildPageIndex {
  private readonly retentionMs: number;
  private readonly buffers = new BufferPool(allocateAlignedMemory(LIST_BUFFER_COUNT * LIST_BYTES));

  constructor(retentionMs = Infinity) {
    this.retentionMs = retentionMs;
  }

  /** A list contains other requests' tokens, so under a retention limit an access must not refresh its TTL. */
  get isRefreshedOnAccess(): boolean {
    return this.retentionMs === Infinity;
  }

  /** Returns the child pages in descending order of their common prefix with `tokens`, and then newest first. */
  async matchChildren(tier: FaultTolerantTier, key: string, tokens: Int32Array): Promise<ChildMatch[]> {
    return (await this.readChildren(tier, key))
      .map((child) => ({ tokens: child.tokens, matchLength: getCommonPrefixLength(child.tokens, tokens) }))
      .sort((first, second) => second.matchLength - first.matchLength);
  }

  /** Returns the child pages, newest first. */
  async readChildren(tier: FaultTolerantTier, key: string): Promise<ChildPage[]> {
    const buffer = await this.buffers.acquire(LIST_BYTES);
    const payload = await tier.read(key, buffer);
    const text = payload ? asBuffer(payload).toString() : '[]';
    buffer.release();
    return parseChildList(text);
  }

  async addChild(tier: FaultTolerantTier, key: string, tokens: Int32Array): Promise<void> {
    const savedMs = Date.now();
    const others = (await this.readChildren(tier, key)).filter(
      (other) =>
        getCommonPrefixLength(other.tokens, tokens) < other.tokens.length &&
        savedMs - other.savedMs < this.retentionMs / 2,
    );
    const children = [{ tokens: [...tokens], savedMs }, ...others].slice(0, MAX_CHILD_PAGES);
    const buffer = await this.buffers.acquire(LIST_BYTES);
    const payloadBytes = asBuffer(buffer.bytes).write(JSON.stringify(children), HEADER_BYTES);
    const ageMs = this.isRefreshedOnAccess ? 0 : savedMs - children.at(-1)!.savedMs;
    await tier.write(key, encodeEntry(key, buffer.bytes, payloadBytes), buffer, ageMs);
    buffer.release();
  }
}
