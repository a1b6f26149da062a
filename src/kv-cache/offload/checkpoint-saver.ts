import { encodeEntry, getEntryBytes, HEADER_BYTES, IO_BLOCK_BYTES } from '../../common/storage/entry.ts';
import type { PooledBuffer } from './buffer-pool.ts';
import { type CheckpointPart, getPartBytes, listCheckpointParts } from './checkpoint-parts.ts';
import type { FaultTolerantTier } from './fault-tolerant-tier.ts';
import type { PageKeys } from './page-keys.ts';
import { packPage } from './page-packing.ts';
import type { TransferContext } from './page-saver.ts';

interface CheckpointEntry {
  readonly key: string;
  /** Absent for the marker. */
  readonly part?: CheckpointPart;
  readonly payloadBytes: number;
}

/**
 * Writes the parts of the checkpoint at `position` to the tiers that lack them, and then its marker. A tier gets nothing
 * after its first missing entry: the rest could not be loaded, and a deletion could not find it.
 */
export async function saveCheckpoint(
  context: TransferContext,
  jobId: number,
  keys: PageKeys,
  position: number,
): Promise<void> {
  const { layout, buffers, requestCopy } = context;
  const entries: CheckpointEntry[] = listCheckpointParts(layout, position).map((part) => ({
    key: keys.getPartKey(part, position),
    part,
    payloadBytes: getPartBytes(layout, part),
  }));
  const blockCount = keys.pages.length;
  entries.push({ key: keys.getMarkerKey(blockCount - 1), payloadBytes: 0 });
  const presenceByTier = await findTargetTiers(context.tiers, entries);

  // Copy requests run ahead of the writes, because the engine serves them only once per step.
  let writeQueue = Promise.resolve();
  for (const [index, entry] of entries.entries()) {
    const getTargetTiers = () => [...presenceByTier.keys()].filter((tier) => !presenceByTier.get(tier)![index]);
    if (getTargetTiers().length === 0) continue;
    const { part, payloadBytes } = entry;
    const buffer = await buffers.acquire(getEntryBytes(payloadBytes));
    const offset = buffer.bytes.byteOffset + HEADER_BYTES;
    const copied = payloadBytes === 0 || requestCopy({ type: 'copyOut', id: jobId, offset, end: position, part });
    writeQueue = writeQueue.then(async () => {
      if (!(await copied)) presenceByTier.clear();
      for (const tier of await writeEntry(context, getTargetTiers(), keys, entry, buffer)) presenceByTier.delete(tier);
      buffer.release();
    });
  }
  await writeQueue;

  // Touch the entries again after the writes, so that the end of the prefix is evicted before its start.
  const keysInOrder = entries.flatMap(({ key }, index) =>
    index < blockCount && context.childIndex.isRefreshedOnAccess ? [key, keys.getChildListKey(index)] : [key],
  );
  await Promise.all(presenceByTier.keys().map((tier) => tier.touch(keysInOrder)));
}

/** Returns which `entries` are present in each available tier that can hold all of them. */
async function findTargetTiers(tiers: readonly FaultTolerantTier[], entries: readonly CheckpointEntry[]) {
  const totalBytes = entries.reduce((sum, { payloadBytes }) => sum + getEntryBytes(payloadBytes) + IO_BLOCK_BYTES, 0);
  const presenceByTier = new Map<FaultTolerantTier, boolean[]>();
  const touchEntries = async (tier: FaultTolerantTier) => {
    const presence = await tier.touch(entries.map(({ key }) => key));
    if (presence) presenceByTier.set(tier, presence);
  };
  await Promise.all(tiers.filter(({ tier }) => totalBytes <= tier.capacityBytes).map(touchEntries));
  return presenceByTier;
}

/** Returns the tiers on which the write failed. */
async function writeEntry(
  { layout, childIndex }: TransferContext,
  tiers: readonly FaultTolerantTier[],
  keys: PageKeys,
  { key, part, payloadBytes }: CheckpointEntry,
  buffer: PooledBuffer,
): Promise<FaultTolerantTier[]> {
  if (tiers.length === 0) return [];
  const tokens = part && part.kind !== 'state' ? keys.getPageTokens(part.index) : undefined;
  const packedBytes =
    part?.kind === 'block' ? packPage(layout, buffer.bytes.subarray(HEADER_BYTES), tokens!.length) : payloadBytes;
  const encodedEntry = encodeEntry(key, buffer.bytes, packedBytes);
  const failedTiers: FaultTolerantTier[] = [];
  await Promise.all(
    tiers.map(async (tier) => {
      if (!(await tier.write(key, encodedEntry, buffer))) failedTiers.push(tier);
      else if (tokens) await childIndex.addChild(tier, keys.getChildListKey(part!.index), tokens);
    }),
  );
  return failedTiers;
}
