import type { PageSegment } from '../../common/page-layout.ts';
import { listAttentionMixers, type ModelSpec } from '../../model/model-spec.ts';
import type { FloatType } from '../../model/weights/stored-tensor.ts';
import type { AttentionBackend } from '../attention/attention-backend.ts';
import type { CacheLayout, KvFormat } from '../cache-layout.ts';

const HALF_BYTES = 2;
/** In an FP8 cache, each head's key or value for a token has a 16-bit scale. */
export const FP8_SCALE_BYTES = HALF_BYTES;

/** A block is `[position, head, column]` in `activationType`, or as native/cuda/fp8-kv.cuh describes. */
export function createGpuKvFormat(
  { pageSize, supportsArena, kvDtype }: Pick<AttentionBackend, 'pageSize' | 'supportsArena' | 'kvDtype'>,
  activationType: FloatType,
): KvFormat {
  return {
    pageSize,
    supportsArena,
    indexerKeyType: activationType,
    type: kvDtype ? 'u8' : activationType,
    getBlockShape: ({ kvHeadCount, headSize }) =>
      kvDtype ? [kvHeadCount, pageSize * (headSize + FP8_SCALE_BYTES)] : [pageSize, kvHeadCount, headSize],
  };
}

/** One block of every layer that has its own KV, in layer order. Adjacent rows of one slot size share a segment. */
export function getGpuPageSegments(spec: ModelSpec, kvDtype: AttentionBackend['kvDtype']): PageSegment[] {
  const segments: { rows: number; slotBytes: number }[] = [];
  const addRow = (slotBytes: number) => {
    if (segments.at(-1)?.slotBytes !== slotBytes) segments.push({ rows: 0, slotBytes });
    segments.at(-1)!.rows++;
  };
  for (const { kvHeadCount, headSize, kvSourceLayer, indexer } of listAttentionMixers(spec)) {
    if (kvSourceLayer !== undefined) continue;
    const blockRows = kvDtype
      ? Array.from({ length: kvHeadCount }, () => [headSize, FP8_SCALE_BYTES]).flat()
      : [kvHeadCount * headSize * HALF_BYTES];
    // The keys, then the values.
    [...blockRows, ...blockRows].forEach(addRow);
    if (indexer) addRow(indexer.headSize * HALF_BYTES);
  }
  return segments;
}

/** `KvPoolShape.rowSlotBytes`. Outside an arena, every cache has the same rows. */
export function listRowSlotBytes(
  { cacheGroups, pool }: CacheLayout,
  segments: readonly PageSegment[],
): number[] | undefined {
  if (cacheGroups || pool.tensorCount === 1) return undefined;
  const rowSlotBytes = segments.flatMap(({ rows, slotBytes }) => new Array<number>(rows).fill(slotBytes));
  return rowSlotBytes.slice(0, rowSlotBytes.length / pool.tensorCount);
}
