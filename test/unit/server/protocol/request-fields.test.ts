import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { GENERATION_FIELDS } from '../../../../src/server/protocol/known-fields.ts';
import { AGENT_TEMPLATE, buildChatRequest } from '../../../support/test-server.ts';
import { createTempDirectory } from '../../../support/tiny-models.ts';
import { startVendorServer, WEATHER_SCHEMA } from '../../../support/vendor-server.ts';

const [CHAT, TEXT, RESPONSES, MESSAGES] = ['chat/completions', 'completions', 'responses', 'messages'].map(
  (name) => `/v1/${name}`,
);
const GEMINI = '/v1beta/models/any:generateContent';
const contents = [{ parts: [{ text: 'Hi' }] }];
const BODIES = {
  [CHAT]: buildChatRequest('Hi'),
  [TEXT]: { prompt: 'Hi' },
  [RESPONSES]: { input: 'Hi' },
  [MESSAGES]: buildChatRequest('Hi', { max_tokens: 99 }),
  [GEMINI]: { contents },
  '/tokenize': buildChatRequest('Hi'),
  '/v1beta/cachedContents': { contents },
};

const chatTemplatePath = join(createTempDirectory(), 'template.jinja');
writeFileSync(
  chatTemplatePath,
  `{% if reasoning_effort %}effort={{ reasoning_effort }};{% endif %}{{ extra }}
{%- for document in documents or [] %}document={{ document.text }};{% endfor %}
{%- for message in messages %}{{ message.role }}={{ message.reasoning_content }}/{{ message.content }};{% endfor %}`,
);
const limits = { maxModelLength: 2048, pageCount: 512 };
const plainServer = await startVendorServer({ scripted: true, chatTemplatePath, limits });
const agentServer = await startVendorServer({ scripted: true, chatTemplatePath: AGENT_TEMPLATE, limits });
for (const server of [plainServer, agentServer]) server.setScriptedOutput('Yes');

const sendRequest = (server, path, fields) => server.postJson(path, { ...BODIES[path], ...fields });
async function getPrompt(server, path, fields) {
  await sendRequest(server, path, fields);
  return server.getLastPrompt();
}
const createUserMessage = (content) => ({ role: 'user', content });
const createAssistantMessage = (content, fields) => ({ role: 'assistant', content, ...fields });

