import assert from 'node:assert/strict';
import { PUBLIC_SCOPE, parseScope } from '../../../src/kv-cache/scope.ts';
import { mixHash } from '../fake-runner.ts';
import { checkCheckpoints } from './checkpoint-checks.ts';
import { checkPacking } from './packing-checks.ts';

/** A deterministic random number generator. */
export function createSeededRandom(seed) {
  let count = 0;
  const nextInt = (limit) => (mixHash(mixHash(seed, 0), ++count) >>> 0) % limit;
  return {
    nextInt,
    isOneIn: (denominator) => nextInt(denominator) === 0,
    pick: (items) => items[nextInt(items.length)],
    nextTokens: (length, vocabularySize) => Array.from({ length }, () => nextInt(vocabularySize)),
  };
}

/** The reference prefix match: the longest common prefix of `tokens` and any of the `entries` in `scope`. */
export function getLongestMatchLength(entries, scope, tokens) {
  let maxLength = 0;
  for (const entry of entries.filter((other) => other.scope === scope)) {
    let length = 0;
    while (length < tokens.length && entry.tokens[length] === tokens[length]) length++;
    maxLength = Math.max(maxLength, length);
  }
  return maxLength;
}

/**
 * Recomputes the reference counts, page owners and pins from scratch, and checks that each page contains the expected
 * tokens. `sequences` are `{ allocation, tokens }`. `runner` is a fake runner.
 * Returns the prefix of every leaf, as `{ scope, tokens }`.
 */
export function checkCacheInvariants(cache, sequences, runner) {
  const { pool, tree } = cache;
  const { pageSize } = tree;
  const owners = new Map();
  const leaves = [];
  const restoreDeferrals = saveDeferrals(tree);
  const pendingCopies = [...(runner.listQueuedCopies?.() ?? []), ...cache.pageCopies];
  /** The token that a slot will contain after the pending copies. */
  function readSlot(page, slot) {
    for (let index = pendingCopies.length - 1; index >= 0; index--) {
      const { from, to, slots = { from: 0, to: 0, count: pageSize } } = pendingCopies[index];
      if (to === page && slot >= slots.to && slot < slots.to + slots.count)
        [page, slot] = [from, slot + slots.from - slots.to];
    }
    return runner.memory.slotTokens[page * pageSize + slot];
  }
  const checkContent = (pages, tokens, length) => {
    for (let position = 0; position < length && !tree.hasPlaceholderPages; position++) {
      const page = pages[Math.floor(position / pageSize)];
      if (tree.packer?.isPacked(page)) continue;
      assert.equal(readSlot(page, position % pageSize), tokens[position], 'a page contains unexpected tokens');
    }
  };

  /** Returns whether an allocation references the last page of a leaf in the subtree. */
  function checkSubtree(node, ancestorTokens, ancestorPages) {
    const tokens = [...ancestorTokens, ...node.tokens];
    const pages = [...ancestorPages, ...node.pages];
    assert.equal(node.start, ancestorTokens.length);
    assert.equal(pages.length, Math[node.children ? 'floor' : 'ceil'](tokens.length / pageSize));
    for (const page of node.pages) {
      if (node.scope !== PUBLIC_SCOPE && tree.isPublicPage(page)) continue;
      assert(!owners.has(page), 'a page has two owners');
      owners.set(page, node);
    }
    let isReferenced = !node.children && pool.isReferenced(pages.at(-1));
    if (node.children) {
      assert.equal(node.children.get(node.mostRecentChild.tokens[0]), node.mostRecentChild);
    } else {
      checkContent(pages, tokens, tokens.length);
      leaves.push({ scope: node.scope, tokens });
    }
    for (const [token, child] of node.children ?? []) {
      assert(child.parent === node && child.tokens[0] === token);
      assert(child.nextSibling.previousSibling === child && child.nextSibling.parent === node);
      assert(
        node.children.get(child.nextSibling.tokens[0]) === child.nextSibling,
        'an evicted node is still a sibling',
      );
      isReferenced = checkSubtree(child, tokens, pages) || isReferenced;
    }
    assert(
      node.children ||
        node.lruPrevious ||
        node.candidateIndex >= 0 ||
        node.isPinned ||
        isReferenced ||
        tree.reservations.deferredLeaves.includes(node),
      'a leaf that is not in use can never be evicted',
    );
    return isReferenced;
  }
  for (const root of tree.roots.values()) checkSubtree(root, [], []);

  const refCounts = new Array(pool.refCounts.length).fill(0);
  for (const { allocation, tokens } of sequences) {
    for (const page of allocation.pages) refCounts[page]++;
    const fullPageCount = Math.floor(allocation.length / pageSize);
    assert(!allocation.pages.some((page) => tree.packer?.isPacked(page)), 'a page table has a packed block');
    checkContent(allocation.pages, tokens, allocation.length);
    if (allocation.scope === undefined) continue;
    for (const page of allocation.pages.slice(0, fullPageCount))
      assert(owners.has(page), 'an allocation has a duplicate page');
  }
  for (const { allocation } of sequences) {
    for (const page of allocation.pages.slice(Math.floor(allocation.length / pageSize))) {
      assert.equal(refCounts[page], 1, 'a page that is being written is shared');
      assert(allocation.scope === PUBLIC_SCOPE || !tree.isPublicPage(page), 'a public page is being written');
    }
  }
  const groupPages = checkCheckpoints(cache, sequences, runner.memory);
  const packedPages = checkPacking(tree, readSlot);
  for (const page of packedPages) assert(!owners.has(page) && refCounts[page] === 0, 'a packed page is in use');
  for (const page of groupPages.all) assert(!owners.has(page) && refCounts[page] === 0, 'a page is in two groups');
  for (const page of groupPages.referenced) refCounts[page]++;
  const freePages = new Set([...pool.freePages, ...pool.freePlaceholders]);
  assert.equal(freePages.size, pool.freeCount + pool.freePlaceholders.length, 'a page was freed twice');
  assert.equal(pool.placeholderCount, refCounts.length - pool.pageCount - pool.freePlaceholders.length);
  assert.equal(pool.activeCount, refCounts.slice(0, pool.pageCount).filter(Boolean).length);
  refCounts.forEach((count, page) => {
    assert.equal(pool.refCounts[page], count);
    assert(tree.pageOwners[page] === owners.get(page));
    assert.equal(
      freePages.has(page),
      count === 0 && !owners.has(page) && !groupPages.all.has(page) && !packedPages.has(page),
      'a page leaked, or is free while in use',
    );
  });
  checkLeases(cache, groupPages);
  restoreDeferrals();
  return leaves;
}

