import type { HostPool, PageCopy } from '../common/page-layout.ts';
import { requireAddon } from '../native/addon.ts';
import type { CacheLayout } from './cache-layout.ts';
import type { PoolMemory, PoolSpan } from './page-transfer.ts';

/** Reserves addresses for up to `capacityBytes` of pages, which the device copies to and from directly. */
export function createHostPool({ pageBytes, pool }: CacheLayout, memory: PoolMemory, capacityBytes: number): HostPool {
  const pageCount = Math.max(1, Math.floor(capacityBytes / pageBytes));
  const arena = new (requireAddon().HostArena)(pageCount, pageBytes, memory.cudaRuntimeLibrary);
  const bytes = new Uint8Array(arena.buffer);
  const locatePage = (page: number, hostPage: number): PoolSpan => ({
    page,
    firstTensorIndex: 0,
    tensorCount: pool.tensorCount,
    byteOffset: 0,
    byteLength: pool.pageStride,
    hostOffset: hostPage * arena.strideBytes,
  });
  const locateSave = ({ from, to }: PageCopy) => locatePage(from, to);
  const locateLoad = ({ from, to }: PageCopy) => locatePage(to, from);
  memory.prepare();
  return {
    pageCount,
    pageBytes,
    save: (copies) => memory.read(copies.map(locateSave), bytes),
    load: (copies) => memory.write(copies.map(locateLoad), bytes),
    createFence: () => memory.createFence(),
    submit: (page, shouldCommit) => arena.submit(page, shouldCommit),
    takeResults: () => arena.takeResults(),
    close: () => arena.close(),
  };
}
