import { createAnthropic } from '@ai-sdk/anthropic';
import { createGoogleGenerativeAI } from '@ai-sdk/google';
import { createOpenAI } from '@ai-sdk/openai';
import { createOpenAICompatible } from '@ai-sdk/openai-compatible';
import { generateText, jsonSchema, Output, stepCountIs, streamText, tool } from 'ai';
import { describe, expect, it } from 'vitest';
import { PARAMETERS, startAgentServer } from '../../../support/server/agent-server.ts';
import { formatToolCall, toByteTokens } from '../../../support/test-server.ts';

const server = await startAgentServer();
const settings = { baseURL: `${server.url}/v1`, apiKey: 'unused' };
const compatible = createOpenAICompatible({
  ...settings,
  name: 'reprise',
  includeUsage: true,
  supportsStructuredOutputs: true,
});

describe.each([
  ['the compatible provider', compatible('any')],
  ['chat', createOpenAI(settings).chat('gpt-4o')],
  ['Responses', createOpenAI(settings).responses('gpt-4o')],
  ['Anthropic', createAnthropic(settings)('claude-sonnet-4-5')],
  ['Gemini', createGoogleGenerativeAI(settings)('gemini-2.5-flash')],
])('the Vercel AI SDK over %s', (name, model) => {
  it.each([generateText, streamText])('runs a tool loop that reuses its first step, case %#', async (run) => {
    await server.model.resetPrefixCache();
    server.runner.script = (prompt) =>
      toByteTokens(
        server.model.decodeRawText(Int32Array.from(prompt)).includes('Rain in Oslo')
          ? 'Wet.'
          : `Looking.\n${formatToolCall('weather', '{"city": "Oslo"}')}`,
      );
    const weather = tool({ inputSchema: jsonSchema(PARAMETERS), execute: ({ city }) => `Rain in ${city}` });
    // With thinking off, Anthropic's default, this template ends a prompt with a block that it drops from the history.
    const providerOptions = { anthropic: { thinking: { type: 'adaptive' } } };
    const result = await run({ model, prompt: name, tools: { weather }, providerOptions, stopWhen: stepCountIs(3) });
    expect(await result.text).toBe('Wet.');
    const [first, second] = await result.steps;
    expect(first.finishReason).toBe('tool-calls');
    expect(second.usage.inputTokenDetails.cacheReadTokens).toBe(first.usage.totalTokens - 1);
  });

  it('gets an object by its schema', async () => {
    server.setScriptedOutput('{"city": "Oslo"}');
    const { output } = await generateText({
      model,
      prompt: 'Where?',
      output: Output.object({ schema: jsonSchema(PARAMETERS) }),
    });
    expect(output).toEqual({ city: 'Oslo' });
  });
});

it('reads reasoning, and may send provider-specific fields', async () => {
  server.setScriptedOutput('<think>\nHm.\n</think>\n\nYes');
  const result = streamText({
    model: compatible('any'),
    prompt: 'Hi',
    providerOptions: { reprise: { promptCacheKey: 'k' } },
  });
  expect([await result.reasoningText, await result.text]).toEqual(['Hm.', 'Yes']);
});