/** Reading a leaf ends `deferAppends`. The result undoes that, so that a check does not hide deferral from a test. */
function saveDeferrals({ pageOwners }) {
  const deferrals = pageOwners
    .filter((node) => node?.appender)
    .map((node) => [node, node.copiedTokens.length, node.appender, node.appender.deferredTokens]);
  return () => {
    for (const [node, copiedCount, allocation, tokens] of deferrals) {
      node.tokens.length = copiedCount;
      node.deferAppends(allocation, tokens);
    }
  };
}

/** Recomputes from the leases which nodes and pages are pinned, and the page count of each tenant. */
function checkLeases({ pool, tree, leases: registry }, groupPages) {
  const { pageSize } = tree;
  const pinCounts = new Map();
  const pinnedNodes = new Set();
  const fullPages = new Set();
  let partialPageCount = 0;
  for (const tenantLeases of registry.leasesByTenant.values()) {
    const nodes = new Set();
    for (const lease of tenantLeases.leases.values()) {
      if (!lease.node) continue;
      pinCounts.set(lease.node, (pinCounts.get(lease.node) ?? 0) + 1);
      assert(registry.leasesByNode.get(lease.node).includes(lease) && lease.node.end <= lease.tokenCount);
      let node = lease.node;
      for (; node.parent; node = node.parent) {
        assert.equal(node.parent.children.get(node.tokens[0]), node, 'a leased node was evicted');
        nodes.add(node);
      }
      assert.equal(tree.roots.get(lease.scope), node);
      assert.equal(parseScope(lease.scope).tenant, tenantLeases.tenant);
    }
    const previousPageCount = fullPages.size + partialPageCount;
    const checkpointPageCount = groupPages.pinnedCountsByTenant.get(tenantLeases.tenant) ?? 0;
    const isChargedToTenant = (page) => tenantLeases.tenant === undefined || !tree.isPublicPage(page);
    for (const node of nodes) {
      pinnedNodes.add(node);
      if (tree.hasPlaceholderPages) continue;
      const fullPageCount = Math.floor(node.end / pageSize) - Math.floor(node.start / pageSize);
      for (const page of node.pages.slice(0, fullPageCount).filter(isChargedToTenant)) fullPages.add(page);
      if ([...(node.children?.values() ?? [])].some((child) => nodes.has(child))) continue;
      if (node.end % pageSize !== 0 || !isChargedToTenant(node.pages.at(-1))) partialPageCount++;
    }
    assert.equal(tenantLeases.pageCount, fullPages.size + partialPageCount - previousPageCount + checkpointPageCount);
  }
  const checkpointPageCount = groupPages.pinnedCountsByTenant.values().reduce((sum, count) => sum + count, 0);
  assert.deepEqual(
    [tree.pinnedPageCount, tree.pinnedPartialPageCount],
    [fullPages.size + partialPageCount + checkpointPageCount, partialPageCount],
  );
  assert.equal(registry.leasesByNode.size, pinCounts.size);
  for (const [node, pinCount] of pinCounts) assert.equal(node.pinCount, pinCount);
  let lockedCount = 0;
  for (let page = 0; page < (tree.packer ? pool.refCounts.length : pool.pageCount); page++) {
    const isPinned = fullPages.has(page) || groupPages.pinned.has(page);
    assert.equal(pool.isPinned(page), isPinned);
    if (pool.isReferenced(page) || isPinned) lockedCount++;
    const owner = tree.pageOwners[page];
    if (owner) assert.equal(owner.isPinned, pinnedNodes.has(owner));
    if (tree.isPublicPage(page)) assert(owner.isPinned, 'a public page could be evicted');
  }
  assert.equal(pool.lockedCount, lockedCount);
}
