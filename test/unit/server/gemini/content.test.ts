import { describe, expect, it } from 'vitest';
import { AGENT_TEMPLATE, collectChunks, formatToolCall } from '../../../support/test-server.ts';
import { createUniqueText, GEMINI_CLIENT_NAMES, startVendorServer } from '../../../support/vendor-server.ts';

const server = await startVendorServer({ scripted: true, chatTemplatePath: AGENT_TEMPLATE });
const model = 'org/model:q4';
const declareTools = (...names) => [{ functionDeclarations: names.map((name) => ({ name })) }];
const PATH = '/v1beta/models/any:generateContent';

describe.each(GEMINI_CLIENT_NAMES)('%s', (clientName) => {
  const { models, chats } = server[clientName];
  const generateContent = (config) => models.generateContent({ model, contents: createUniqueText(20), config });

  it('returns thoughts only on request, and counts them separately', async () => {
    server.setScriptedOutput('<think>\nHmm.\n</think>\n\nYes.');
    const config = { thinkingConfig: { includeThoughts: true } };
    const { candidates, usageMetadata: usage } = await generateContent(config);
    expect(candidates[0].content.parts).toEqual([{ text: 'Hmm.', thought: true }, { text: 'Yes.' }]);
    expect(usage.thoughtsTokenCount).toBeGreaterThan(4);
    expect(usage.totalTokenCount).toBe(usage.promptTokenCount + usage.candidatesTokenCount + usage.thoughtsTokenCount);
    const chunks = await collectChunks(await models.generateContentStream({ model, contents: 'Well?', config }));
    const thoughts = chunks.flatMap((chunk) => chunk.candidates[0].content.parts).filter(({ thought }) => thought);
    expect(thoughts.map(({ text }) => text).join('')).toBe('Hmm.');
    expect((await generateContent()).candidates[0].content.parts).toEqual([{ text: 'Yes.' }]);
  });

  it.each([false, true])("replays the reasoning in a call's signature, with streaming %s", async (isStreaming) => {
    server.setScriptedOutput(`<think>\nHmm, 日本?\n</think>\n\n${formatToolCall('clock', '{}')}`);
    const chat = chats.create({ model, config: { tools: declareTools('clock') } });
    const message = createUniqueText(20);
    const first = isStreaming
      ? (await collectChunks(await chat.sendMessageStream({ message }))).at(-1)
      : await chat.sendMessage({ message });
    const second = await chat.sendMessage({ message: { functionResponse: { name: 'clock', response: {} } } });
    expect(server.getLastPrompt()).toContain('<think>\nHmm, 日本?\n</think>');
    expect(second.usageMetadata.cachedContentTokenCount).toBe(first.usageMetadata.totalTokenCount - 1);
  });

  it("reuses a streamed output that the SDK's chat replays as one content per chunk", async () => {
    server.setScriptedOutput('Two words.');
    const chat = chats.create({ model });
    const first = (await collectChunks(await chat.sendMessageStream({ message: createUniqueText(20) }))).at(-1);
    const second = await chat.sendMessage({ message: 'And?' });
    expect(server.getLastPrompt()).toContain('|assistant\nTwo words.|');
    expect(second.usageMetadata.cachedContentTokenCount).toBe(first.usageMetadata.totalTokenCount - 1);
  });

  it("runs the SDK's automatic function calling", async () => {
    server.runner.script = (prompt) => [
      ...Buffer.from(
        Buffer.from(prompt).includes('<tool_response>') ? 'It is noon.' : formatToolCall('clock', '{"zone": "UTC"}'),
      ),
    ];
    const clock = {
      tool: async () => declareTools('clock')[0],
      callTool: async ([{ name, args }]) => [{ functionResponse: { name, response: { hour: 12, ...args } } }],
    };
    expect((await generateContent({ tools: [clock] })).text).toBe('It is noon.');
    expect(server.getLastPrompt()).toContain('<tool_response>\n{"hour": 12, "zone": "UTC"}\n');
  });

  it('enforces the calling mode and the allowed names', async () => {
    const getCalledName = async (functionCallingConfig) => {
      const response = await generateContent({
        tools: declareTools('alpha', 'beta', 'gamma'),
        toolConfig: { functionCallingConfig },
      });
      return response.functionCalls?.[0].name;
    };
    server.setScriptedOutput(formatToolCall('alpha', '{}'));
    expect(await getCalledName({ mode: 'AUTO' })).toBe('alpha');
    expect(await getCalledName({ mode: 'NONE' })).toBeUndefined();
    expect(await getCalledName({ mode: 'ANY', allowedFunctionNames: ['beta', 'gamma'] })).toMatch(/^(beta|gamma)$/);
    await expect(getCalledName({ mode: 'ANY', allowedFunctionNames: ['delta'] })).rejects.toThrow(
      /allowedFunctionNames/,
    );
  });

  it('reports a malformed call', async () => {
    server.setScriptedOutput(formatToolCall('alpha', '{"a": oops}'));
    const response = await generateContent({ tools: declareTools('alpha') });
    expect(response.candidates[0].finishReason).toBe('MALFORMED_FUNCTION_CALL');
    expect(response.functionCalls).toBeUndefined();
  });

  it("enforces Gemini's own schema dialect, in its property order", async () => {
    server.setScriptedOutput('No.');
    const responseSchema = {
      type: 'OBJECT',
      properties: {
        tags: { type: 'ARRAY', items: { type: 'STRING', format: 'enum', enum: ['x'] }, minItems: '2', maxItems: '2' },
        floor_number: { type: 'INTEGER', format: 'enum', enum: ['7'], nullable: true },
      },
      required: ['tags', 'floor_number'],
      propertyOrdering: ['floor_number', 'tags'],
    };
    const format = { responseMimeType: 'application/json', responseSchema };
    const { text } = await generateContent({ ...format, temperature: 0, maxOutputTokens: 200 });
    expect(JSON.stringify(JSON.parse(text))).toMatch(/^{"floor_number":(7|null),"tags":\["x","x"]}$/);
  });

  it('returns several candidates, and forwards the sampling parameters', async () => {
    server.setScriptedOutput('one, two');
    const sampling = { temperature: 0.5, topP: 0.9, topK: 3, seed: 5, presencePenalty: 0.1, frequencyPenalty: 0.2 };
    const { candidates } = await generateContent({ candidateCount: 2, stopSequences: [','], ...sampling });
    const content = { role: 'model', parts: [{ text: 'one' }] };
    expect(candidates).toEqual([0, 1].map((index) => ({ content, finishReason: 'STOP', index })));
    expect(server.submitted.at(-1).sampling).toMatchObject(sampling);
  });

  it('counts tokens without a prefill', async () => {
    await server.model.resetPrefixCache();
    const request = { model, contents: createUniqueText(100) };
    const { totalTokens } = await models.countTokens(request);
    const { usageMetadata } = await models.generateContent(request);
    expect(usageMetadata).toMatchObject({ promptTokenCount: totalTokens, cachedContentTokenCount: 0 });
  });

  it('lists the served model', async () => {
    expect((await models.list()).page).toMatchObject([{ name: `models/${server.model.name}`, inputTokenLimit: 4096 }]);
    expect((await models.get({ model })).supportedActions).toContain('generateContent');
  });
});