describe('a field that is not implemented', () => {
  it.each([
    [CHAT, { grammar: 'root ::= "yes"', grammar_lazy: true }, 'grammar_lazy'],
    [CHAT, { grammar: 'root ::= "yes"', response_format: { type: 'json_object' } }, 'grammar'],
    [CHAT, { guided_regex: 'yes', tools: [{ type: 'function', function: { name: 'f' } }] }, 'guided_regex'],
    [CHAT, { lora: [{ id: 0, scale: 1 }] }, 'lora'],
    [CHAT, { structured_outputs: { choice: ['yes'], regex: 'no' } }, 'structured_outputs.regex'],
    [CHAT, { structured_outputs: { structural_tag: '{}' } }, 'structured_outputs.structural_tag'],
    [CHAT, { repeat_penalty: 1.1, repeat_last_n: 64 }, 'repeat_last_n'],
    [CHAT, { repeat_penalty: 1.1, repetition_penalty: 1.2 }, 'repeat_penalty'],
    [CHAT, { n_predict: 1, max_tokens: 2 }, 'n_predict'],
    [CHAT, { n: 2, best_of: 3 }, 'best_of'],
    [CHAT, { json_schema: '[' }, 'json_schema'],
    [CHAT, { json_schema: {}, guided_json: {} }, 'guided_json'],
    [CHAT, { web_search_options: {} }, 'web_search_options'],
    [CHAT, { documents: [{ text: 'Green' }] }, 'documents'],
    [CHAT, { max_output_tokens: 1 }, 'max_output_tokens'],
    [CHAT, { messages: [{ ...createUserMessage('Hi'), tools: [{}] }] }, 'messages[0].tools'],
    [
      CHAT,
      { messages: [createAssistantMessage('A', { reasoning: 'a', reasoning_content: 'b' })] },
      'messages[0].reasoning',
    ],
    [
      CHAT,
      { messages: [{ ...createUserMessage('Hi'), function_call: { name: 'a', arguments: '{}' } }] },
      'messages[0].function_call',
    ],
    [TEXT, { documents: [{ text: 'Green' }] }, 'documents'],
    [RESPONSES, { n: 2 }, 'n'],
    [RESPONSES, { reasoning: { mode: 'pro' } }, 'reasoning.mode'],
    [
      RESPONSES,
      { tools: [{ type: 'function', name: 'a', allowed_callers: ['programmatic'] }] },
      'tools[0].allowed_callers',
    ],
    [MESSAGES, { seed: 1 }, 'seed'],
    [MESSAGES, { thread: { type: 'continue', previous_message_id: 'a' } }, 'thread'],
    [MESSAGES, { context_management: { edits: [{ type: 'compact_20260112' }] } }, 'context_management.edits[0].type'],
    [GEMINI, { temperature: 0 }, 'temperature'],
    [GEMINI, { generateContentRequest: { contents } }, 'generateContentRequest'],
    [GEMINI, { generation_config: { response_format: { image: {} } } }, 'generationConfig.responseFormat[0].image'],
    [
      GEMINI,
      { generationConfig: { responseFormat: { text: { mimeType: 'text/xml' } } } },
      'generationConfig.responseFormat.text.mimeType',
    ],
    ['/v1beta/cachedContents', { kmsKeyName: 'a' }, 'kmsKeyName'],
    ['/tokenize', { add_special_tokens: true }, 'add_special_tokens'],
  ])('is rejected by name on %s: %j', async (path, fields, field) => {
    const response = await agentServer.post(path, { ...BODIES[path], ...fields });
    expect([response.status, (await response.json()).error.message]).toEqual([
      400,
      expect.stringContaining(`'${field}' `),
    ]);
  });

  it.each([CHAT, TEXT, RESPONSES, MESSAGES])('is accepted on %s only with a neutral value', async (path) => {
    const { paths } = await (await agentServer.request('GET', '/openapi.json')).json();
    const { properties } = paths[path].post.requestBody.content['application/json'].schema;
    const names = Object.keys(GENERATION_FIELDS).filter((name) => properties[name].description === 'Not supported');
    expect(names.length).toBeGreaterThan(50);
    await sendRequest(agentServer, path, Object.fromEntries(names.map((name) => [name, properties[name].enum.at(-1)])));
    for (const name of names) {
      const { error } = await (await agentServer.post(path, { ...BODIES[path], [name]: 7 })).json();
      expect(error.message).toContain(`'${name}' is not supported`);
    }
  });
});

