import * as fc from 'fast-check';
import { expect, it, vi } from 'vitest';
import { selectLargest } from '../../../../src/common/select-largest.ts';
import { computeTreeLayout, getChildren } from '../../../../src/server/dashboard/tree-layout.ts';
import { buildChatRequest, createTestClient, startTestServer } from '../../../support/test-server.ts';

const apiKeys = ['ann', 'bob'].map((tenant) => ({ tenant, key: `${tenant}-key` }));
const server = await startTestServer({ apiKeys, adminKey: 'admin-key' });
const [ann, bob, operator] = ['ann', 'bob', 'admin'].map((name) => createTestClient(server.url, `${name}-key`));
const getJson = async (caller, path) => (await caller.request('GET', path)).json();
await ann.postJson('/v1/completions', { prompt: 'In the open', max_tokens: 1 });
await ann.postJson('/v1/completions', { prompt: 'Under a salt', max_tokens: 1, cache_salt: 'pepper' });
await ann.postJson('/cache/pin', [{ prompt: 'In the open' }, { prompt: 'Under a salt', cache_salt: 'pepper' }]);

it('serves the dashboard without a key and with a strict CSP, but requires a key for its data', async () => {
  const { status, headers } = await fetch(server.url);
  expect([status, headers.get('content-type')]).toEqual([200, 'text/html; charset=utf-8']);
  expect(headers.get('content-security-policy')).toMatch(/^default-src 'none'.*trusted-types 'none'/);
  expect(headers.get('content-security-policy')).not.toMatch(/unsafe|\*|http/);
  for (const path of ['/cache/overview', '/cache/tree', '/assets/cli/main.js']) {
    expect((await fetch(server.url + path)).status).toBe(401);
  }
});

it.each(['nodes', 'segments', 'leases'])(
  'returns the text of %s only to their tenant, and never if salted',
  async (list) => {
    const listTexts = async (caller) =>
      (await getJson(caller, '/cache/tree'))[list].map(({ tenant, text }) => text ?? tenant);
    expect(await listTexts(ann)).toEqual(['ann', 'In the open']);
    expect(await listTexts(bob)).toEqual([]);
    expect(await listTexts(operator)).toEqual(['ann', 'ann']);
    expect(JSON.stringify(await getJson(ann, '/cache/tree'))).not.toContain('pepper');
  },
);

it("does not reveal a tenant's deletions to another tenant", async () => {
  await bob.request('DELETE', '/cache');
  const overviews = await Promise.all([ann, bob, operator].map((caller) => getJson(caller, '/cache/overview')));
  expect(overviews.map(({ deletionCount }) => deletionCount)).toEqual([0, 1, 1]);
});

it('lists a small pin and a small reused prefix among larger prompts, and a chain of nodes as one segment', async () => {
  const { engine, postJson, model } = await startTestServer();
  const prompts = [...'abcdefghij'].map((letter) => letter.repeat(50));
  for (const prompt of [prompts, 'Hot', 'Hot', 'x'.repeat(30), 'x'.repeat(60)])
    await postJson('/v1/completions', { prompt, max_tokens: 1 });
  await postJson('/cache/pin', { prompt: 'Pin' });
  for (let count = 0; count < 20; count++) await postJson('/v1/completions', { prompt: 'Hot', max_tokens: 1 });
  const { nodes, segments, segmentCount } = await engine.snapshotTree(4);
  const texts = nodes.map(({ firstTokens }) => model.decodeRawText(Int32Array.from(firstTokens)));
  expect(texts.slice(4).sort()).toEqual(['Hot', 'Pin']);
  expect([segments, segmentCount]).toMatchObject([
    [{ start: 0, tokenCount: 60, firstTokens: Array(48).fill(120) }],
    13,
  ]);
});

it('selectLargest equals a stable sort', async () => {
  const property = fc.property(fc.array(fc.nat(5), { maxLength: 60, size: 'max' }), fc.nat(8), (scores, maxCount) => {
    const ranking = [...scores.keys()].filter((index) => scores[index] > 0).sort((a, b) => scores[b] - scores[a]);
    expect(selectLargest(scores, maxCount)).toEqual(ranking.slice(0, maxCount));
  });
  await fc.assert(property, { seed: 7 });
});

it("hides the server's load and other tenants' response cache hits from a tenant", async () => {
  const headers = { authorization: 'Bearer ann-key', 'content-type': 'application/json', 'idempotency-key': 'k' };
  const retry = { method: 'POST', headers, body: JSON.stringify(buildChatRequest('Hi', { max_tokens: 1 })) };
  for (const _attempt of [1, 2]) await (await fetch(`${server.url}/v1/chat/completions`, retry)).text();
  const overviews = await Promise.all([ann, bob, operator].map((caller) => getJson(caller, '/cache/overview')));
  expect(overviews.map(({ tenant, load, replays }) => [tenant, load !== undefined, replays.idempotency])).toEqual([
    ['ann', false, 1],
    ['bob', false, 0],
    [null, true, 1],
  ]);
});

