import assert from 'node:assert/strict';
import { describe, expect, it, vi } from 'vitest';
import { DENSITY_WORKLOADS, measureDensity } from '../../../bench/support/density-workloads.ts';
import { LeaseRegistry } from '../../../src/kv-cache/leases/lease-registry.ts';
import { PrefixCache } from '../../../src/kv-cache/prefix-cache.ts';
import { matchPrefix } from '../../../src/kv-cache/prefix-match.ts';
import { PUBLIC_SCOPE } from '../../../src/kv-cache/scope.ts';
import { checkCacheInvariants, createSeededRandom, getLongestMatchLength } from '../../support/engine/cache-checks.ts';
import { createFakeRunner } from '../../support/fake-runner.ts';
import { selectSweep } from '../../support/sweep.ts';

const createRange = (first, length) => Array.from({ length }, (_, index) => first + index);

/** A cache whose pages are backed by a fake runner's memory. */
function createTestCache(pageCount, pageSize = 4, policy = undefined) {
  const cache = new PrefixCache(pageCount, pageSize, policy);
  const runner = createFakeRunner({ pageCount, pageSize });
  const allocate = (prompt, scope = '') => {
    const tokens = Int32Array.from(prompt);
    const { length } = tokens;
    const allocation = cache.allocate({ scope, tokens, tokenCount: length, maxMatchLength: length });
    const pageCopies = cache.takePageCopies();
    runner.copyPages(pageCopies);
    return allocation && { allocation, tokens, scope, pageCopies };
  };
  const computeKv = ({ allocation, tokens }, end = tokens.length) => {
    const step = {
      tokens: tokens.subarray(allocation.length, end),
      position: allocation.length,
      pages: allocation.pages,
    };
    runner.submit({ pageCopies: [], sequences: [{ ...step, logitsRowCount: 0 }] });
    cache.commit(allocation, tokens, end);
  };
  const storePrompt = (prompt, scope) => {
    const sequence = allocate(prompt, scope);
    computeKv(sequence);
    cache.free(sequence.allocation, sequence.tokens);
    return sequence;
  };
  const getMatchLength = (prompt, scope = '') => cache.getMatchLength(scope, Int32Array.from(prompt), prompt.length);
  return {
    cache,
    allocate,
    runner,
    computeKv,
    storePrompt,
    getMatchLength,
    checkInvariants: (sequences = []) =>
      checkCacheInvariants({ ...cache, leases: new LeaseRegistry(cache.tree) }, sequences, runner),
  };
}

