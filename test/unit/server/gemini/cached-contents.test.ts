import { beforeEach, describe, expect, it } from 'vitest';
import { collectChunks, formatToolCall, MINUTE_MS } from '../../../support/test-server.ts';
import { createUniqueText, GEMINI_CLIENT_NAMES, startVendorServer } from '../../../support/vendor-server.ts';

const server = await startVendorServer({ scripted: true });
const model = 'gemini-2.5-flash';
const NOT_FOUND = { status: 403, message: expect.stringContaining('CachedContent not found (or permission denied)') };
const matchRejection = (message) => ({ status: 400, message: expect.stringMatching(message) });

beforeEach(() => {
  server.advanceMinutes(24 * 60);
  server.setScriptedOutput('Yes.');
});

describe.each(GEMINI_CLIENT_NAMES)('%s', (clientName) => {
  const { caches, models } = server[clientName];
  const createCache = (config) => caches.create({ model, config: { contents: createUniqueText(600), ...config } });
  const generateWithCache = ({ name }, config) =>
    models.generateContent({ model, contents: 'Well?', config: { cachedContent: name, ...config } });
  const formatTimeAfterMinutes = (minutes) => new Date(server.model.now() + minutes * MINUTE_MS).toISOString();

  it('creates, gets, renews and deletes a cache', async () => {
    const cache = await createCache({ displayName: 'Stock' });
    expect(cache).toEqual({
      name: expect.stringMatching(/^cachedContents\/[a-z0-9]+$/),
      model: `models/${model}`,
      displayName: 'Stock',
      createTime: formatTimeAfterMinutes(0),
      updateTime: formatTimeAfterMinutes(0),
      expireTime: formatTimeAfterMinutes(60),
      usageMetadata: { totalTokenCount: expect.any(Number) },
    });
    const { name } = cache;
    expect(await caches.get({ name })).toEqual(cache);
    server.advanceMinutes(1);
    const renewed = await caches.update({ name, config: { ttl: '90.000s' } });
    expect(renewed).toEqual({
      ...cache,
      updateTime: formatTimeAfterMinutes(0),
      expireTime: formatTimeAfterMinutes(1.5),
    });
    const expireTime = formatTimeAfterMinutes(180).replace('Z', '+02:00');
    expect((await caches.update({ name, config: { expireTime } })).expireTime).toBe(formatTimeAfterMinutes(60));
    await caches.delete({ name });
    await expect(caches.get({ name })).rejects.toMatchObject(NOT_FOUND);
    await expect(generateWithCache(cache)).rejects.toMatchObject(NOT_FOUND);
  });

  it('renders the cache before the request contents, and reuses all of it after eviction pressure', async () => {
    const contents = createUniqueText(600);
    const cache = await createCache({ contents, systemInstruction: 'Be brief.' });
    await server.evictUnleasedPages();
    const { text, usageMetadata } = await generateWithCache(cache);
    expect(text).toBe('Yes.');
    expect(server.getLastPrompt()).toMatch(new RegExp(`Be brief.*${contents}.*Well\\?`, 's'));
    expect(usageMetadata.cachedContentTokenCount).toBeGreaterThanOrEqual(cache.usageMetadata.totalTokenCount);
    expect(cache.usageMetadata.totalTokenCount).toBeGreaterThan(609);
    const generateContentRequest = { cachedContent: cache.name, contents: [{ parts: [{ text: 'Well?' }] }] };
    expect(await server.postJson('/v1/models/any:countTokens', { generateContentRequest })).toEqual({
      totalTokens: usageMetadata.promptTokenCount,
      cachedContentTokenCount: cache.usageMetadata.totalTokenCount,
    });
  });

  it('expires on time regardless of use, unless renewed, and counts token-hours until then', async () => {
    const hoursBefore = server.model.namedCaches.getTokenHoursByTenant().get('') ?? 0;
    const [unrenewed, renewed] = [await createCache({ ttl: '1800s' }), await createCache({ ttl: '1800s' })];
    server.advanceMinutes(29);
    await generateWithCache(unrenewed);
    await caches.update({ name: renewed.name, config: { ttl: '3660s' } });
    server.advanceMinutes(2);
    await expect(generateWithCache(unrenewed)).rejects.toMatchObject(NOT_FOUND);
    await expect(caches.update({ name: unrenewed.name, config: { ttl: '60s' } })).rejects.toMatchObject(NOT_FOUND);
    await server.evictUnleasedPages();
    expect((await generateWithCache(renewed)).usageMetadata.cachedContentTokenCount).toBeGreaterThan(600);
    server.advanceMinutes(600);
    expect((await caches.list()).page).toEqual([]);
    const tokenHours = server.model.namedCaches.getTokenHoursByTenant().get('') - hoursBefore;
    expect(tokenHours).toBeCloseTo((0.5 + 1.5) * unrenewed.usageMetadata.totalTokenCount);
  });

  it('lists in pages, also while the caller deletes the listed caches', async () => {
    const names = [];
    for (let index = 0; index < 5; index++) names.push((await createCache({ contents: createUniqueText(50) })).name);
    const pager = await caches.list({ config: { pageSize: 2 } });
    expect(pager.page).toHaveLength(2);
    const listedNames = [];
    for await (const { name } of pager) {
      listedNames.push(name);
      await caches.delete({ name });
    }
    expect(listedNames.sort()).toEqual(names.sort());
  });

  it('applies the cached tools and calling mode, streaming or not', async () => {
    const tools = [{ functionDeclarations: [{ name: 'alpha' }, { name: 'beta' }] }];
    const toolConfig = { functionCallingConfig: { mode: 'ANY', allowedFunctionNames: ['beta'] } };
    const cache = await createCache({ tools, toolConfig });
    server.setScriptedOutput(formatToolCall('beta', '{}'));
    const request = { model, contents: 'Well?', config: { cachedContent: cache.name } };
    const chunks = await collectChunks(await models.generateContentStream(request));
    expect(chunks.at(-1).functionCalls).toMatchObject([{ name: 'beta' }]);
    server.setScriptedOutput('No.');
    expect((await generateWithCache(cache, { maxOutputTokens: 100 })).functionCalls[0].name).toBe('beta');
    await expect(generateWithCache(cache, { tools })).rejects.toMatchObject(
      matchRejection(/CachedContent can not be used with/),
    );
  });

  it('rejects a cache that exceeds the lease quota, and accepts it after another is deleted', async () => {
    const createLargeCache = () => createCache({ contents: createUniqueText(2500) });
    const created = [];
    const error = await (async () => {
      while (created.length < 4) created.push(await createLargeCache());
    })().catch((thrown) => thrown);
    expect(error).toMatchObject(matchRejection(/lease quota/));
    await caches.delete({ name: created[0].name });
    expect((await createLargeCache()).usageMetadata.totalTokenCount).toBeGreaterThan(2500);
  });

  it('names config when the SDK has dropped fields that were not under it', async () => {
    const misplaced = caches.create({ model, contents: createUniqueText(100), ttl: '3600s' });
    await expect(misplaced).rejects.toMatchObject(matchRejection(/under config/));
  });

  it.each([
    { ttl: '1h' },
    { ttl: '0s' },
    { ttl: '-5s' },
    { ttl: `${'9'.repeat(30)}s` },
    { expireTime: 'tomorrow' },
    { expireTime: '2001-01-01T00:00:00Z' },
    { ttl: '60s', expireTime: '2031-01-01T00:00:00Z' },
  ])('rejects the expiry %j', async (config) => {
    await expect(createCache(config)).rejects.toMatchObject(matchRejection(Object.keys(config)[0]));
  });
});

