import {
  type BlockPages,
  COMPLETED_FENCE,
  type PageLayout,
  type PageSegment,
  type PageTransfer,
} from '../common/page-layout.ts';
import { type CacheLayout, type KvPlacement, listLayerCaches } from './cache-layout.ts';
import { createHostPool } from './host-pool.ts';

/** The same bytes of one page in `tensorCount` consecutive pool tensors. They are adjacent in host memory. */
export interface PoolSpan {
  readonly page: number;
  readonly firstTensorIndex: number;
  readonly tensorCount: number;
  /** Within the page. */
  readonly byteOffset: number;
  /** Per tensor. */
  readonly byteLength: number;
  readonly hostOffset: number;
}

/** A device's access to its KV pool. It is ordered as `PageTransfer` is. */
export interface PoolMemory extends Pick<PageTransfer, 'createFence'> {
  /** Present if host memory must be pinned, with this library. */
  readonly cudaRuntimeLibrary?: string;
  /** Called before the first step, once for each kind of tier. */
  prepare(staging?: Uint8Array): void;
  read(spans: readonly PoolSpan[], to: Uint8Array): void;
  write(spans: readonly PoolSpan[], from: Uint8Array): void;
}

/** A span in a block's full-attention page, or in one of its window pages. */
type BlockSpan = Omit<PoolSpan, 'page'> & Pick<KvPlacement, 'windowPageIndex'>;

function listKvPlacements({ placements }: CacheLayout): KvPlacement[] {
  return [...new Set(placements)].filter((placement) => placement.kind === 'kv');
}

const isFullAttention = ({ windowPageIndex }: KvPlacement) => windowPageIndex === undefined;

/** The caches of each of `placements`, in as few spans as possible. */
function listBlockSpans(placements: readonly KvPlacement[]): BlockSpan[] {
  const spans: BlockSpan[] = [];
  let hostOffset = 0;
  for (const placement of placements) {
    const { windowPageIndex } = placement;
    for (const { tensorIndex, byteOffset, blockBytes } of listLayerCaches(placement)) {
      const span = { firstTensorIndex: tensorIndex, tensorCount: 1, byteOffset, byteLength: blockBytes };
      const merged = spans.length > 0 && mergeSpans(spans.at(-1)!, { ...span, hostOffset, windowPageIndex });
      if (merged) spans[spans.length - 1] = merged;
      else spans.push({ ...span, hostOffset, windowPageIndex });
      hostOffset += blockBytes;
    }
  }
  return spans;
}

/** Either all spans are in one arena, or each covers a page of a dense tensor. */
function mergeSpans(first: BlockSpan, second: BlockSpan): BlockSpan | undefined {
  if (first.windowPageIndex !== second.windowPageIndex) return undefined;
  if (second.firstTensorIndex === first.firstTensorIndex + first.tensorCount) {
    return { ...first, tensorCount: first.tensorCount + 1 };
  }
  const isAdjacent =
    second.firstTensorIndex === first.firstTensorIndex && second.byteOffset === first.byteOffset + first.byteLength;
  return isAdjacent ? { ...first, byteLength: first.byteLength + second.byteLength } : undefined;
}

function getStatePageBytes({ placements }: CacheLayout): number[] | undefined {
  const lastLayer = placements.findLast((placement) => placement.kind === 'state');
  if (!lastLayer) return undefined;
  const { firstUnit, unitCount, unitBytes, unitsPerPage } = lastLayer;
  const totalUnitCount = firstUnit + unitCount;
  return Array.from(
    { length: Math.ceil(totalUnitCount / unitsPerPage) },
    (_, index) => Math.min(unitsPerPage, totalUnitCount - index * unitsPerPage) * unitBytes,
  );
}

/** `segments` describe one block of every layer that has its own KV, in layer order. */
export function createPageLayout(cacheLayout: CacheLayout, segments: readonly PageSegment[]): PageLayout {
  const { pageSize, cacheGroups } = cacheLayout;
  if (!cacheGroups) return { pageSize, segments };
  const groups = {
    fullPageBytes: listKvPlacements(cacheLayout)
      .filter(isFullAttention)
      .flatMap(listLayerCaches)
      .reduce((sum, { blockBytes }) => sum + blockBytes, 0),
    windowSize: cacheGroups.slidingWindow?.windowSize,
    statePageBytes: getStatePageBytes(cacheLayout),
  };
  return { pageSize, segments, groups };
}

/** Gathers and scatters by layer, so that the stored form of a block does not depend on its placement in the pool. */
export function createPageTransfer(cacheLayout: CacheLayout, layout: PageLayout, memory: PoolMemory): PageTransfer {
  const placements = listKvPlacements(cacheLayout);
  const [blockSpans, fullSpans] = [listBlockSpans(placements), listBlockSpans(placements.filter(isFullAttention))];
  const locateFullPage = (page: number) => fullSpans.map((span) => ({ ...span, page }));
  const locateBlock = ({ fullPage, windowPages }: BlockPages) =>
    blockSpans.flatMap((span) => {
      const page = span.windowPageIndex === undefined ? fullPage : windowPages?.[span.windowPageIndex];
      return page === undefined ? [] : { ...span, page };
    });
  const locateState = (page: number, index: number) => {
    const byteLength = layout.groups!.statePageBytes![index]!;
    return [{ page, firstTensorIndex: 0, tensorCount: 1, byteOffset: 0, byteLength, hostOffset: 0 }];
  };
  return {
    layout,
    prepare: (staging) => memory.prepare(staging),
    read: (page, to) => memory.read(locateFullPage(page), to),
    write: (page, from) => memory.write(locateFullPage(page), from),
    createFence: () => memory.createFence(),
    createHostPool: (capacityBytes) => createHostPool(cacheLayout, memory, capacityBytes),
    groups: layout.groups && {
      readBlock: (block, to) => memory.read(locateBlock(block), to),
      writeBlock: (block, from) => memory.write(locateBlock(block), from),
      readState: (page, index, to) => memory.read(locateState(page, index), to),
      writeState: (page, index, from) => memory.write(locateState(page, index), from),
    },
  };
}

/** For a device that copies one tensor at a time. Yields each tensor's part of `spans`, with its view of `host`. */
export function* iterateTensorSpans(spans: readonly PoolSpan[], host: Uint8Array) {
  for (const { page, firstTensorIndex, tensorCount, byteOffset, byteLength, hostOffset } of spans) {
    for (let index = 0; index < tensorCount; index++) {
      const hostBytes = host.subarray(hostOffset + index * byteLength, hostOffset + (index + 1) * byteLength);
      yield { tensorIndex: firstTensorIndex + index, page, byteOffset, hostBytes };
    }
  }
}

/** A pool in host memory. Its copies are synchronous. */
export function createHostPoolMemory(tensors: readonly Uint8Array[], pageStride: number): PoolMemory {
  return {
    prepare() {},
    createFence: () => COMPLETED_FENCE,
    read(spans, to) {
      for (const { tensorIndex, page, byteOffset, hostBytes } of iterateTensorSpans(spans, to)) {
        const start = page * pageStride + byteOffset;
        hostBytes.set(tensors[tensorIndex]!.subarray(start, start + hostBytes.length));
      }
    },
    write(spans, from) {
      for (const { tensorIndex, page, byteOffset, hostBytes } of iterateTensorSpans(spans, from)) {
        tensors[tensorIndex]!.set(hostBytes, page * pageStride + byteOffset);
      }
    },
  };
}
