import assert from 'node:assert/strict';

/** Recomputes the learned policy's candidate indices, and its ghost cache's counts, from scratch. */
export function checkLearnedPolicy({ candidates, ghostCache, model }) {
  for (const [index, node] of candidates.nodes.entries())
    assert(
      node.candidateIndex === index && (node.segment?.record.timeMs ?? Infinity) === candidates.getAccessTimeMs(index),
      'a candidate is stale',
    );
  const nodes = [...ghostCache.roots.values()];
  assert(
    nodes.every(({ children }) => children),
    'an empty scope has a ghost root',
  );
  const idleBlockCounts = new Map();
  const lastNodes = new Map();
  let blockCount = 0;
  for (const node of nodes) {
    nodes.push(...(node.children?.values() ?? []));
    if (!node.parent) continue;
    blockCount += node.tokens.length;
    idleBlockCounts.set(node.segment, (idleBlockCounts.get(node.segment) ?? 0) + node.tokens.length);
    lastNodes.set(node.segment.record, node);
  }
  assert.equal(ghostCache.blockCount, blockCount);
  for (let index = ghostCache.startIndex; index < ghostCache.endIndex; index++) {
    const record = ghostCache.getRecord(index);
    assert(record.lastNode === lastNodes.get(record), 'lastNode is not the deepest ghost node of its record');
    lastNodes.delete(record);
    for (const segment of record.segments) assert.equal(segment.idleBlockCount, idleBlockCounts.get(segment) ?? 0);
  }
  assert.equal(lastNodes.size, 0, 'a ghost node outlived its record');
  assert(model.weights.every(Number.isFinite), 'a weight is not finite');
}