describe('PrefixCache', () => {
  it('does not descend into a child after a partial match of an edge', () => {
    const { storePrompt, getMatchLength } = createTestCache(32);
    const [x, y, z, w] = [createRange(0, 5), createRange(10, 6), createRange(20, 5), createRange(30, 5)];
    storePrompt([...x, ...y, ...z]);
    storePrompt([...x, ...y, ...w]);
    expect(getMatchLength([...x, ...y.slice(0, 3), ...z])).toBe(8);
    expect(getMatchLength([...x, ...y.with(2, 99), ...z])).toBe(7);
    expect(getMatchLength([...x, ...y, ...w])).toBe(16);
    expect(getMatchLength(x, 'another scope')).toBe(0);
  });

  it.each([
    [7, 1],
    [8, 0],
    [9, 1],
  ])('a fork at token %i shares the full pages and copies %i', (forkPosition, copyCount) => {
    const { storePrompt, checkInvariants } = createTestCache(32);
    const first = storePrompt(createRange(0, 12));
    const second = storePrompt([...createRange(0, forkPosition), 50, 51]);
    const shared = second.allocation.pages.filter((page) => first.allocation.pages.includes(page));
    expect(shared).toHaveLength(Math.floor(forkPosition / 4));
    expect(second.pageCopies).toHaveLength(copyCount);
    expect(checkInvariants()).toHaveLength(2);
  });

  it('extends the last page of a finished prompt in place', () => {
    const { storePrompt } = createTestCache(2);
    storePrompt(createRange(0, 5));
    expect(storePrompt(createRange(0, 8)).pageCopies).toEqual([]);
  });

  it('visits the tree at page boundaries during decode, and matches every committed token', () => {
    const { cache, allocate, computeKv, getMatchLength } = createTestCache(8, 8);
    const sequence = allocate(createRange(0, 30));
    const insert = vi.spyOn(cache.tree, 'insert');
    for (let end = 3; end <= 21; end++) computeKv(sequence, end);
    expect(insert.mock.calls.map(([, , end]) => end)).toEqual([3, 8, 9, 16, 17]);
    expect(getMatchLength(sequence.tokens)).toBe(21);
    // This request extends the leaf, so the first one finds its next tokens there.
    computeKv(allocate(createRange(0, 23)));
    expect(cache.getContinuation(sequence.allocation, sequence.tokens, 22, 4)).toEqual([22]);
  });

  it('deduplicates the pages that two sequences computed concurrently', () => {
    const { cache, allocate, computeKv, checkInvariants } = createTestCache(8);
    const sequences = [allocate(createRange(0, 13)), allocate(createRange(0, 13))];
    for (const sequence of sequences) computeKv(sequence);
    expect(sequences[1].allocation.pages.slice(0, 3)).toEqual(sequences[0].allocation.pages.slice(0, 3));
    expect(cache.pool.freeCount).toBe(3);
    checkInvariants(sequences);
  });

  it('replaces a recomputed public page with the pinned one, so that later requests still count it as shared', () => {
    const { cache, computeKv, storePrompt } = createTestCache(8);
    const tokens = Int32Array.from(createRange(0, 13));
    const publicPages = storePrompt(createRange(0, 9), PUBLIC_SCOPE).allocation.pages.slice(0, 2);
    cache.tree.pin(matchPrefix(cache.tree.getRoot(PUBLIC_SCOPE), 0, tokens, 9));
    const request = { scope: 'a', tokens, tokenCount: 13, maxMatchLength: 12 };
    const allocation = cache.allocate({ ...request, maxMatchLength: 0 });
    for (const end of [3, 6, 13]) computeKv({ allocation, tokens }, end);
    expect(allocation.pages.slice(0, 2)).toEqual(publicPages);
    cache.free(allocation, tokens);
    expect([cache.countPinnedMatchPages(request), cache.pool.freeCount]).toEqual([2, 3]);
  });

  it.each([
    [13, 3],
    [8, 2],
    [5, 1],
  ])(
    'shares only the public pages within %i common tokens, when it fills one page per commit',
    (commonLength, pageCount) => {
      const { cache, computeKv, storePrompt } = createTestCache(12);
      const publicPages = storePrompt(createRange(0, 17), PUBLIC_SCOPE).allocation.pages;
      // Splits the public path into one node per page.
      for (const length of [4, 8, 12]) storePrompt([...createRange(0, length), 31], PUBLIC_SCOPE);
      const tokens = Int32Array.from(createRange(0, 17)).with(commonLength, 30);
      const allocation = cache.allocate({ scope: 'a', tokens, tokenCount: 16, maxMatchLength: 0 });
      for (const end of [4, 8, 12, 16]) computeKv({ allocation, tokens }, end);
      expect(allocation.pages.filter((page) => publicPages.includes(page))).toEqual(publicPages.slice(0, pageCount));
    },
  );

  it('shares the later pages of a public prefix that was stored during the prefill', () => {
    const { allocate, computeKv, storePrompt } = createTestCache(12);
    const sequence = allocate(createRange(0, 13), 'a');
    computeKv(sequence, 4);
    const publicPages = storePrompt(createRange(0, 12), PUBLIC_SCOPE).allocation.pages;
    for (const end of [8, 13]) computeKv(sequence, end);
    expect(sequence.allocation.pages.map((page) => publicPages.indexOf(page))).toEqual([-1, 1, 2, -1]);
  });

  it('evicts the least recently used leaf page by page, and does not count getMatchLength as an access', () => {
    const { cache, storePrompt, getMatchLength } = createTestCache(6);
    const [old, recent] = [createRange(0, 12), createRange(20, 12)];
    for (const prompt of [recent, old, recent]) storePrompt(prompt);
    getMatchLength(old);
    storePrompt(createRange(40, 4));
    expect([getMatchLength(old), getMatchLength(recent), cache.tree.evictedTokens]).toEqual([8, 12, 4]);
  });

  it('does not count the unmatched suffix of a prompt as accessed', () => {
    const { storePrompt, getMatchLength } = createTestCache(6);
    for (const prompt of [createRange(0, 12), createRange(20, 12), createRange(0, 4), createRange(40, 12)])
      storePrompt(prompt);
    expect([getMatchLength(createRange(0, 12)), getMatchLength(createRange(20, 12))]).toEqual([4, 8]);
  });

  it('uses a custom eviction policy', () => {
    const nodes = new Set();
    const add = (node) => nodes.add(node);
    const newestFirst = {
      touch: add,
      markEvictable: add,
      remove: (node) => nodes.delete(node),
      selectVictim: () => [...nodes].pop(),
    };
    const { storePrompt, getMatchLength } = createTestCache(2, 4, newestFirst);
    for (const first of [0, 10, 20]) storePrompt(createRange(first, 4));
    expect([getMatchLength(createRange(0, 4)), getMatchLength(createRange(10, 4))]).toEqual([4, 0]);
  });

  it('removes the root of a scope whose pages are all evicted', () => {
    const { cache, storePrompt } = createTestCache(2);
    for (let salt = 0; salt < 50; salt++) storePrompt(createRange(0, 3), `salt ${salt}`);
    expect(cache.tree.roots.size).toBe(2);
  });

  it('matches like a list of prompts: exactly before any eviction, and at most as long afterwards', () => {
    let exactHits = 0;
    let evictedTokens = 0;
    for (let seed = 0; seed < 300; seed++) {
      const random = createSeededRandom(seed);
      const { cache, allocate, computeKv, getMatchLength, checkInvariants } = createTestCache(
        random.pick([6, 12, 100]),
        random.pick([1, 3, 4, 8]),
      );
      const committed = [{ scope: 'a', tokens: [] }];
      const sequences = [];
      for (let stepIndex = 0; stepIndex < 60; stepIndex++) {
        const sequence = sequences[random.nextInt(sequences.length + 1)];
        if (!sequence) {
          const scope = random.pick(['a', 'a', 'b']);
          const prompt = [...random.pick(committed).tokens.slice(0, random.nextInt(20)), ...random.nextTokens(5, 4)];
          const [cached, expected] = [getMatchLength(prompt, scope), getLongestMatchLength(committed, scope, prompt)];
          assert(cache.tree.evictedTokens > 0 ? cached <= expected : cached === expected, `seed ${seed}`);
          if (cached > 0 && cache.tree.evictedTokens === 0) exactHits++;
          const allocated = allocate(prompt, scope);
          if (allocated) sequences.push(allocated);
          if (allocated) assert.equal(allocated.allocation.length, cached);
        } else if (sequence.allocation.length === sequence.tokens.length || random.isOneIn(6)) {
          cache.free(sequences.splice(sequences.indexOf(sequence), 1)[0].allocation, sequence.tokens);
        } else {
          computeKv(sequence, Math.min(sequence.tokens.length, sequence.allocation.length + 1 + random.nextInt(9)));
          committed.push({ scope: sequence.scope, tokens: sequence.tokens.slice(0, sequence.allocation.length) });
        }
        checkInvariants(sequences);
      }
      evictedTokens += cache.tree.evictedTokens;
    }
    expect(Math.min(exactHits, evictedTokens)).toBeGreaterThan(500);
  });
});