describe('plain HTTP', () => {
  const contents = [{ parts: [{ text: 'Hello' }] }];

  it('accepts snake_case and single items, and preserves key order and number literals', async () => {
    const json = '{"10": 1.0, "2": 12345678901234567890, "snake_key": "<"}';
    server.setScriptedOutput(formatToolCall('note', json));
    const response = await server.postText(
      PATH,
      `{"system_instruction": {"parts": {"text": "Be brief."}}, "generation_config": {"max_output_tokens": 200},
        "tools": {"function_declarations": [{"name": "note", "parameters": {"type": "OBJECT", "default": ${json}}}]},
        "contents": [{"parts": {"text": "Hi"}},
          {"role": "model", "parts": [{"function_call": {"name": "note", "args": ${json}}}]},
          {"role": "user", "parts": [{"function_response": {"name": "note", "response": ${json}}}]}]}`,
    );
    expect(await response.text()).toContain(`"args": ${json}`);
    expect(server.submitted.at(-1).maxTokens).toBe(200);
    for (const fragment of [
      'Be brief.',
      `{"type": "object", "default": ${json}}`,
      `"arguments": ${json}`,
      `>\n${json}\n<`,
    ]) {
      expect(server.getLastPrompt()).toContain(fragment);
    }
  });

  it('returns an array for a stream without alt=sse, and counts a wrapped request', async () => {
    const request = { contents, systemInstruction: contents[0] };
    const [{ usageMetadata }] = await server.postJson('/v1/models/any:streamGenerateContent', request);
    const counted = await server.postJson('/v1/models/any:countTokens', { generateContentRequest: request });
    expect(counted).toEqual({ totalTokens: usageMetadata.promptTokenCount });
  });

  it.each([
    [{ contents: [{ parts: [{ inline_data: { data: 1 } }] }] }, /parts\[0].inlineData.data/],
    [{ contents, generationConfig: { responseModalities: ['IMAGE'] } }, /responseModalities/],
    [{ contents, generationConfig: { responseLogprobs: true } }, /responseLogprobs/],
    [{ contents, generation_config: { top_p: 7 } }, /'generationConfig.topP' must be <= 1/],
    [{ contents: [{ parts: [{ functionCall: { name: 'a' } }] }] }, /requires the role model/],
    [
      { contents: [{ role: 'model', parts: [{ functionCall: { name: 'a', args: [] } }] }] },
      /args' must be of type object/,
    ],
    [{ contents: [{ role: 'assistant', parts: [{ text: 'a' }] }] }, /role' must be one of: user, model, .*tool\.$/],
    [{ contents: 'Hello' }, /'contents\[0]' must be of type object/],
    [{ contents: [] }, /'contents' must not be empty/],
    [[], /must be a JSON object/],
  ])('names the invalid field (%#)', async (body, message) => {
    const response = await server.post(PATH, body);
    expect(response.status).toBe(400);
    expect(await response.json()).toEqual({
      error: { code: 400, status: 'INVALID_ARGUMENT', message: expect.stringMatching(message) },
    });
  });

  it.each(['/v1beta/models/any:embedContent', '/v1beta/files'])('returns 404 for %s', async (path) => {
    expect(await (await server.post(path, { contents })).json()).toMatchObject({
      error: { code: 404, status: 'NOT_FOUND' },
    });
  });
});