describe('an alias', () => {
  it.each([
    [CHAT, { repeat_penalty: 1.3, repeat_last_n: -1 }, { sampling: { repetitionPenalty: 1.3 } }],
    [RESPONSES, { repeat_penalty: 1.3, n_predict: 2 }, { maxTokens: 2, sampling: { repetitionPenalty: 1.3 } }],
    [CHAT, { n_predict: 2, max_tokens: 2, n_cmpl: 2, repeat_last_n: 64 }, { maxTokens: 2, choiceCount: 2 }],
    [TEXT, { n_predict: -1 }, { maxTokens: expect.toSatisfy((count) => count > 2000) }],
    [RESPONSES, { max_tokens: 2 }, { maxTokens: 2 }],
    [CHAT, { extra_key: 'apart' }, { cacheScope: expect.stringContaining('apart') }],
  ])('reaches the engine from %s: %j', async (path, fields, expected) => {
    await sendRequest(agentServer, path, fields);
    expect(agentServer.submitted.at(-1)).toMatchObject(expected);
  });

  const schema = WEATHER_SCHEMA;
  it.each([
    [CHAT, { json_schema: schema }],
    [CHAT, { response_format: { type: 'json_object', schema } }],
    [CHAT, { response_format: { type: 'json_schema', schema } }],
    [CHAT, { response_format: { type: 'json_object' }, guided_json: schema }],
    [TEXT, { json_schema: JSON.stringify(schema), max_tokens: 99 }],
    [TEXT, { response_format: { type: 'json_schema', json_schema: { schema } }, max_tokens: 99 }],
    [RESPONSES, { structured_outputs: { json: schema } }],
    [GEMINI, { generationConfig: { responseFormat: { text: { mimeType: 'APPLICATION_JSON', schema } } } }],
    [GEMINI, { generation_config: { response_format: [{ text: { mime_type: 'application/json', schema } }] } }],
  ])('constrains the output of %s: %j', async (path, fields) => {
    const { choices, output, candidates } = await sendRequest(plainServer, path, fields);
    const text =
      choices?.[0].text ?? choices?.[0].message.content ?? (output?.[0].content ?? candidates[0].content.parts)[0].text;
    expect(schema.properties.city.enum).toContain(JSON.parse(text).city);
  });

  it.each([
    [CHAT, { structured_outputs: { choice: ['Yep', 'No'] } }],
    [CHAT, { structured_outputs: { regex: 'Ye[p]' }, grammar: '', guided_choice: [] }],
    [CHAT, { grammar: 'root ::= "Yep"', tools: [{ type: 'function', function: { name: 'f' } }], tool_choice: 'none' }],
    [CHAT, { guided_choice: ['Yep'], min_tokens: 2, ignore_eos: true }],
    [TEXT, { guided_regex: 'Yep', max_tokens: 9 }],
    [TEXT, { guided_grammar: 'start: "Yep"', max_tokens: 9 }],
    [TEXT, { regex: 'Yep', max_tokens: 9 }],
    [TEXT, { ebnf: 'root ::= "Yep"', max_tokens: 9 }],
    [RESPONSES, { structured_outputs: { grammar: 'root ::= "Yep"' } }],
  ])('constrains the text of %s: %j', async (path, fields) => {
    const { choices, output } = await sendRequest(plainServer, path, fields);
    expect(choices?.[0].text ?? choices?.[0].message.content ?? output[0].content[0].text).toBe('Yep');
  });

  const bigInteger = '1234567890123456789';
  const exactSchema = { enum: [JSON.rawJSON(bigInteger)] };
  it.each([
    [CHAT, { response_format: { type: 'json_schema', json_schema: { schema: exactSchema } } }],
    [CHAT, { guided_json: JSON.stringify(exactSchema) }],
    [RESPONSES, { text: { format: { type: 'json_schema', schema: exactSchema } } }],
    [MESSAGES, { output_config: { format: { type: 'json_schema', schema: exactSchema } } }],
    [GEMINI, { generationConfig: { responseMimeType: 'application/json', responseJsonSchema: exactSchema } }],
  ])('keeps the digits of a large integer in the schema of %s: %j', async (path, fields) => {
    const { choices, output, content, candidates } = await sendRequest(plainServer, path, fields);
    const text =
      choices?.[0].message.content ?? (content ?? output?.[0].content ?? candidates[0].content.parts)[0].text;
    expect(text.trim()).toBe(bigInteger);
  });

  it.each([
    { reasoning: { effort: 'none' } },
    { think: false },
    { thinking: { type: 'disabled' } },
    { enable_thinking: false },
  ])('disables reasoning: %j', async (fields) => {
    const expected = await getPrompt(agentServer, CHAT, { reasoning_effort: 'none' });
    expect(await getPrompt(agentServer, CHAT, {})).not.toBe(expected);
    expect(await getPrompt(agentServer, CHAT, fields)).toBe(expected);
  });
});

