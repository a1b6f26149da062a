import { getPageBytes, type PageCopy, type PageLayout } from '../../common/page-layout.ts';
import type { Addon } from '../../native/addon.ts';

/**
 * Returns a function that applies a `PageCopy` to `tensors`, whose pages have `pageStride` bytes each. A copy of slots
 * requires that a page's parts in `tensors`, concatenated, have `layout`. That is so without cache groups.
 */
export function createPageCopier(
  addon: Addon,
  tensors: readonly Uint8Array[],
  pageStride: number,
  layout: PageLayout,
): (pageCopy: PageCopy) => void {
  const { pageSize } = layout;
  const tensorSegments = encodeTensorSegments(layout, pageStride);
  return ({ from, to, slots }) => {
    for (const [index, tensor] of tensors.entries()) {
      if (slots && slots.count < pageSize) {
        addon.copySlots(
          tensor,
          pageStride,
          pageSize,
          tensorSegments[index]!,
          from,
          to,
          slots.from,
          slots.to,
          slots.count,
        );
      } else {
        tensor.copyWithin(to * pageStride, from * pageStride, (from + 1) * pageStride);
      }
    }
  };
}

/** The segments that start in each tensor, as `Addon.copySlots` takes them. */
function encodeTensorSegments({ pageSize, segments }: PageLayout, pageStride: number): Uint32Array[] {
  const fields: number[][] = [];
  let byteOffset = 0;
  for (const segment of segments) {
    const tensorIndex = Math.floor(byteOffset / pageStride);
    fields[tensorIndex] ??= [];
    fields[tensorIndex].push(segment.rows, segment.slotBytes, segment.interleavedBytes ?? 0);
    byteOffset += getPageBytes({ pageSize, segments: [segment] });
  }
  return fields.map((tensorFields) => Uint32Array.from(tensorFields));
}
