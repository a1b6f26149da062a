import { expect, test } from 'vitest';
import { parseScope } from '../../../../src/kv-cache/scope.ts';
import { BlockIndex } from '../../../../src/observability/kv-events/block-index.ts';
import { createSeededRandom } from '../../../support/engine/cache-checks.ts';
import { createHarness } from '../../../support/engine/harness.ts';

const PAGE_SIZE = 4;

/** Each prefix that ends on a page boundary, with its salt, read from the tree's tokens. */
function listPagePrefixes(tree) {
  const prefixes = new Set();
  function visit(node, prefix) {
    const tokens = [...prefix, ...node.tokens];
    for (let end = PAGE_SIZE; end <= tokens.length; end += PAGE_SIZE) {
      prefixes.add(`${parseScope(node.scope).cacheScope}:${tokens.slice(0, end)}`);
    }
    for (const child of node.children?.values() ?? []) visit(child, tokens);
  }
  for (const root of tree.roots.values()) visit(root, []);
  return [...prefixes].sort();
}

/** Applies an event as a router does, and fails if it is inconsistent with `blocks`. */
function applyEvent(blocks, event) {
  const { type, block_hashes: hashes = [], parent_block_hash: parent } = event;
  const { token_ids: tokens, block_size: size, extra_keys: extraKeys } = event;
  const hexHashes = hashes.map((hash) => hash.toString('hex'));
  if (type === 'AllBlocksCleared') blocks.clear();
  if (type === 'BlockRemoved') for (const hash of hexHashes) expect(blocks.delete(hash)).toBe(true);
  if (type !== 'BlockStored') return;
  expect(tokens).toHaveLength(hexHashes.length * size);
  const prefix = parent ? `${blocks.get(parent.toString('hex')).toString()},` : `${extraKeys?.[0][0] ?? ''}:`;
  for (const [index, hash] of hexHashes.entries()) {
    expect(blocks.has(hash)).toBe(false);
    blocks.set(hash, prefix + tokens.slice(0, (index + 1) * size));
  }
}

const slidingWindow = { windowSize: 6, pagesPerBlock: 1 };

test.each([
  ...[1, 2, 3, 4, 5, 6].map((seed) => [seed, undefined]),
  [7, { hasFullAttention: true, slidingWindow, recurrent: { pagesPerState: 1 } }],
  [8, { hasFullAttention: false, slidingWindow }],
])('events mirror the tree after every step, seed %i, cache groups %j', async (seed, cacheGroups) => {
  const random = createSeededRandom(seed);
  const { nextInt } = random;
  const harness = createHarness(
    { pageSize: PAGE_SIZE, pageCount: cacheGroups ? 40 : 24, maxBatchTokens: 11, cacheGroups },
    { speculation: true },
  );
  const { engine } = harness;
  const [index, blocks, eventTypes] = [new BlockIndex(PAGE_SIZE, cacheGroups), new Map(), new Set()];
  function onPageEvents(changes) {
    for (const event of changes.flatMap((change) => index.toKvEvents(change))) {
      eventTypes.add(event.type);
      applyEvent(blocks, event);
      const namesGroup = cacheGroups?.hasFullAttention && event.type !== 'AllBlocksCleared';
      expect(event.group_idx).toBe(namesGroup ? 0 : undefined);
      expect(event.kv_cache_spec_kind).toBe(namesGroup && event.type === 'BlockStored' ? 'full_attention' : undefined);
    }
  }
  const sharedPrefixes = Array.from({ length: 3 }, () => random.nextTokens(22, 32));
  await harness.callEngine('pinPublicPrefix', Int32Array.from(sharedPrefixes[0].slice(0, 10)));
  engine.subscribeToPageEvents(onPageEvents);

  for (let step = 0; step < 400; step++) {
    const [tenant, cacheScope] = [['a', 'b'][nextInt(2)], ['', '', 'salt'][nextInt(3)]];
    const prompt = [...sharedPrefixes[nextInt(3)].slice(0, 1 + nextInt(22)), ...random.nextTokens(nextInt(7), 2)];
    const leases = nextInt(8) === 0 ? [{ tokenCount: 1 + nextInt(prompt.length), ttlMs: 20 }] : [];
    if (nextInt(5) === 0) harness.submit(prompt, { tenant, cacheScope, leases, choiceCount: 1 + nextInt(2) });
    if (nextInt(50) === 0) void engine.resetCache(step > 300 ? undefined : tenant);
    if (nextInt(80) === 0) engine.subscribeToPageEvents(onPageEvents);
    harness.wallMs++;
    harness.step();
    expect([...blocks.values()].sort()).toEqual(listPagePrefixes(engine.kvCache.getInternalsForTesting().tree));
  }
  expect(eventTypes.size).toBe(3);
  const { evictedTokens, evictedCheckpoints } = engine.getStats();
  expect(cacheGroups?.hasFullAttention === false ? evictedCheckpoints : evictedTokens).toBeGreaterThan(0);
});
