import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it, vi } from 'vitest';
import { resolvePackagePath } from '../../../../src/common/package-path.ts';
import { runNode } from '../../../support/serve-process.ts';
import { buildChatRequest, createTestClient, startTestServer, waitUntil } from '../../../support/test-server.ts';
import { createTempDirectory } from '../../../support/tiny-models.ts';

const apiKeys = ['ann', 'bob'].map((tenant) => ({ tenant, key: `key-${tenant}` }));
const startScriptedServer = (options) => startTestServer({ scripted: true, limits: { pageCount: 64 }, ...options });
const toJsonLines = (...entries) => entries.map((entry) => JSON.stringify(entry)).join('\n');
const listCache = async ({ request }) => (await request('GET', '/cache')).json();
const getCachedTokens = async ({ postJson }, body) =>
  (await postJson('/v1/chat/completions', body)).usage.prompt_tokens_details.cached_tokens;
/** The prompt length of `buildChatRequest('Hi')`. */
const PROMPT_TOKEN_COUNT = 21;

function writePromptFile(content) {
  const path = join(createTempDirectory(), 'prompts.json');
  writeFileSync(path, content);
  return path;
}

describe('--warm', () => {
  it('reads one chat in every dialect as one pin, which survives eviction pressure', async () => {
    const user = { role: 'user', content: 'Hi' };
    const chat = { messages: [{ role: 'system', content: 'Rules' }, user] };
    const gemini = {
      systemInstruction: { parts: [{ text: 'Rules' }] },
      contents: [{ role: 'user', parts: [{ text: 'Hi' }] }],
    };
    const bodies = [
      chat,
      { instructions: 'Rules', input: 'Hi' },
      { system: 'Rules', messages: [user], max_tokens: 9 },
      gemini,
    ];
    const server = await startScriptedServer({
      warmPath: writePromptFile(toJsonLines(...bodies, { dialect: 'gemini', body: gemini })),
    });
    const { leases } = await listCache(server);
    expect(leases).toMatchObject([{ kind: 'pin', expires_at: null }]);
    for (const letter of 'wxyz') await getCachedTokens(server, buildChatRequest(letter.repeat(400)));
    expect(await getCachedTokens(server, chat)).toBe(leases[0].tokens - 1);
  });

  it.each([
    ['a list on many lines', JSON.stringify([buildChatRequest('Hi'), { prompt: 'abc' }], null, 2)],
    [
      'lines with a BOM, CRLF and gaps',
      `\uFEFF${toJsonLines(buildChatRequest('Hi'))}\r\n\r\n${toJsonLines({ prompt: 'abc' })} \r\n`,
    ],
  ])('reads %s', async (_, content) => {
    const { leases } = await listCache(await startScriptedServer({ warmPath: writePromptFile(content) }));
    expect(leases.map(({ tokens }) => tokens)).toEqual([PROMPT_TOKEN_COUNT, 3]);
  });

  it.each([
    [`${toJsonLines(buildChatRequest('Hi'))}\n\n{"messages": SECRET}`, /line 3: not valid JSON/],
    ['[\n{"prompt": "SECRET"}\n{"prompt": "b"}\n]', /line 3: not valid JSON/],
    [toJsonLines(buildChatRequest('Hi'), { messages: [{ role: 'robot' }] }), /line 2: 'messages\[0\].role'/],
    [JSON.stringify([buildChatRequest('Hi'), { text: 'SECRET' }]), /item 2: A request body needs/],
    [toJsonLines(buildChatRequest('Hi'), { tenant: 'eve', body: buildChatRequest('Hi') }), /line 2: 'tenant'/],
    [toJsonLines(buildChatRequest('Hi'), buildChatRequest('SECRET'.repeat(100))), /line 2: .*lease quota/],
    ['\n', /is empty/],
    [Buffer.from('\uFEFF{}', 'utf16le'), /UTF-8/],
  ])('reports the error and its location without prompt text, case %#', async (content, expectedMessage) => {
    const error = await startScriptedServer({ warmPath: writePromptFile(content) }).catch((rejection) => rejection);
    expect(error.message).toMatch(expectedMessage);
    expect(error.message).not.toContain('SECRET');
  });

  it('pins for the tenant that an entry names, or for all', async () => {
    const server = await startScriptedServer({
      apiKeys,
      warmPath: writePromptFile(toJsonLines(buildChatRequest('Hi'), { tenant: 'bob', body: { prompt: 'abc' } })),
    });
    const listPinLengths = async (key) =>
      (await listCache(createTestClient(server.url, key))).leases.map(({ tokens }) => tokens);
    expect([await listPinLengths('key-ann'), await listPinLengths('key-bob')]).toEqual([
      [PROMPT_TOKEN_COUNT],
      [PROMPT_TOKEN_COUNT, 3],
    ]);
  });
});