describe('--usage vendor', async () => {
  const vendorUsageServer = await startVendorServer({ usage: 'vendor' });
  const { caches, models } = vendorUsageServer.gemini3;
  const getCachedTokens = async (contents, config) => {
    const { usageMetadata } = await models.generateContent({
      model,
      contents,
      config: { maxOutputTokens: 1, ...config },
    });
    return usageMetadata.cachedContentTokenCount;
  };

  it('counts implicit hits in steps from the minimum, until they expire', async () => {
    const [shortText, longText] = [createUniqueText(900), createUniqueText(1200)];
    expect([await getCachedTokens(shortText), await getCachedTokens(shortText)]).toEqual([0, 0]);
    expect([await getCachedTokens(longText), await getCachedTokens(longText)]).toEqual([0, 1152]);
    vendorUsageServer.advanceMinutes(6);
    expect(await getCachedTokens(longText)).toBe(0);
  });

  it('counts all tokens of a named cache, and rejects one under the minimum', async () => {
    const createCache = (tokens) => caches.create({ model, config: { contents: createUniqueText(tokens) } });
    const { name, usageMetadata } = await createCache(1100);
    expect(await getCachedTokens('Well?', { cachedContent: name })).toBe(usageMetadata.totalTokenCount);
    await expect(createCache(500)).rejects.toMatchObject(
      matchRejection(/Cached content is too small. total_token_count=\d+, min_total_token_count=1024/),
    );
  });
});