it('increments reuseCount only on the nodes that were reused', async () => {
  const keylessServer = await startTestServer({ eviction: 'lru' });
  for (const prompt of ['Same, one', 'Same, two', 'Same, two'])
    await keylessServer.postJson('/v1/completions', { prompt, max_tokens: 1 });
  const { nodes } = await getJson(keylessServer, '/cache/tree');
  expect(Object.fromEntries(nodes.map(({ text, reuseCount }) => [text, reuseCount]))).toEqual({
    'Same, ': 2,
    one: 0,
    two: 1,
  });
});

it('shares one tree snapshot between callers, and refreshes a larger tree less often', async () => {
  const keylessServer = await startTestServer();
  const largeSnapshot = { ...(await keylessServer.engine.snapshotTree(0)), nodeCount: 200_000 };
  const snapshotSpy = vi.spyOn(keylessServer.engine, 'snapshotTree').mockResolvedValue(largeSnapshot);
  const views = await Promise.all([1, 2, 3].map(() => getJson(keylessServer, '/cache/tree')));
  expect(await getJson(keylessServer, '/cache/tree')).toEqual(views[0]);
  expect([snapshotSpy.mock.calls.length, views[0].refreshMs]).toEqual([1, 20_000]);
  // A snapshot must not outlive the prompts that it quotes.
  const { name } = await keylessServer.postJson('/v1beta/cachedContents', {
    model: 'models/any',
    contents: [{ parts: [{ text: 'Hi' }] }],
  });
  for (const [method, path] of [
    ['DELETE', `/v1beta/${name}`],
    ['DELETE', '/cache'],
    ['POST', '/reset_prefix_cache'],
  ]) {
    snapshotSpy.mockClear();
    await fetch(keylessServer.url + path, { method });
    await getJson(keylessServer, '/cache/tree');
    expect(snapshotSpy).toHaveBeenCalledOnce();
  }
});

it('lays out every token once, in rows that fill the chart without overlap and fit a label', async () => {
  const shape = fc.tuple(fc.nat(), fc.integer({ min: 1, max: 500 }), fc.nat(3), fc.boolean());
  const shapes = fc.array(shape, { minLength: 1, maxLength: 40, size: 'max' });
  const getOverlap = (a, b, from, size) => Math.min(a[from] + a[size], b[from] + b[size]) - Math.max(a[from], b[from]);
  const property = fc.property(shapes, fc.nat(), fc.nat(), (shapes, listedSeed, rootSeed) => {
    const allNodes = shapes.map(([parentSeed, tokenCount, reuseCount, leased], index) => {
      const parent = parentSeed % (index + 1) === index ? undefined : parentSeed % (index + 1);
      return { parent, tokenCount, subtreeTokens: tokenCount, childCount: 0, reuseCount, leased };
    });
    const top = { subtreeTokens: 0, childCount: 0 };
    for (const { parent, subtreeTokens } of allNodes.toReversed()) {
      (allNodes[parent] ?? top).subtreeTokens += subtreeTokens;
      (allNodes[parent] ?? top).childCount++;
    }
    const nodes = allNodes.slice(0, 1 + (listedSeed % allNodes.length));
    const tree = { nodes, topLevelCount: top.childCount, cachedTokens: top.subtreeTokens };
    const zoomedRoots = getChildren(tree, rootSeed % nodes.length);
    const roots = zoomedRoots.branchCount > 0 ? zoomedRoots : getChildren(tree, undefined);
    const boxes = computeTreeLayout(tree, roots, 5);
    const sumBoxes = (getValue) => boxes.reduce((sum, box) => sum + getValue(box), 0);
    expect(sumBoxes((box) => (box.remainder ?? nodes[box.nodeIndex]).tokenCount)).toBe(roots.tokenCount);
    expect(Math.min(...boxes.map(({ height }) => height))).toBeGreaterThanOrEqual(0.8 / 5);
    expect(sumBoxes(({ width, height }) => width * height)).toBeCloseTo(1);
    for (const box of boxes) {
      const overlapsBox = (other) =>
        getOverlap(box, other, 'left', 'width') > 1e-9 && getOverlap(box, other, 'top', 'height') > 1e-9;
      expect(boxes.filter(overlapsBox)).toEqual([box]);
    }
  });
  await fc.assert(property, { seed: 7 });
});