describe('packing', () => {
  it('copies nothing while the pool has a free page, and then packs before it evicts', () => {
    const { cache, storePrompt, getMatchLength } = createTestCache(4, 8);
    cache.enablePacking();
    const prompts = createRange(0, 10).map((index) => [index, index]);
    expect(prompts.slice(0, 4).flatMap((prompt) => storePrompt(prompt).pageCopies)).toEqual([]);
    expect(cache.tree.packer.slots.pageCount).toBe(0);
    for (const prompt of prompts.slice(4)) storePrompt(prompt);
    expect(prompts.map((prompt) => getMatchLength(prompt))).toEqual(Array(10).fill(2));
  });

  it('leaves a long branch unpacked', () => {
    const { cache, storePrompt } = createTestCache(12);
    cache.enablePacking();
    const copies = createRange(0, 6).flatMap((index) => storePrompt(createRange(20 * index, 17)).pageCopies);
    expect([copies, cache.tree.packer.slots.pageCount]).toEqual([[], 0]);
  });

  it('serves every match and every save from packed blocks, in pools as small as one sequence', () => {
    const coverage = { scratchCopies: 0, unpackedFullBlocks: 0, packedSaves: 0 };
    for (let seed = 0; seed < selectSweep(60, 1000); seed++) {
      const random = createSeededRandom(seed);
      const [pageCount, pageSize] = [random.pick([3, 5, 18]), random.pick([4, 7, 16])];
      const { cache, runner, allocate, computeKv, getMatchLength, checkInvariants } = createTestCache(
        pageCount,
        pageSize,
      );
      cache.enablePacking();
      const [prompts, sequences] = [[random.nextTokens(2 * pageSize, 3)], []];
      for (let stepIndex = 0; stepIndex < 60; stepIndex++) {
        const [base, scope] = [random.pick(prompts), random.pick(['a', 'a', 'b'])];
        const tail = random.nextTokens(1 + random.nextInt(4), 3);
        const prompt = [...base.slice(0, 2 * pageSize).slice(0, -random.nextInt(5) || undefined), ...tail];
        const [tokens, matchLength] = [Int32Array.from(prompt), getMatchLength(prompt, scope)];
        const page = matchLength > 0 ? cache.findLastPage(scope, tokens, matchLength) : undefined;
        runner.copyPages(cache.takePageCopies());
        const expected = prompt.slice(0, matchLength).slice(-(matchLength % pageSize || pageSize));
        assert.deepEqual(
          expected.map((_, slot) => runner.readToken([page], slot)),
          expected,
        );
        coverage.packedSaves += Number(page === pageCount);

        const request = { scope, tokens, tokenCount: prompt.length, maxMatchLength: prompt.length };
        coverage.unpackedFullBlocks += cache.getMatchedPages(request).filter((other) => other >= pageCount).length;
        const fits = cache.getMissingPageCount(request, 0) === 0;
        const sequence = allocate(prompt, scope);
        assert.equal(sequence?.allocation.length, fits ? matchLength : undefined);
        if (sequence) sequences.push(sequence);
        coverage.scratchCopies += sequence?.pageCopies.filter(({ from }) => from === pageCount).length ?? 0;
        prompts.push(prompt);
        checkInvariants(sequences);
        while (sequences.length > random.nextInt(3)) {
          const [finished] = sequences.splice(random.nextInt(sequences.length), 1);
          computeKv(finished);
          cache.free(finished.allocation, finished.tokens);
        }
      }
    }
    for (const [name, count] of Object.entries(coverage)) expect(count, name).toBeGreaterThan(50);
  });

  it.each(Object.entries(DENSITY_WORKLOADS))('keeps 60% of a full pool in distinct tokens, with %s', (_, workload) => {
    const limits = { pageSize: 128, pageCount: 96, canCopySlots: true };
    expect(measureDensity(limits, workload, 2.5).minDensity).toBeGreaterThan(0.6);
  });
});
