import { expect, test } from 'vitest';
import { getPageBytes } from '../../../src/common/page-layout.ts';
import { tryCreateHostPool } from '../../../src/kv-cache/host-tier/try-create-host-pool.ts';
import { requireAddon } from '../../../src/native/addon.ts';
import { createCacheLayout } from '../../../src/runner/cache-layout.ts';
import { createPageCopier } from '../../../src/runner/cpu/page-copier.ts';
import { CudaKvPool } from '../../../src/runner/gpu/cuda-kv-pool.ts';
import { getGpuPageSegments, listRowSlotBytes } from '../../../src/runner/gpu/kv-format.ts';
import { createHostPoolMemory, createPageLayout, createPageTransfer } from '../../../src/runner/page-transfer.ts';
import { HostStream } from '../../support/cuda-kernels/host-stream.ts';
import { toBytes } from '../../support/simulated-stream.ts';

const [PAGE_SIZE, PAGE_COUNT, HEAD_SIZE] = [4, 8, 6];
const BLOCK_BYTES = PAGE_SIZE * HEAD_SIZE;
const WINDOWS = [8, 8, undefined, 8, 8, 8, undefined];

/** A CUDA pool whose copies complete at once. */
function createCudaPool({ tensorCount, pageStride }, rowSlotBytes) {
  const stream = new HostStream();
  const shape = { cacheCount: tensorCount, pageCount: PAGE_COUNT, pageSize: PAGE_SIZE, pageBytes: pageStride };
  const pool = new CudaKvPool(stream, stream, { ...shape, rowSlotBytes });
  pool.prepare(new Uint8Array());
  return { pool, tensors: pool.caches.map(toBytes) };
}

function createHostPool({ tensorCount, pageStride }) {
  const tensors = Array.from({ length: tensorCount }, () => new Uint8Array(PAGE_COUNT * pageStride));
  return { pool: createHostPoolMemory(tensors, pageStride), tensors };
}

test.each([
  ['an arena in host memory', true, createHostPool],
  ['dense tensors in host memory', false, createHostPool],
  ['an arena on CUDA', true, createCudaPool],
  ['dense tensors on CUDA', false, createCudaPool],
])("a block has each layer's keys and values in layer order, with %s", (_, supportsArena, createPool) => {
  const layers = WINDOWS.map((slidingWindow) => ({
    mixer: { kind: 'attention', kvHeadCount: 1, headSize: HEAD_SIZE, slidingWindow },
  }));
  const format = { pageSize: PAGE_SIZE, type: 'u8', getBlockShape: () => [BLOCK_BYTES] };
  const cacheLayout = createCacheLayout({ layers, maxModelLength: 64 }, { ...format, supportsArena });
  const { pool, tensors } = createPool(cacheLayout.pool);
  const layout = createPageLayout(cacheLayout, [{ rows: 2 * layers.length, slotBytes: HEAD_SIZE }]);
  const transfer = createPageTransfer(cacheLayout, layout, pool);
  const block = { fullPage: 3, windowPages: [6, 1, 4] };
  const listCacheValues = ({ fullPage, windowPages }) =>
    cacheLayout.placements.flatMap(({ keys, values, windowPageIndex }) =>
      [keys, values].flatMap(({ tensorIndex, byteOffset }) => {
        const start = (windowPages[windowPageIndex] ?? fullPage) * cacheLayout.pool.pageStride + byteOffset;
        return [...tensors[tensorIndex].subarray(start, start + BLOCK_BYTES)];
      }),
    );

  const stored = Uint8Array.from({ length: getPageBytes(layout) }, (_byte, index) => 1 + (index % 251));
  transfer.groups.writeBlock(block, stored);
  expect(listCacheValues(block)).toEqual([...stored]);
  const copy = new Uint8Array(stored.length);
  transfer.groups.readBlock(block, copy);
  expect(copy).toEqual(stored);

  // Only the full-attention layers are written without window pages, and by `write`.
  const expected = [...stored].map((byte, index) => (WINDOWS[Math.floor(index / BLOCK_BYTES / 2)] ? 0 : byte));
  const fullPage = new Uint8Array(layout.groups.fullPageBytes);
  transfer.groups.writeBlock({ fullPage: 0 }, stored);
  transfer.read(0, fullPage);
  transfer.write(2, fullPage);
  expect([...fullPage]).toEqual(expected.filter(Boolean));
  expect(listCacheValues({ fullPage: 2, windowPages: [5, 5, 5] })).toEqual(expected);
});

