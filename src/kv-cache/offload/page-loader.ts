import { getPageBytes } from '../../common/page-layout.ts';
import { getEntryBytes, HEADER_BYTES } from '../../common/storage/entry.ts';
import type { FaultTolerantTier } from './fault-tolerant-tier.ts';
import { getPackedBytes, unpackPage } from './page-packing.ts';
import { PrefixLoader } from './prefix-loader.ts';
import { MIN_LOAD_TOKENS } from './protocol.ts';

/** A stored page with `slotCount` tokens, which matches the prompt up to position `end`. */
interface StoredPage {
  readonly key: string;
  readonly slotCount: number;
  readonly end: number;
}

/** Loads one prompt's longest stored prefix into the pool, from each tier that is faster than prefill. */
export class PageLoader extends PrefixLoader {
  private readonly copies: Promise<void>[] = [];

  protected async loadFromTiers(): Promise<void> {
    const { endPosition } = this.job;
    for (const tier of this.context.tiers) {
      if (this.isStopped || endPosition - this.loadedLength < MIN_LOAD_TOKENS) break;
      if (this.shouldSkipLoad(tier, tier.lookupLatency.medianMs, endPosition)) continue;
      const pages = await this.findStoredPages(tier);
      const end = pages.at(-1)?.end ?? 0;
      if (end - this.loadedLength < MIN_LOAD_TOKENS) continue;
      for (const [index, page] of pages.entries()) {
        if (this.isStopped || this.shouldSkipLoad(tier, tier.readLatency.block.medianMs * (pages.length - index), end))
          break;
        if (!(await this.loadPage(tier, page))) {
          // Corruption tends to affect neighboring pages too. The rest are about to be recomputed and saved again.
          await tier.discard(pages.slice(index).map(({ key }) => key));
          break;
        }
        if (index === 0) tier.totals.hits++;
      }
    }
    await Promise.all(this.copies);
  }

  /** Returns the contiguous pages that `tier` has, followed by the longest partial match of the next page. */
  private async findStoredPages(tier: FaultTolerantTier): Promise<StoredPage[]> {
    const { keys } = this;
    const { pageSize } = this.context.layout;
    let index = Math.floor(this.loadedLength / pageSize);
    const presence = await tier.touch(keys.pages.slice(index));
    if (!presence) return [];
    const pages: StoredPage[] = [];
    const addPage = (key: string, slotCount: number, matchedSlotCount: number) => {
      const end = Math.min(index * pageSize + matchedSlotCount, this.job.endPosition);
      if (end > (pages.at(-1)?.end ?? this.loadedLength)) pages.push({ key, slotCount, end });
    };
    for (const isPresent of presence) {
      const tokens = keys.getPageTokens(index);
      if (!isPresent) {
        const [match] = await this.context.childIndex.matchChildren(tier, keys.getChildListKey(index), tokens);
        if (match) addPage(keys.getSiblingKey(index, match.tokens), match.tokens.length, match.matchLength);
        break;
      }
      addPage(keys.pages[index]!, tokens.length, tokens.length);
      index++;
    }
    return pages;
  }

  /** Does not await the engine's copy, so that the engine can copy many pages between two steps. */
  private async loadPage(tier: FaultTolerantTier, { key, slotCount, end }: StoredPage): Promise<boolean> {
    const { layout, buffers, requestCopy } = this.context;
    const buffer = await buffers.acquire(getEntryBytes(getPageBytes(layout)));
    const startMs = performance.now();
    const payload = await tier.read(key, buffer);
    const isFound = payload?.length === getPackedBytes(layout, slotCount);
    if (isFound) {
      unpackPage(layout, buffer.bytes.subarray(HEADER_BYTES), slotCount);
      tier.readLatency.block.recordLatency(startMs);
      tier.totals.loadedTokens += end - this.loadedLength;
      this.loadedLength = end;
      const copied = requestCopy({
        type: 'copyIn',
        id: this.jobId,
        offset: payload.byteOffset,
        end,
        tier: tier.tier.name,
      });
      this.copies.push(
        buffer.retainUntilSettled(copied).then((succeeded) => {
          this.isStopped ||= !succeeded;
        }),
      );
    }
    buffer.release();
    return isFound;
  }
}
