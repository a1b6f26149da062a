import { getPageBytes, type PageLayout, type PageSegment } from '../../common/page-layout.ts';

// A partial page is stored without its unused slots, which may still contain another tenant's data.

function getPackedRowBytes({ slotBytes, interleavedBytes }: PageSegment, slotCount: number): number {
  return (interleavedBytes ? slotCount + (slotCount % 2) : slotCount) * slotBytes;
}

export function getPackedBytes({ segments }: PageLayout, slotCount: number): number {
  return segments.reduce((sum, segment) => sum + segment.rows * getPackedRowBytes(segment, slotCount), 0);
}

/** Compacts the first `slotCount` slots of every row to the start of `page`. Returns the packed size in bytes. */
export function packPage(layout: PageLayout, page: Uint8Array, slotCount: number): number {
  if (slotCount === layout.pageSize) return getPageBytes(layout);
  let [sourceOffset, targetOffset] = [0, 0];
  for (const segment of layout.segments) {
    const { rows, slotBytes, interleavedBytes } = segment;
    const packedRowBytes = getPackedRowBytes(segment, slotCount);
    for (let row = 0; row < rows; row++) {
      page.copyWithin(targetOffset, sourceOffset, sourceOffset + packedRowBytes);
      sourceOffset += layout.pageSize * slotBytes;
      targetOffset += packedRowBytes;
      if (!interleavedBytes || slotCount % 2 === 0) continue;
      // Slots are interleaved in pairs, so zero the unused half of the last pair.
      for (
        let offset = targetOffset - 2 * slotBytes + interleavedBytes;
        offset < targetOffset;
        offset += 2 * interleavedBytes
      ) {
        for (let byte = offset; byte < offset + interleavedBytes; byte++) page[byte] = 0;
      }
    }
  }
  return targetOffset;
}

/** The inverse of `packPage`. Unused slots are zeroed. */
export function unpackPage(layout: PageLayout, page: Uint8Array, slotCount: number): void {
  if (slotCount === layout.pageSize) return;
  let [sourceOffset, targetOffset] = [getPackedBytes(layout, slotCount), getPageBytes(layout)];
  for (const segment of layout.segments.toReversed()) {
    const [packedRowBytes, rowBytes] = [getPackedRowBytes(segment, slotCount), layout.pageSize * segment.slotBytes];
    for (let row = 0; row < segment.rows; row++) {
      sourceOffset -= packedRowBytes;
      targetOffset -= rowBytes;
      page
        .copyWithin(targetOffset, sourceOffset, sourceOffset + packedRowBytes)
        .fill(0, targetOffset + packedRowBytes, targetOffset + rowBytes);
    }
  }
}
