import assert from 'node:assert/strict';
import { createFakeMemory } from '../fake-memory.ts';

/**
 * The `HostPool` of the fake `deviceMemory`. It fails on any access to a page without memory. A copy takes effect at once,
 * and ends after `getPollCount()` polls, as does a commit. `calls` lists the copies.
 */
export function createFakeHostPool(limits, deviceMemory, capacityBytes) {
  const { pageSize } = limits;
  const pageBytes = 8 * pageSize;
  const pageCount = Math.floor(capacityBytes / pageBytes);
  const memory = createFakeMemory({ ...limits, pageCount });
  const committedPages = new Set();
  const pendingCopies = [];
  const pendingChanges = new Map();

  function copyPages(direction, copies) {
    const [source, target] = direction === 'save' ? [deviceMemory, memory] : [memory, deviceMemory];
    const hostPages = copies.map(({ from, to }) => (direction === 'save' ? to : from));
    assert(
      hostPages.every((page) => committedPages.has(page)),
      'a copy accesses a page without memory',
    );
    for (const { from, to } of copies) {
      for (const name of ['slotTokens', 'slotHashes'])
        target[name].set(source[name].subarray(from * pageSize, (from + 1) * pageSize), to * pageSize);
    }
    hostPool.calls.push({ direction, pageCount: copies.length });
    pendingCopies.push({ hostPages, pollCount: hostPool.getPollCount() });
  }

  const hostPool = {
    pageCount,
    pageBytes,
    memory,
    deviceMemory,
    committedPages,
    calls: [],
    maxCommittedCount: Infinity,
    getPollCount: () => 0,
    save: (copies) => copyPages('save', copies),
    load: (copies) => copyPages('load', copies),
    createFence() {
      const lastCopy = pendingCopies.at(-1);
      return {
        isComplete() {
          while (pendingCopies.includes(lastCopy) && pendingCopies[0].pollCount-- <= 0) pendingCopies.shift();
          return !pendingCopies.includes(lastCopy);
        },
      };
    },
    submit(page, shouldCommit) {
      assert(!pendingChanges.has(page) && committedPages.has(page) !== shouldCommit, 'a page changes twice');
      assert(!pendingCopies.some(({ hostPages }) => hostPages.includes(page)), 'a page is released during a copy');
      committedPages.delete(page);
      memory.slotHashes.fill(-1, page * pageSize, (page + 1) * pageSize);
      pendingChanges.set(page, { shouldCommit, pollCount: hostPool.getPollCount() });
    },
    takeResults() {
      const finished = [...pendingChanges].filter(([, change]) => change.pollCount-- <= 0);
      return finished.map(([slot, { shouldCommit }]) => {
        pendingChanges.delete(slot);
        if (shouldCommit && committedPages.size < hostPool.maxCommittedCount) committedPages.add(slot);
        return { slot, isCommitted: committedPages.has(slot) };
      });
    },
    close() {},
  };
  return hostPool;
}
