import assert from 'node:assert/strict';
import { listBlocks } from '../../../src/kv-cache/checkpoints/checkpoint.ts';
import { getPrefixTokens } from '../../../src/kv-cache/radix-node.ts';
import { PUBLIC_SCOPE, parseScope } from '../../../src/kv-cache/scope.ts';

function listCheckpoints({ tree, leases }) {
  const nodes = [...tree.roots.values()];
  for (const node of nodes) nodes.push(...(node.children?.values() ?? []));
  const pinned = [...leases.leasesByNode.values()].flat().flatMap((lease) => lease.checkpoints);
  return nodes.flatMap((node) => {
    const nodeLeases = leases.leasesByNode.get(node) ?? [];
    let previousPosition = node.start;
    for (const checkpoint of node.checkpoints ?? []) {
      assert(checkpoint.node === node && checkpoint.position > previousPosition && checkpoint.position <= node.end);
      assert.equal(checkpoint.pinCount, pinned.filter((other) => other === checkpoint).length);
      previousPosition = checkpoint.position;
    }
    for (const { checkpoints, scope } of nodeLeases) {
      const checkpoint = checkpoints.at(-1);
      if (checkpoint?.position === node.end) assert.equal(node.checkpoints.at(-1), checkpoint);
      else assert.equal(scope, PUBLIC_SCOPE, 'a lease has no checkpoint');
    }
    return node.checkpoints ?? [];
  });
}

/**
 * Recomputes the counts of every window block and recurrent state from scratch, and checks that each checkpoint and
 * each running sequence holds its own prefix. Returns the pages of those blocks.
 */
export function checkCheckpoints(cache, sequences, memory) {
  const { tree } = cache;
  const result = { all: new Set(), referenced: new Set(), pinned: new Set(), pinnedCountsByTenant: new Map() };
  const store = tree.checkpoints;
  if (!store) return result;
  const usages = new Map();
  const getUsage = (block) => usages.getOrInsert(block, { refCount: 0, checkpointCount: 0, pinScopes: new Set() });

  const checkpoints = listCheckpoints(cache);
  for (const checkpoint of checkpoints) {
    const { node, pinCount, evictableIndex } = checkpoint;
    assert(memory.holdsPrefix(checkpoint, getPrefixTokens(node)), 'a checkpoint is stale');
    assert.equal(store.evictable[evictableIndex] === checkpoint, pinCount === 0);
    for (const usage of listBlocks(checkpoint).map(getUsage)) {
      usage.checkpointCount++;
      if (pinCount > 0) usage.pinScopes.add(node.scope);
    }
  }
  assert.equal(store.count, checkpoints.length);
  assert.equal(store.evictable.length, checkpoints.filter(({ pinCount }) => pinCount === 0).length);

  for (const { allocation, tokens, inFlightEntry } of sequences) {
    const { window, state, resumePosition } = allocation.groups;
    const point = { position: allocation.length, windowBlocks: window?.blocks, state: state?.current };
    const outputBlocks = state?.outputs.map(({ block }) => block) ?? [];
    // A new sequence's copy of its partial window block may be pending, and a step in flight may overwrite its state.
    const isUnspecified = allocation.length === resumePosition || outputBlocks.includes(point.state);
    assert(isUnspecified || memory.holdsPrefix(point, tokens), 'a running sequence is stale');
    assert(!state?.nextOutputs.length && (inFlightEntry || outputBlocks.length === 0), 'a step was not finished');
    for (const block of [...(window?.blocks ?? []), state?.current, state?.reserved, ...outputBlocks])
      if (block) getUsage(block).refCount++;
  }
  for (const [page, block] of store.windowBlocksByTreePage) {
    assert(tree.pageOwners[page] && block.treePage === page, 'a window block outlived its tree page');
    getUsage(block);
  }

  let checkpointPageCount = 0;
  for (const [block, { refCount, checkpointCount, pinScopes }] of usages) {
    assert.deepEqual([block.refCount, block.checkpointCount], [refCount, checkpointCount]);
    assert.equal(store.looseBlocks.has(block), refCount === 0 && checkpointCount === 0);
    if (checkpointCount > 0) checkpointPageCount += block.pages.length;
    for (const page of block.pages) {
      assert(page < tree.pool.pageCount && !result.all.has(page), 'a page is in two blocks');
      result.all.add(page);
      if (refCount > 0) result.referenced.add(page);
      if (pinScopes.size > 0) result.pinned.add(page);
    }
    for (const { tenant } of pinScopes.values().map(parseScope)) {
      result.pinnedCountsByTenant.set(tenant, (result.pinnedCountsByTenant.get(tenant) ?? 0) + block.pages.length);
    }
  }
  assert.equal(store.pageCount, checkpointPageCount);
  return result;
}