it('shares a public prefix and nothing after it, also after a reset', async () => {
  const system = { role: 'system', content: 'p'.repeat(100) };
  const server = await startScriptedServer({
    apiKeys,
    adminKey: 'key-admin',
    publicPrefixPath: writePromptFile(toJsonLines({ messages: [system] })),
  });
  const body = { messages: [system, { role: 'user', content: 's'.repeat(100) }] };
  for (let round = 0; round < 2; round++) {
    const counts = [
      await getCachedTokens(createTestClient(server.url, 'key-ann'), body),
      await getCachedTokens(createTestClient(server.url, 'key-bob'), body),
    ];
    expect(counts[0]).toBeGreaterThanOrEqual(100);
    expect(counts[1]).toBe(counts[0]);
    await createTestClient(server.url, 'key-admin').postJson('/reset_prefix_cache');
  }
});

describe('an aborted pin request', async () => {
  const server = await startScriptedServer({ manual: true, maxBatchTokens: 16 });
  const { engine } = server;
  async function stepUntilSettled(promise) {
    const stepTimer = setInterval(() => engine.step());
    return promise.finally(() => clearInterval(stepTimer));
  }
  async function abortPin(body, stepCount) {
    const controller = new AbortController();
    const count = server.submitted.length;
    const response = server.post('/cache/pin', body, controller.signal);
    await waitUntil(() => expect(server.submitted).toHaveLength(count + 1));
    for (let step = 0; step < stepCount; step++) engine.step();
    const commandSpy = vi.spyOn(engine.core, 'handleCommand');
    controller.abort();
    await expect(response).rejects.toThrow('aborted');
    await waitUntil(() => expect(commandSpy).toHaveBeenCalled());
    commandSpy.mockRestore();
    await stepUntilSettled(engine.listLeases());
    return (await stepUntilSettled(listCache(server))).leases;
  }

  it('leaves no pin on a partly prefilled prompt', async () => {
    expect(await abortPin(buildChatRequest('x'.repeat(100)), 1)).toEqual([]);
  });

  it('preserves the pin that an earlier request created', async () => {
    const { prompts } = await stepUntilSettled(server.postJson('/cache/pin', buildChatRequest('Hi')));
    expect(await abortPin(buildChatRequest('Hi'), 0)).toMatchObject([
      { id: prompts[0].lease, tokens: PROMPT_TOKEN_COUNT },
    ]);
  });
});

describe('the cache API and `reprise cache`', async () => {
  const server = await startScriptedServer({ apiKeys, adminKey: 'key-admin' });
  const [ann, bob] = apiKeys.map(({ key }) => createTestClient(server.url, key));
  const runCacheCommand = (key, ...args) =>
    runNode([resolvePackagePath('src/cli/main.ts'), 'cache', ...args], {
      REPRISE_URL: server.url,
      REPRISE_API_KEY: key,
    }).exited;

  it('let a tenant read and modify only its own entries', async () => {
    const { prompts } = await ann.postJson('/cache/pin', buildChatRequest('Hi', { cache_salt: 'SECRET' }));
    expect(await listCache(bob)).toEqual({
      tenants: [{ tenant: 'bob', cached_tokens: 0, leased_tokens: 0 }],
      leases: [],
    });
    expect((await bob.request('DELETE', `/cache/leases/${prompts[0].lease}`)).status).toBe(404);
    expect((await bob.post('/cache/warm', { tenant: 'ann', body: buildChatRequest('Hi') })).status).toBe(403);
    await bob.request('DELETE', '/cache');
    const listing = await listCache(ann);
    expect(listing.tenants).toEqual([
      { tenant: 'ann', cached_tokens: PROMPT_TOKEN_COUNT, leased_tokens: PROMPT_TOKEN_COUNT },
    ]);
    expect(JSON.stringify(listing)).not.toContain('SECRET');
    await ann.request('DELETE', '/cache');
    expect((await listCache(ann)).tenants[0].cached_tokens).toBe(0);
  });

  it('reject a --url without a scheme', async () => {
    const { stderr } = await runCacheCommand('key-bob', 'ls', '--url', server.url.replace('http://', ''));
    expect(stderr).toContain('Expected one such as http://127.0.0.1:8000');
  });

  it('warm, pin, list and drop prompts from the command line', async () => {
    const file = writePromptFile(toJsonLines(buildChatRequest('Hi')));
    expect((await runCacheCommand('key-bob', 'warm', file)).stdout).toContain('21 tokens for bob, 0 already cached\n');
    const [, pin] = (await runCacheCommand('key-admin', 'pin', file, '--tenant', 'bob')).stdout.match(
      /20 already cached, pinned as (\S+)/,
    );
    expect((await runCacheCommand('key-admin', 'ls')).stdout).toMatch(new RegExp(`^${pin} +bob +pin +21 +never$`, 'm'));
    expect((await runCacheCommand('key-bob', 'drop', pin)).status).toBe(0);
    expect((await listCache(bob)).leases).toEqual([]);
    expect(await runCacheCommand('wrong', 'ls')).toEqual({
      status: 1,
      stdout: '',
      stderr: 'error: The API key is not valid.\n',
    });
  });
});
