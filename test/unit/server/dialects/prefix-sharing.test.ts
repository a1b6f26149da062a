import { describe, expect, it } from 'vitest';
import { parseJsonWithSource } from '../../../../src/server/protocol/json-source.ts';
import { readSavedRequests } from '../../../../src/server/protocol/saved-requests.ts';
import { createUserTurn, SDK_ADAPTERS } from '../../../support/sdk-adapters.ts';
import { AGENT_TEMPLATE } from '../../../support/test-server.ts';
import {
  createSdkClients,
  createUniqueText,
  startVendorServer,
  WEATHER_SCHEMA,
} from '../../../support/vendor-server.ts';

const SDK_NAMES = Object.keys(SDK_ADAPTERS);
const TEMPLATES = { 'without tool support': undefined, 'with tools and reasoning': AGENT_TEMPLATE };

function createAgentChat() {
  const calls = ['Oslo', 'Lima'].map((city) => ({ id: `call_${city}`, name: 'weather', args: { z: 1, city } }));
  return {
    system: createUniqueText(300),
    tools: [{ name: 'weather', description: 'Météo <now>', parameters: WEATHER_SCHEMA }],
    turns: [
      createUserTurn('Where is it warmer?'),
      { role: 'assistant', text: 'I will look.', calls },
      ...calls.map((call, index) => ({ role: 'tool', call, text: `${index} degrees` })),
      { role: 'assistant', text: 'Lima.' },
      createUserTurn('By how much?'),
    ],
    maxTokens: 8,
  };
}

describe.each(Object.keys(TEMPLATES))('a template %s', async (template) => {
  const server = await startVendorServer({ chatTemplatePath: TEMPLATES[template] });

  it.each(SDK_NAMES)('gives every dialect a full hit and the same output after %s', async (first) => {
    await server.post('/reset_prefix_cache', {});
    const chat = createAgentChat();
    const { text, promptTokens, cachedTokens } = await SDK_ADAPTERS[first](server, chat);
    expect(cachedTokens).toBe(0);
    for (const name of SDK_NAMES) {
      expect(await SDK_ADAPTERS[name](server, chat), name).toMatchObject({
        text,
        promptTokens,
        cachedTokens: promptTokens - 1,
      });
    }
  });
});

describe('tenants', async () => {
  const server = await startVendorServer({ apiKeys: ['a', 'b'].map((tenant) => ({ tenant, key: `key-${tenant}` })) });
  const [first, second, unauthorized] = ['key-a', 'key-b', 'key-c'].map((key) => createSdkClients(server.url, key));

  it.each(SDK_NAMES)("never hit each other's prompts through %s", async (name) => {
    await server.model.resetPrefixCache();
    const chat = { system: createUniqueText(500), turns: [createUserTurn('Hello')], maxTokens: 1 };
    const { promptTokens } = await SDK_ADAPTERS[name](first, chat);
    expect((await SDK_ADAPTERS[name](first, chat)).cachedTokens).toBe(promptTokens - 1);
    expect((await SDK_ADAPTERS[name](second, chat)).cachedTokens).toBe(0);
  });

  it("get each vendor's error format for an invalid key", async () => {
    await expect(unauthorized.anthropic.models.list()).rejects.toMatchObject({
      status: 401,
      error: { type: 'error', error: { type: 'authentication_error' } },
    });
    await expect(SDK_ADAPTERS.gemini3(unauthorized, { turns: [createUserTurn('Hello')] })).rejects.toMatchObject({
      status: 400,
      message: expect.stringContaining('INVALID_ARGUMENT'),
    });
  });

  it("can authenticate with Anthropic's older header and Gemini's query parameter", async () => {
    const messages = await fetch(`${server.url}/v1/models`, {
      headers: { 'x-api-key': 'key-a', 'anthropic-version': '2023-06-01' },
    });
    expect(await messages.json()).toMatchObject({ has_more: false });
    expect(await (await fetch(`${server.url}/v1/models?key=key-a`)).json()).toHaveProperty('models');
  });

  it("cannot see, use, renew or delete each other's named caches", async () => {
    const model = 'gemini-2.5-flash';
    const cache = await first.gemini3.caches.create({ model, config: { contents: createUniqueText(300) } });
    const { caches, models } = second.gemini3;
    const sendAttempts = (name) => [
      caches.get({ name }),
      caches.update({ name, config: { ttl: '1s' } }),
      caches.delete({ name }),
      models.generateContent({ model, contents: 'Hello', config: { cachedContent: name } }),
    ];
    const getErrorMessages = (name) =>
      Promise.all(sendAttempts(name).map((call) => call.catch((error) => error.message)));
    const crossTenantMessages = await getErrorMessages(cache.name);
    expect(crossTenantMessages).toEqual(
      Array(4).fill(expect.stringContaining('CachedContent not found (or permission denied)')),
    );
    expect(crossTenantMessages).toEqual(await getErrorMessages('cachedContents/neverwas'));
    expect((await caches.list()).page).toEqual([]);
    expect(await first.gemini3.caches.get({ name: cache.name })).toMatchObject({ expireTime: cache.expireTime });
  });
});

describe('saved request bodies', () => {
  const readPrompts = (body) => readSavedRequests(parseJsonWithSource(JSON.stringify(body)), {})[0].request.prompts;
  const chat = {
    messages: [
      { role: 'system', content: 'Rule' },
      { role: 'user', content: 'Hello' },
    ],
  };

  it.each([
    { system: 'Rule', messages: [{ role: 'user', content: 'Hello' }] },
    { system_instruction: { parts: { text: 'Rule' } }, contents: { parts: { text: 'Hello' } } },
  ])('are read in the dialect that their fields indicate (%#)', (body) => {
    expect(readPrompts(body)).toMatchObject([{ chat }]);
  });

  it('are validated like the body of a route', () => {
    expect(() => readPrompts({ contents: [], system_instruction: 7 })).toThrow(
      "'systemInstruction' must be of type object",
    );
  });
});
