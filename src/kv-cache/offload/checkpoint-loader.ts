import { getEntryBytes, HEADER_BYTES } from '../../common/storage/entry.ts';
import type { PooledBuffer } from './buffer-pool.ts';
import { CheckpointFinder, type StoredCheckpoint, type StoredPart } from './checkpoint-finder.ts';
import { countFullOnlyBlocks, getPartBytes } from './checkpoint-parts.ts';
import type { FaultTolerantTier } from './fault-tolerant-tier.ts';
import { getPackedBytes, unpackPage } from './page-packing.ts';
import { PrefixLoader } from './prefix-loader.ts';
import { MIN_LOAD_TOKENS } from './protocol.ts';

/** Per tier. After an unreadable entry, the next attempt finds a shorter checkpoint. */
const MAX_LOAD_ATTEMPTS = 3;

/** `skipped`: prefill is faster, or the load has ended. `refused`: the engine did not make a copy. */
type CopyOutcome = 'loaded' | 'skipped' | 'unreadable' | 'refused';

/**
 * Loads one prompt's longest stored checkpoint, for a model with cache groups. The sequence advances only when the
 * engine has received all parts.
 */
export class CheckpointLoader extends PrefixLoader {
  private readonly tiersWithHit = new Set<FaultTolerantTier>();
  private matchLength = this.job.matchLength ?? 0;

  protected async loadFromTiers(): Promise<void> {
    const { startPosition, endPosition, leasePositions = [] } = this.job;
    const stops = leasePositions.filter((position) => position > startPosition && position < endPosition);
    for (const end of [...stops, endPosition]) {
      for (const tier of this.context.tiers) await this.loadFromTier(tier, end);
      if (this.loadedLength < end) return;
    }
  }

  private async loadFromTier(tier: FaultTolerantTier, end: number): Promise<void> {
    const { endPosition, leasePositions = [] } = this.job;
    // A short load up to a lease is worthwhile, because the load cannot continue without it.
    const minPosition = Math.min(this.loadedLength + MIN_LOAD_TOKENS, leasePositions.includes(end) ? end : Infinity);
    for (let attempt = 0; attempt < MAX_LOAD_ATTEMPTS; attempt++) {
      if (this.isStopped || Math.max(minPosition, this.loadedLength + 1) > end) return;
      if (this.shouldSkipLoad(tier, tier.lookupLatency.medianMs, endPosition)) return;
      const finder = new CheckpointFinder(this.context, tier, this.keys, this.loadedLength);
      const checkpoint = await finder.findCheckpoint(minPosition, end);
      if (!checkpoint || (await this.loadCheckpoint(tier, checkpoint)) !== 'retry') return;
    }
  }

  private async loadCheckpoint(tier: FaultTolerantTier, checkpoint: StoredCheckpoint): Promise<'done' | 'retry'> {
    const { layout } = this.context;
    const { position } = checkpoint;
    const sharedBlockCount = Math.min(
      Math.floor(this.matchLength / layout.pageSize),
      countFullOnlyBlocks(layout, position),
    );
    const storedParts = checkpoint.parts.filter((part) => getPartBytes(layout, part) > 0);
    const parts = storedParts.filter(({ kind, index }) => kind === 'state' || index >= sharedBlockCount);
    const outcome = await this.copyParts(tier, position, parts);
    if (outcome === 'loaded') this.recordHit(tier, position);
    if (outcome !== 'refused') return outcome === 'unreadable' ? 'retry' : 'done';
    // The pool may have evicted the matched pages since the load started. Otherwise it has no room for the checkpoint.
    this.matchLength = 0;
    this.isStopped ||= parts.length === storedParts.length;
    return 'retry';
  }

  /** Copies are not awaited one by one, so that the engine can copy many parts between two steps. */
  private async copyParts(
    tier: FaultTolerantTier,
    position: number,
    parts: readonly StoredPart[],
  ): Promise<CopyOutcome> {
    const { layout, buffers, requestCopy } = this.context;
    const copies: Promise<void>[] = [];
    let outcome: CopyOutcome = parts.length > 0 ? 'loaded' : 'skipped';
    for (let partIndex = 0; partIndex < parts.length && outcome === 'loaded'; partIndex++) {
      const [part, remainingParts] = [parts[partIndex]!, parts.slice(partIndex)];
      if (this.isStopped || this.shouldSkipLoad(tier, estimateReadMs(tier, remainingParts), position)) {
        outcome = 'skipped';
        break;
      }
      const buffer = await buffers.acquire(getEntryBytes(getPartBytes(layout, part)));
      if (await this.readPart(tier, part, buffer)) {
        const copied = requestCopy({
          type: 'copyIn',
          id: this.jobId,
          offset: buffer.bytes.byteOffset + HEADER_BYTES,
          end: position,
          part: { kind: part.kind, index: part.index },
          tier: tier.tier.name,
          isFirstPart: partIndex === 0,
          isLastPart: partIndex === parts.length - 1,
        });
        copies.push(
          buffer.retainUntilSettled(copied).then((succeeded) => {
            if (!succeeded) outcome = 'refused';
          }),
        );
      } else {
        outcome = 'unreadable';
        // Corruption tends to affect neighboring entries too. The rest are about to be recomputed and saved again.
        await tier.discard(remainingParts.map(({ key }) => key));
      }
      buffer.release();
    }
    await Promise.all(copies);
    return outcome;
  }

  private async readPart(tier: FaultTolerantTier, part: StoredPart, buffer: PooledBuffer): Promise<boolean> {
    const { layout } = this.context;
    const startMs = performance.now();
    const payload = await tier.read(part.key, buffer);
    const isBlock = part.kind === 'block';
    const expectedBytes = isBlock ? getPackedBytes(layout, part.slotCount) : getPartBytes(layout, part);
    if (payload?.length !== expectedBytes) return false;
    if (isBlock) unpackPage(layout, buffer.bytes.subarray(HEADER_BYTES), part.slotCount);
    tier.readLatency[part.kind].recordLatency(startMs);
    return true;
  }

  private recordHit(tier: FaultTolerantTier, position: number): void {
    if (!this.tiersWithHit.has(tier)) tier.totals.hits++;
    this.tiersWithHit.add(tier);
    tier.totals.loadedTokens += position - this.loadedLength;
    this.loadedLength = position;
  }
}

function estimateReadMs({ readLatency }: FaultTolerantTier, parts: readonly StoredPart[]): number {
  const medianMs = {
    block: readLatency.block.medianMs,
    full: readLatency.full.medianMs,
    state: readLatency.state.medianMs,
  };
  return parts.reduce((sum, { kind }) => sum + medianMs[kind], 0);
}
