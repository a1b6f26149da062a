import { getPageBytes, type PageLayout } from '../../common/page-layout.ts';
import { encodeEntry, getEntryBytes, HEADER_BYTES, IO_BLOCK_BYTES } from '../../common/storage/entry.ts';
import type { BufferPool, PooledBuffer } from './buffer-pool.ts';
import type { ChildPageIndex } from './child-page-index.ts';
import type { FaultTolerantTier } from './fault-tolerant-tier.ts';
import type { PageKeys } from './page-keys.ts';
import { packPage } from './page-packing.ts';
import type { RequestCopy } from './protocol.ts';

/** The dependencies of the savers and the loaders. */
export interface TransferContext {
  readonly tiers: readonly FaultTolerantTier[];
  readonly layout: PageLayout;
  readonly childIndex: ChildPageIndex;
  readonly buffers: BufferPool;
  readonly requestCopy: RequestCopy;
  readonly loadMarginMs?: number;
}

/**
 * Writes each page to the tiers that lack it. The engine copies a page to staging memory between steps, after checking
 * that it still contains those tokens, so the pool can reuse any page at any time.
 */
export class PageSaver {
  private readonly context: TransferContext;
  /** Copy requests run ahead of the writes, because the engine serves them only once per step. */
  private copyQueue: Promise<unknown> = Promise.resolve();
  private writeQueue: Promise<unknown> = Promise.resolve();
  private readonly keysInFlight = new Set<string>();

  constructor(context: TransferContext) {
    this.context = context;
  }

  async save(jobId: number, keys: PageKeys): Promise<void> {
    this.copyQueue = this.copyQueue.then(() => this.requestCopies(jobId, keys));
    await this.copyQueue;
    await this.writeQueue;
  }

  /** Runs `operation` after every earlier save and before any later one. */
  runExclusive(operation: () => Promise<unknown>): Promise<unknown> {
    this.copyQueue = this.copyQueue.then(() => this.writeQueue).then(operation);
    return this.copyQueue;
  }

  private async requestCopies(jobId: number, keys: PageKeys): Promise<void> {
    const { tiers, layout, buffers, requestCopy, childIndex } = this.context;
    // A prefix longer than a tier would evict its own start, without which the rest is useless.
    const pageBytes = getEntryBytes(getPageBytes(layout)) + IO_BLOCK_BYTES;
    const getKeysWithinCapacity = ({ tier }: FaultTolerantTier) =>
      keys.pages.slice(0, Math.floor(tier.capacityBytes / pageBytes));
    const presence = await Promise.all(tiers.map((tier) => tier.touch(getKeysWithinCapacity(tier))));
    for (const [index, key] of keys.pages.entries()) {
      const targetTiers = tiers.filter((_, tierIndex) => presence[tierIndex]?.[index] === false);
      if (targetTiers.length === 0 || this.keysInFlight.has(key)) continue;
      this.keysInFlight.add(key);
      const buffer = await buffers.acquire(getEntryBytes(getPageBytes(layout)));
      const end = index * layout.pageSize + keys.getPageTokens(index).length;
      const copied = requestCopy({ type: 'copyOut', id: jobId, offset: buffer.bytes.byteOffset + HEADER_BYTES, end });
      this.writeQueue = this.writeQueue.then(async () => {
        if (await copied) await this.writePage(targetTiers, keys, index, buffer);
        this.keysInFlight.delete(key);
        buffer.release();
      });
    }
    // Touch the pages again after the writes, so that the end of the prefix is evicted before its start.
    const addChildListKey = (key: string, index: number) =>
      childIndex.isRefreshedOnAccess ? [key, keys.getChildListKey(index)] : [key];
    const availableTiers = tiers.filter((_, tierIndex) => presence[tierIndex]);
    const touchPages = () =>
      Promise.all(availableTiers.map((tier) => tier.touch(getKeysWithinCapacity(tier).flatMap(addChildListKey))));
    this.writeQueue = this.writeQueue.then(touchPages);
  }

  private async writePage(
    tiers: readonly FaultTolerantTier[],
    keys: PageKeys,
    index: number,
    buffer: PooledBuffer,
  ): Promise<void> {
    const [key, tokens] = [keys.pages[index]!, keys.getPageTokens(index)];
    const payloadBytes = packPage(this.context.layout, buffer.bytes.subarray(HEADER_BYTES), tokens.length);
    const entry = encodeEntry(key, buffer.bytes, payloadBytes);
    await Promise.all(
      tiers.map(async (tier) => {
        if (await tier.write(key, entry, buffer))
          await this.context.childIndex.addChild(tier, keys.getChildListKey(index), tokens);
      }),
    );
  }
}