describe('the prompt', () => {
  const createThinkingMessage = (thinking) =>
    createAssistantMessage([
      { type: 'thinking', thinking },
      { type: 'text', text: 'A' },
    ]);
  const thinkingMessages = [
    createUserMessage('1'),
    createThinkingMessage('old'),
    createUserMessage('2'),
    createThinkingMessage('new'),
    createUserMessage('3'),
  ];
  const clearThinking = (keep) => ({
    messages: thinkingMessages,
    context_management: { edits: [{ type: 'clear_thinking_20251015', keep }] },
  });
  const createReminder = (content) => ({ role: 'system', content, clear_at: 'next_user_message' });
  const summary = { type: 'reasoning', summary: [{ type: 'summary_text', text: 'Hm' }] };
  const tool = { name: 'look', description: 'Looks' };
  const declaration = { ...tool, response: { type: 'STRING' } };

  it.each([
    [CHAT, { documents: [{ title: 'Sky', text: 'Green' }] }, 'document=Green;'],
    [
      CHAT,
      {
        messages: [
          createUserMessage('1'),
          createAssistantMessage('A', { reasoning: 'Hm', reasoning_content: '' }),
          createUserMessage('2'),
        ],
      },
      '=Hm/A;',
    ],
    [
      CHAT,
      { messages: [createUserMessage('1'), createAssistantMessage(null, { refusal: 'No' }), createUserMessage('2')] },
      '=/No;',
    ],
    [
      CHAT,
      {
        messages: [
          createUserMessage('1'),
          createAssistantMessage(null, { function_call: { name: 'look', arguments: '{}' } }),
        ],
      },
      '"look"',
    ],
    [CHAT, { reasoning_effort: 'low' }, 'effort=low;'],
    [RESPONSES, { reasoning: { effort: 'low' } }, 'effort=low;'],
    [MESSAGES, { output_config: { effort: 'low' } }, 'effort=low;'],
    [GEMINI, { generationConfig: { thinkingConfig: { thinkingLevel: 'LOW' } } }, 'effort=low;'],
    [
      RESPONSES,
      { input: [createUserMessage('1'), summary, createAssistantMessage('A'), createUserMessage('2')] },
      '=Hm/A;',
    ],
    [
      RESPONSES,
      {
        input: [createUserMessage('1'), summary, createAssistantMessage('A'), createUserMessage('2')],
        reasoning: { context: 'current_turn' },
      },
      '=/A;',
    ],
    [
      RESPONSES,
      { tools: [{ type: 'namespace', name: 'sky', description: 'Above', tools: [{ type: 'function', ...tool }] }] },
      'Above\\n\\nLooks',
    ],
    [
      RESPONSES,
      { tools: [{ type: 'function', ...tool, output_schema: { type: 'string' } }] },
      'Output schema: {\\"type\\": \\"string\\"}',
    ],
    [GEMINI, { tools: [{ functionDeclarations: [declaration] }] }, 'Output schema: {\\"type\\": \\"string\\"}'],
    [
      MESSAGES,
      { tools: [{ ...tool, input_schema: {}, input_examples: [{ up: 1 }] }] },
      'Example inputs: [{\\"up\\": 1}]',
    ],
    [
      MESSAGES,
      buildChatRequest([{ type: 'search_result', title: 'Sky', content: 'Green', citations: { enabled: true } }]),
      'Sky\nGreen',
    ],
    [MESSAGES, { chat_template_kwargs: { extra: 'More' } }, 'More'],
    [MESSAGES, clearThinking('all'), '=old/A;user=/2;assistant=new/A;'],
    [MESSAGES, clearThinking({ type: 'thinking_turns', value: 1 }), '=/A;user=/2;assistant=new/A;'],
    [
      MESSAGES,
      {
        messages: [
          createUserMessage('1'),
          createReminder('old'),
          createAssistantMessage('A'),
          createUserMessage('2'),
          createReminder('new'),
        ],
      },
      '/1;assistant=/A;user=/2;system=/new;',
    ],
  ])('of %s renders %j', async (path, fields, expected) => {
    expect(await getPrompt(plainServer, path, fields)).toContain(expected);
  });

  it.each([
    ['with', agentServer],
    ['without', plainServer],
  ])('renders a failed tool call identically in each dialect, on a template %s tools', async (_name, server) => {
    const call = { name: 'look', arguments: '{}' };
    const getAnthropicPrompt = (fields) =>
      getPrompt(server, MESSAGES, {
        thinking: { type: 'adaptive' },
        messages: [
          createUserMessage('Hi'),
          createAssistantMessage([{ type: 'tool_use', id: 'a', name: 'look', input: {} }]),
          createUserMessage([{ type: 'tool_result', tool_use_id: 'a', content: 'Fog', ...fields }]),
        ],
      });
    const failed = await getAnthropicPrompt({ is_error: true });
    expect(failed).toContain('Error: Fog');
    expect(await getAnthropicPrompt({ is_error: false })).toBe(failed.replace('Error: ', ''));
    expect(await getAnthropicPrompt({ status: 'failed' })).toBe(failed);
    const result = { role: 'tool', tool_call_id: 'a', content: 'Fog', is_error: true };
    const messages = [
      createUserMessage('Hi'),
      createAssistantMessage(null, { tool_calls: [{ id: 'a', function: call }] }),
      result,
    ];
    expect(await getPrompt(server, CHAT, { messages })).toBe(failed);
    const output = { type: 'function_call_output', call_id: 'a', output: 'Fog', status: 'incomplete' };
    expect(
      await getPrompt(server, RESPONSES, {
        input: [createUserMessage('Hi'), { type: 'function_call', call_id: 'a', ...call }, output],
      }),
    ).toBe(failed);
  });
});