/** The offsets of a slot's bytes in a page with `segments`. */
function listSlotOffsets(segments, slot) {
  let rowOffset = 0;
  return segments.flatMap(({ rows, slotBytes, interleavedBytes: unitBytes = slotBytes }) =>
    Array.from({ length: rows }, () => {
      const start = rowOffset + (slot - (slot % 2)) * slotBytes + (slot % 2) * unitBytes;
      rowOffset += PAGE_SIZE * slotBytes;
      return Array.from({ length: slotBytes }, (_, byte) => start + byte + byte - (byte % unitBytes));
    }).flat(),
  );
}

function createCpuCopier(segments) {
  const pageStride = getPageBytes({ pageSize: PAGE_SIZE, segments }) / 2;
  const { tensors } = createHostPool({ tensorCount: 2, pageStride });
  return {
    segments,
    tensors,
    copyPage: createPageCopier(requireAddon(), tensors, pageStride, { pageSize: PAGE_SIZE, segments }),
  };
}

function createCudaCopier(kvDtype) {
  const layers = Array(2).fill({ mixer: { kind: 'attention', kvHeadCount: 3, headSize: HEAD_SIZE } });
  const segments = getGpuPageSegments({ layers }, kvDtype);
  const poolTensors = { tensorCount: 4, pageStride: getPageBytes({ pageSize: PAGE_SIZE, segments }) / 4 };
  const { pool, tensors } = createCudaPool(poolTensors, listRowSlotBytes({ pool: poolTensors }, segments));
  const copyPage = (pageCopy) => pool.queueStep({ pageCopies: [pageCopy], sequences: [] }, () => {});
  return { segments, tensors, copyPage };
}

const SCALES = { rows: 1, slotBytes: 4 };

test.each([
  [
    'bf16 on the CPU',
    () =>
      createCpuCopier([
        { rows: 50, slotBytes: 4 },
        { rows: 1, slotBytes: 200, interleavedBytes: 2 },
      ]),
  ],
  ['int8 on the CPU', () => createCpuCopier([{ rows: 70, slotBytes: 1 }, SCALES, { rows: 1, slotBytes: 70 }, SCALES])],
  [
    'interleaved int8 on the CPU',
    () => createCpuCopier([{ rows: 8, slotBytes: 2 }, SCALES, { rows: 1, slotBytes: 16, interleavedBytes: 1 }, SCALES]),
  ],
  ['16-bit KV on CUDA', () => createCudaCopier(undefined)],
  ['FP8 on CUDA', () => createCudaCopier('fp8')],
])('a copy of slots changes exactly those slots, with %s', (_, createCopier) => {
  const { segments, tensors, copyPage } = createCopier();
  const pageStride = tensors[0].length / PAGE_COUNT;
  const readPage = (page) =>
    Buffer.concat(tensors.map((bytes) => bytes.subarray(page * pageStride, (page + 1) * pageStride)));
  const slotOffsets = Array.from({ length: PAGE_SIZE }, (_slot, slot) => listSlotOffsets(segments, slot));
  for (let index = 0; index < PAGE_SIZE ** 3; index++) {
    const [from, to, lastIndex] = [...index.toString(PAGE_SIZE).padStart(3, '0')].map(Number);
    if (Math.max(from, to) + lastIndex >= PAGE_SIZE) continue;
    for (const [salt, bytes] of tensors.entries()) bytes.set(bytes.map((_byte, offset) => (salt + offset) % 251));
    const expected = Array.from({ length: PAGE_COUNT }, (_page, page) => readPage(page));
    for (let slot = 0; slot <= lastIndex; slot++) {
      for (const [byte, offset] of slotOffsets[to + slot].entries())
        expected[2][offset] = expected[5][slotOffsets[from + slot][byte]];
    }
    copyPage({ from: 5, to: 2, slots: { from, to, count: lastIndex + 1 } });
    expect(
      expected.every((bytes, page) => bytes.equals(readPage(page))),
      `slots ${[from, to, lastIndex]}`,
    ).toBe(true);
  }
});

test.each([
  [{ from: 0, to: PAGE_COUNT }, 0, /pages 0 and 8 must differ and be within/],
  [{ from: 1, to: 1 }, 0, /pages 1 and 1 must differ/],
  [{ from: 0, to: 1 }, 3, /2 slots from 0 to 3 exceed pageSize 4/],
])('the CPU rejects a copy of slots with the pages %j, to slot %i', (pages, to, expected) => {
  const { copyPage } = createCpuCopier([SCALES, SCALES]);
  expect(() => copyPage({ ...pages, slots: { from: 0, to, count: 2 } })).toThrow(expected);
});

test('a host pool whose addresses cannot be reserved leaves the host tier off', () => {
  const transfer = createPageTransfer({ pageBytes: 2 ** 40, placements: [] }, { segments: [] }, {});
  expect(tryCreateHostPool(transfer, 2 ** 60)).toEqual({
    hostPool: undefined,
    notes: [`The host tier is off (out of memory: cannot map ${2n ** 60n} bytes). Set a smaller --host-cache.`],
  });
});
