import type { PageLayout } from '../../common/page-layout.ts';
import { type CheckpointPart, listCheckpointParts } from './checkpoint-parts.ts';
import type { FaultTolerantTier } from './fault-tolerant-tier.ts';
import type { PageKeys } from './page-keys.ts';
import type { TransferContext } from './page-saver.ts';

export interface StoredPart extends CheckpointPart {
  readonly key: string;
  /** The number of tokens in a `block` entry. It may extend past the checkpoint. */
  readonly slotCount: number;
}

export interface StoredCheckpoint {
  readonly position: number;
  readonly parts: readonly StoredPart[];
}

/**
 * Finds the longest prefix of a prompt at which a tier has every cache group. A lookup refreshes an entry, so windows
 * and states are looked up from the end backward, and those of a conversation's earlier turns can expire.
 */
export class CheckpointFinder {
  private readonly context: TransferContext;
  private readonly layout: PageLayout;
  private readonly tier: FaultTolerantTier;
  private readonly keys: PageKeys;
  private readonly startPosition: number;
  private readonly presence = new Map<string, boolean>();

  /** The sequence already has its first `startPosition` tokens. */
  constructor(context: TransferContext, tier: FaultTolerantTier, keys: PageKeys, startPosition: number) {
    this.context = context;
    this.layout = context.layout;
    this.tier = tier;
    this.keys = keys;
    this.startPosition = startPosition;
  }

  /** Returns the longest checkpoint from `minPosition`, which must exceed `startPosition`, to `maxPosition`. */
  async findCheckpoint(minPosition: number, maxPosition: number): Promise<StoredCheckpoint | undefined> {
    const { pageSize, groups } = this.layout;
    const missingIndex = await this.findFirstMissingBlock(Math.floor(maxPosition / pageSize));
    const end = Math.min(maxPosition, (missingIndex + 1) * pageSize);
    const match = groups!.statePageBytes ? undefined : await this.matchWindow(missingIndex, minPosition, end);
    return (await this.findMarkedCheckpoint(match ? match.position + 1 : minPosition, end)) ?? match;
  }

  /** Returns the index of the first block that the tier has in neither form, or `maxIndex`. */
  private async findFirstMissingBlock(maxIndex: number): Promise<number> {
    const { keys, layout } = this;
    const indices = getRange(Math.floor(this.startPosition / layout.pageSize), maxIndex);
    const getFullKey = (index: number) => keys.getPartKey({ kind: 'full', index }, Infinity);
    if (layout.groups!.windowSize !== undefined) await this.lookUpKeys(indices.map(getFullKey));
    const otherIndices = indices.filter((index) => !this.presence.get(getFullKey(index)));
    await this.lookUpKeys(otherIndices.map((index) => keys.pages[index]!));
    return otherIndices.find((index) => !this.presence.get(keys.pages[index]!)) ?? maxIndex;
  }

  /**
   * Without a recurrent state, a sequence can resume at any token whose window is stored. This tries the longest
   * partial match of block `index`, and then the start of that block.
   */
  private async matchWindow(index: number, minPosition: number, maxPosition: number) {
    const { keys, layout } = this;
    const [start, promptTokens] = [index * layout.pageSize, keys.getPageTokens(index)];
    const children = await this.context.childIndex.matchChildren(this.tier, keys.getChildListKey(index), promptTokens);
    const candidates = [{ tokens: promptTokens, matchLength: promptTokens.length }, ...children]
      .map(({ tokens, matchLength }) => ({ tokens, position: Math.min(start + matchLength, maxPosition) }))
      .filter(({ position }) => position > start && position >= minPosition)
      // Releases without cache groups stored a partial block under its sibling key.
      .flatMap(({ tokens, position }) =>
        [keys.getBlockKey(index, tokens), keys.getSiblingKey(index, tokens)].map((key) => ({
          position,
          lastBlock: { kind: 'block', index, key, slotCount: tokens.length } as const,
        })),
      );
    await this.lookUpKeys(candidates.map(({ lastBlock }) => lastBlock.key));
    const best = candidates.find(({ lastBlock }) => this.presence.get(lastBlock.key));
    const match = best && (await this.resolveParts(best.position, best.lastBlock));
    return match ?? (start >= minPosition ? this.resolveParts(start) : undefined);
  }

  /** Looks up every position in each block that has a marker. That needs no list, which could overflow or be stale. */
  private async findMarkedCheckpoint(minPosition: number, maxPosition: number) {
    if (minPosition > maxPosition) return undefined;
    const { keys } = this;
    const { pageSize, groups } = this.layout;
    const indices = getRange(Math.floor((minPosition - 1) / pageSize), Math.ceil(maxPosition / pageSize));
    await this.lookUpKeys(indices.map((index) => keys.getMarkerKey(index)));
    for (const index of indices.filter((other) => this.presence.get(keys.getMarkerKey(other))).reverse()) {
      const [first, last] = [
        Math.max(minPosition, index * pageSize + 1),
        Math.min(maxPosition, (index + 1) * pageSize),
      ];
      const part: CheckpointPart = groups!.statePageBytes ? { kind: 'state', index: 0 } : { kind: 'block', index };
      const candidates = getRange(first, last + 1).map((position) => ({
        position,
        key: keys.getPartKey(part, position),
      }));
      await this.lookUpKeys(candidates.map(({ key }) => key));
      for (const { position, key } of candidates.reverse()) {
        const checkpoint = this.presence.get(key) && (await this.resolveParts(position));
        if (checkpoint) return checkpoint;
      }
    }
    return undefined;
  }

  /** Returns undefined unless the tier has every part. `lastBlock` replaces the entry that ends at `position`. */
  private async resolveParts(position: number, lastBlock?: StoredPart): Promise<StoredCheckpoint | undefined> {
    const { keys, layout } = this;
    const parts = listCheckpointParts(layout, position, this.startPosition).map((part): StoredPart => {
      if (part.kind === 'block' && part.index === lastBlock?.index) return lastBlock;
      const key = keys.getPartKey(part, position);
      // A `block` entry contains the full-attention layers too.
      if (part.kind === 'full' && !this.presence.get(key))
        return { kind: 'block', index: part.index, key: keys.pages[part.index]!, slotCount: layout.pageSize };
      return { ...part, key, slotCount: Math.min(layout.pageSize, position - part.index * layout.pageSize) };
    });
    await this.lookUpKeys(parts.map(({ key }) => key));
    return parts.every(({ key }) => this.presence.get(key)) ? { position, parts } : undefined;
  }

  /** Adds `keys` to `presence`, with at most one call to the tier. */
  private async lookUpKeys(keys: readonly string[]): Promise<void> {
    const newKeys = [...new Set(keys)].filter((key) => !this.presence.has(key));
    const presence = newKeys.length > 0 ? await this.tier.touch(newKeys) : [];
    for (const [index, key] of newKeys.entries()) this.presence.set(key, presence?.[index] ?? false);
  }
}

/** The integers from `start` up to but not including `end`. */
function getRange(start: number, end: number): number[] {
  return Array.from({ length: end - start }, (_, offset) => start + offset);
}