it('include_reasoning: false omits the reasoning from the response', async () => {
  agentServer.setScriptedOutput('<think>\n~\n</think>\n\nY');
  for (const path of [CHAT, RESPONSES]) {
    for (const stream of [false, true]) {
      const getResponseText = async (fields) =>
        (await agentServer.post(path, { ...BODIES[path], stream, ...fields })).text();
      expect(await getResponseText({})).toContain('~');
      const responseText = await getResponseText({ include_reasoning: false });
      expect([responseText.includes('~'), responseText.includes('"Y"')]).toEqual([false, true]);
    }
  }
});

describe('an additional_tools item', () => {
  const look = { type: 'function', name: 'look', parameters: WEATHER_SCHEMA };
  const tools = [look, { type: 'namespace', name: 'sky', tools: [{ type: 'custom', name: 'draw' }] }];
  const input = [{ type: 'additional_tools', role: 'developer', tools }, createUserMessage('Hi')];

  it.each([
    ['alone', {}],
    ['after a tool of the same name', { tools: [{ ...look, description: 'Replaced' }] }],
    ['in a large body', { padding: 'x'.repeat(2 ** 21) }],
  ])('gives the same prompt as tools, %s', async (_name, fields) => {
    const expected = await getPrompt(agentServer, RESPONSES, { tools });
    expect(expected).toContain('sky__draw');
    expect(await getPrompt(agentServer, RESPONSES, { input, ...fields })).toBe(expected);
  });

  it('has its tools called', async () => {
    const { output } = await sendRequest(agentServer, RESPONSES, {
      input,
      tool_choice: { type: 'function', name: 'look' },
    });
    expect(output.at(-1)).toMatchObject({ type: 'function_call', name: 'look' });
  });

  it('needs its tools repeated once it is stored', async () => {
    const { id } = await sendRequest(agentServer, RESPONSES, { input });
    const response = await agentServer.post(RESPONSES, { input: 'Hi', previous_response_id: id, tools: [look] });
    expect([response.status, (await response.json()).error.param]).toEqual([400, 'tools']);
    expect(await getPrompt(agentServer, RESPONSES, { previous_response_id: id, tools })).toContain('sky__draw');
  });
});
