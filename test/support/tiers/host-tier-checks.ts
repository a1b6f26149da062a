import assert from 'node:assert/strict';
import { checkCacheInvariants } from '../engine/cache-checks.ts';
import { createFakeMemory } from '../fake-memory.ts';

/** Checks the entries of an idle host tier, and their contents in either memory. Returns the prefix of every leaf. */
export function checkHostTier({ hostTier, hostPool }) {
  const { cache, store } = hostTier;
  const { pageSize } = cache;
  assert.equal(hostTier.saves.size + hostTier.loads.size, 0, 'a save or a load was never closed');
  assert.equal(store.committer.committedCount, hostPool.committedPages.size);
  assert.deepEqual([...store.lostEntries], []);
  const usedPages = store.hostPages.filter((page) => page >= 0);
  assert.equal(store.usedHostPageCount, usedPages.length);
  assert.deepEqual([...usedPages, ...store.committer.freePages].sort(), [...hostPool.committedPages].sort());
  const memory = createFakeMemory(cache);
  const readPages = (pages, source) => {
    for (const [entry, page] of pages.entries().filter(([, other]) => other >= 0)) {
      for (const name of ['slotTokens', 'slotHashes'])
        memory[name].set(source[name].subarray(page * pageSize, (page + 1) * pageSize), entry * pageSize);
    }
  };
  // An entry that is in both memories is checked in each.
  readPages(store.hostPages, hostPool.memory);
  readPages(store.poolPages, hostPool.deviceMemory);
  checkCacheInvariants(cache.getInternalsForTesting(), [], { memory });
  readPages(store.hostPages, hostPool.memory);
  return checkCacheInvariants(cache.getInternalsForTesting(), [], { memory });
}
