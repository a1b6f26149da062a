import { createAnthropic } from '@ai-sdk/anthropic';
import { createGoogleGenerativeAI } from '@ai-sdk/google';
import { createOpenAICompatible } from '@ai-sdk/openai-compatible';
import { generateText, streamText } from 'ai';
import { describe, expect, it } from 'vitest';
import { createUniqueText, startVendorServer } from '../../../support/vendor-server.ts';

const server = await startVendorServer({ scripted: true });
const settings = { baseURL: `${server.url}/v1`, apiKey: 'unused', name: 'reprise', includeUsage: true };
const { baseURL, apiKey } = settings;
server.setScriptedOutput('Yes.');

describe('the Vercel AI SDK', () => {
  /** The first request is non-streaming and the second is streaming. */
  async function generateTwice(request) {
    const [cold, warm] = [await generateText(request), streamText(request)];
    expect([cold.text, await warm.text]).toEqual(['Yes.', 'Yes.']);
    const usages = [cold.usage, await warm.usage];
    expect(usages[1].inputTokenDetails.cacheReadTokens).toBe(usages[0].inputTokens - 1);
    return usages[0].inputTokenDetails;
  }

  it('leases a prompt through the compatible provider', async () => {
    const providerOptions = { reprise: { prompt_cache_retention: '24h' } };
    const model = createOpenAICompatible(settings)('any');
    const { cacheWriteTokens } = await generateTwice({ model, prompt: createUniqueText(200), providerOptions });
    expect(cacheWriteTokens).toBeGreaterThan(190);
  });

  it("leases a prompt through Anthropic's provider", async () => {
    const providerOptions = { anthropic: { cacheControl: { type: 'ephemeral' } } };
    const messages = [{ role: 'user', content: createUniqueText(200), providerOptions }];
    const model = createAnthropic({ baseURL, apiKey })('claude-sonnet-4-5');
    expect((await generateTwice({ model, messages })).cacheWriteTokens).toBeGreaterThan(190);
  });

  it("reads a named cache through Google's provider", async () => {
    const config = { contents: createUniqueText(200) };
    const { name } = await server.gemini3.caches.create({ model: 'gemini-2.5-flash', config });
    const model = createGoogleGenerativeAI({ baseURL, apiKey })('gemini-2.5-flash');
    const providerOptions = { google: { cachedContent: name } };
    expect((await generateTwice({ model, prompt: 'Well?', providerOptions })).cacheReadTokens).toBeGreaterThan(200);
  });
});
