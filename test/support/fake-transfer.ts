import { COMPLETED_FENCE } from '../../src/common/page-layout.ts';
import { createFakeHostPool } from './tiers/fake-host-pool.ts';

/** The `PageTransfer` of `createFakeMemory`. A page is a row of tokens and a row of hashes. */
export function createFakeTransfer({ pageSize, cacheGroups }, { slotTokens, slotHashes }) {
  const { hasFullAttention = true, slidingWindow, recurrent } = cacheGroups ?? {};
  const rowBytes = 4 * pageSize;
  const listRows = (pages) =>
    pages.flatMap((page) =>
      [slotTokens, slotHashes].map(({ buffer }) => new Uint8Array(buffer, page * rowBytes, rowBytes)),
    );
  const listBlockPages = ({ fullPage, windowPages = [] }) => [...(hasFullAttention ? [fullPage] : []), ...windowPages];

  function readPages(pages, to) {
    for (const [index, row] of listRows(pages).entries()) to.set(row, index * rowBytes);
  }

  function writePages(pages, from) {
    for (const [index, row] of listRows(pages).entries())
      row.set(from.subarray(index * rowBytes, (index + 1) * rowBytes));
  }

  const blockPageCount = Number(hasFullAttention) + (slidingWindow?.pagesPerBlock ?? 0);
  const groups = cacheGroups && {
    fullPageBytes: hasFullAttention ? 2 * rowBytes : 0,
    windowSize: slidingWindow?.windowSize,
    statePageBytes: recurrent && Array(recurrent.pagesPerState).fill(2 * rowBytes),
  };
  return {
    layout: { pageSize, segments: [{ rows: 2 * blockPageCount, slotBytes: 4 }], groups },
    prepare() {},
    createHostPool: (capacityBytes) =>
      createFakeHostPool({ pageSize, cacheGroups }, { slotTokens, slotHashes }, capacityBytes),
    createFence: () => COMPLETED_FENCE,
    read: (page, to) => readPages([page], to),
    write: (page, from) => writePages([page], from),
    groups: cacheGroups && {
      readBlock: (block, to) => readPages(listBlockPages(block), to),
      writeBlock: (block, from) => writePages(listBlockPages(block), from),
      readState: (page, _index, to) => readPages([page], to),
      writeState: (page, _index, from) => writePages([page], from),
    },
  };
}
