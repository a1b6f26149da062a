import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { createUserTurn, SDK_ADAPTERS } from '../../../support/sdk-adapters.ts';
import { selectSweep } from '../../../support/sweep.ts';
import { buildChatRequest } from '../../../support/test-server.ts';
import { writeTinyCheckpoint } from '../../../support/tiny-models.ts';
import { getSyntaxTemplatePath } from '../../../support/tokenizer/syntaxes.ts';
import { startVendorServer } from '../../../support/vendor-server.ts';

const FIRST_UNUSED_TOKEN = 259;
const SDK_NAMES = ['openai', 'responses', 'anthropic', 'gemini3'];
const TOOL = {
  name: 'f',
  parameters: {
    type: 'object',
    properties: { count: { type: 'integer' }, text: { type: 'string' } },
    required: ['count'],
  },
};
const CHAT_TOOLS = [{ type: 'function', function: TOOL }];
const ARGUMENTS = [{ count: 1, text: '12' }, { count: 2 }];
const JSON_CALLS = [
  '{"name": "f", "arguments": {"count": 1, "text": "12"}}',
  '{"name": "f", "arguments": {"count": 2}}',
];

const SYNTAXES = {
  tagged: {
    specialTokens: '<think> </think> <tool_call> </tool_call>',
    reasoning: 'Hm\n</think>\n\n',
    calls:
      '<tool_call>\n<function=f>\n<parameter=count>\n1\n</parameter>\n<parameter=text>\n12\n</parameter>\n</function>\n</tool_call>\n' +
      '<tool_call>\n<function=f>\n<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>',
    endToken: '<|im_end|>',
  },
  delimited: {
    specialTokens:
      '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>',
    reasoning: '<|channel>thought\nHm\n<channel|>',
    calls: '<|tool_call>call:f{count:1,text:<|"|>12<|"|>}<tool_call|><|tool_call>call:f{count:2}<tool_call|>',
    endToken: '<|tool_response>',
  },
  messages: {
    specialTokens: '<|start|> <|message|> <|eom|> <|eot|>',
    reasoning: ' to=self<|message|>Hm<|eom|><|start|>assistant',
    calls:
      ' to=f<|message|><atem:function_calls>\n<atem:invoke name="f">\n<atem:parameter name="count">1</atem:parameter>\n' +
      '<atem:parameter name="text">12</atem:parameter>\n</atem:invoke>\n</atem:function_calls><|eom|><|start|>assistant' +
      ' to=f<|message|><atem:function_calls>\n<atem:invoke name="f">\n<atem:parameter name="count">2</atem:parameter>\n' +
      '</atem:invoke>\n</atem:function_calls>',
    contentStart: ' to=user<|message|>',
    endToken: '<|eot|>',
  },
  channels: {
    specialTokens: '<|start|> <|message|> <|end|> <|channel|> <|constrain|> <|call|> <|return|>',
    reasoning: '<|channel|>analysis<|message|>Hm<|end|><|start|>assistant',
    calls: ' to=functions.f<|channel|>commentary json<|message|>{"count": 1, "text": "12"}',
    expectedArguments: ARGUMENTS.slice(0, 1),
    contentStart: '<|channel|>final<|message|>',
    endToken: '<|call|>',
  },
  'content-tags': {
    specialTokens: '<think> </think> <tool_call> </tool_call>',
    reasoning: '<think>\nHm\n</think>\n\n',
    calls: JSON_CALLS.map((call) => `<tool_call>\n${call}\n</tool_call>`).join('\n'),
    endToken: '<|im_end|>',
  },
  'content-list': {
    specialTokens: '<|tool_call|>',
    calls: `<|tool_call|>[${JSON_CALLS.join(', ')}]`,
    endToken: '<|im_end|>',
  },
  'system-tools': {
    specialTokens: '<|system|> <|user|> <|assistant|> <|end|> <|tool|> <|/tool|> <|tool_call|> <|/tool_call|>',
    calls: `<|tool_call|>[${JSON_CALLS.join(', ')}]<|/tool_call|>`,
    endToken: '<|end|>',
  },
};

/** A scripted server whose vocabulary has the markers of one syntax as special tokens. */
async function startSyntaxServer(name) {
  const model = writeTinyCheckpoint('llama');
  const path = join(model, 'tokenizer.json');
  const tokenizer = JSON.parse(readFileSync(path, 'utf8'));
  const addedTokens = SYNTAXES[name].specialTokens
    .split(' ')
    .map((content, index) => ({ id: FIRST_UNUSED_TOKEN + index, content, special: true }));
  writeFileSync(path, JSON.stringify({ ...tokenizer, added_tokens: [...tokenizer.added_tokens, ...addedTokens] }));
  const limits = { maxModelLength: 2048, pageCount: 1024 };
  const server = await startVendorServer({
    scripted: true,
    model,
    chatTemplatePath: getSyntaxTemplatePath(name),
    limits,
  });
  const encodeText = async (text) => [
    ...(await server.model.tokenize({ kind: 'text', text, addSpecialTokens: false })),
  ];
  return { ...server, encodeText, setOutput: async (text) => server.setScriptedOutput(await encodeText(text)) };
}

const servers = {};
for (const name of Object.keys(SYNTAXES)) servers[name] = await startSyntaxServer(name);

describe.each(Object.entries(SYNTAXES))('a model with the %s syntax', (name, syntax) => {
  const { reasoning = '', calls, contentStart = '', endToken, expectedArguments = ARGUMENTS } = syntax;
  const server = servers[name];
  const sdkNames = selectSweep([SDK_NAMES[Object.keys(SYNTAXES).indexOf(name) % SDK_NAMES.length]], SDK_NAMES);
  const createChat = (fields) =>
    server.client.chat.completions.create(buildChatRequest('Go', { temperature: 0, ...fields }));

  it.each(sdkNames)('streams calls to %s, and reuses them from the history', async (sdk) => {
    await server.setOutput(`${calls}${endToken}ignored`);
    const chat = { turns: [createUserTurn(`Go, ${sdk}`)], tools: [TOOL], maxTokens: 600, stream: true };
    const first = await SDK_ADAPTERS[sdk](server, chat);
    expect(first).toMatchObject({ text: '', calls: expectedArguments.map((args) => ({ name: 'f', args })) });
    const results = first.calls.map((call) => ({ role: 'tool', text: 'Done', call }));
    const turns = [...chat.turns, { role: 'assistant', text: '', calls: first.calls }, ...results];
    const second = await SDK_ADAPTERS[sdk](server, { ...chat, turns, maxTokens: 16, stream: false });
    expect(second.cachedTokens).toBeGreaterThanOrEqual(first.promptTokens + first.outputTokens - 1);
  });

  it('enforces required calls after the reasoning, and reuses both from the history', async () => {
    await server.setOutput(reasoning + calls + endToken);
    const { choices, usage } = await createChat({ tools: CHAT_TOOLS, tool_choice: 'required' });
    const { message } = choices[0];
    expect(message.reasoning_content).toBe(reasoning ? 'Hm' : undefined);
    expect(message.tool_calls.map((call) => JSON.parse(call.function.arguments))).toEqual(expectedArguments);
    const results = message.tool_calls.map(({ id }) => ({ role: 'tool', tool_call_id: id, content: 'Done' }));
    const messages = [{ role: 'user', content: 'Go' }, message, ...results];
    const next = await createChat({ tools: CHAT_TOOLS, messages, max_tokens: 1 });
    expect(next.usage.prompt_tokens_details.cached_tokens).toBeGreaterThanOrEqual(usage.total_tokens - 1);
  });

  it('generates JSON after the reasoning', async () => {
    await server.setOutput(`${reasoning}${contentStart}{"count": 1}`);
    const { choices } = await createChat({
      response_format: { type: 'json_schema', json_schema: { name: 'n', schema: TOOL.parameters } },
    });
    expect(choices[0].message.content).toBe('{"count": 1}');
  });

  it('matches a regex after the reasoning, and keeps its whitespace and markers', async () => {
    const content = `\n a${calls.match(/<.*?>/)[0]} `;
    await server.setOutput(`${reasoning}${name === 'delimited' ? '\n\n' : contentStart}${content}`);
    const { choices } = await createChat({ structured_outputs: { regex: RegExp.escape(content) } });
    expect(choices[0]).toMatchObject({ message: { content }, finish_reason: 'stop' });
    expect(choices[0].message.reasoning_content).toBe(reasoning ? 'Hm' : undefined);
  });

  it('accepts a truncated call in the history, and encodes markers from the client as text', async () => {
    const specialTokenIds = new Set(await server.encodeText(syntax.specialTokens.replaceAll(' ', '')));
    async function listSpecialTokens(text) {
      const call = { id: 'a', type: 'function', function: { name: 'f', arguments: '{"text": "Cut' } };
      const messages = [
        { role: 'user', content: text },
        { role: 'assistant', tool_calls: [call] },
        { role: 'tool', tool_call_id: 'a', content: text },
      ];
      await createChat({
        messages,
        tools: [{ type: 'function', function: { name: 'f', description: text } }],
        max_tokens: 1,
      });
      return server.submitted.at(-1).promptTokenIds.filter((token) => specialTokenIds.has(token));
    }
    expect(await listSpecialTokens(syntax.specialTokens)).toEqual(await listSpecialTokens('Text'));
    expect(server.getLastPrompt()).toContain('Cut');
  });
});

describe("a request's reasoning fields set the template's own variables", () => {
  const SENDERS = {
    chat: (server, fields) =>
      server.postJson('/v1/chat/completions', buildChatRequest('Go', { max_tokens: 1, ...fields })),
    responses: (server, fields) =>
      server.postJson('/v1/responses', { model: 'any', input: 'Go', max_output_tokens: 16, ...fields }),
    anthropic: (server, fields) =>
      server.postJson('/v1/messages', buildChatRequest('Go', { max_tokens: 1, ...fields })),
    gemini: (server, thinkingConfig) =>
      server.postJson('/v1beta/models/any:generateContent', {
        contents: [{ parts: [{ text: 'Go' }] }],
        generationConfig: { maxOutputTokens: 1, thinkingConfig },
      }),
  };

  it.each([
    ['tagged', 'chat', { reasoning_effort: 'high' }, 'Effort: xhigh'],
    ['tagged', 'responses', { reasoning: { effort: 'medium' } }, 'Effort: medium'],
    ['tagged', 'anthropic', { thinking: { type: 'adaptive' }, output_config: { effort: 'max' } }, 'Effort: xhigh'],
    ['tagged', 'gemini', { thinkingLevel: 'LOW' }, 'Effort: low'],
    ['delimited', 'anthropic', { thinking: { type: 'adaptive' } }, '<|think|>'],
    ['messages', 'chat', {}, 'Strength: high'],
    ['messages', 'responses', { reasoning: { effort: 'medium' } }, 'Strength: medium'],
    ['messages', 'gemini', { thinkingBudget: 0 }, 'Strength: low'],
    [
      'messages',
      'chat',
      { reasoning_effort: 'low', chat_template_kwargs: { reasoning_strength: 'xhigh' } },
      'Strength: xhigh',
    ],
    ['channels', 'chat', { reasoning_effort: 'xhigh' }, 'Effort: high'],
    ['channels', 'anthropic', {}, 'Effort: low'],
    ['content-list', 'chat', { reasoning_effort: 'low' }, 'Use <think>'],
  ])('for the %s syntax, through %s, with %j', async (name, dialect, fields, expected) => {
    await SENDERS[dialect](servers[name], fields);
    expect(servers[name].getLastPrompt()).toContain(expected);
  });
});

it('continues an assistant message inside its message to the user', async () => {
  const server = servers.messages;
  await server.setOutput(' 1}');
  const turns = [createUserTurn('Go'), { role: 'assistant', text: '{"count":' }];
  expect(await SDK_ADAPTERS.anthropic(server, { turns })).toMatchObject({ text: ' 1}' });
});

describe('a model with channels', () => {
  const server = servers.channels;
  const { reasoning, contentStart } = SYNTAXES.channels;

  it.each(SDK_NAMES)('gives %s a preamble, a call and an answer', async (sdk) => {
    const preamble = '<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant';
    const call = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"count":2}<|call|>';
    await server.setOutput(reasoning + preamble + call);
    const chat = { turns: [createUserTurn('Go')], tools: [TOOL], maxTokens: 600, stream: true };
    expect(await SDK_ADAPTERS[sdk](server, chat)).toMatchObject({
      text: 'Wait.',
      calls: [{ name: 'f', args: { count: 2 } }],
    });
    await server.setOutput(`${reasoning}${contentStart}Two.<|return|>ignored`);
    expect(await SDK_ADAPTERS[sdk](server, chat)).toMatchObject({ text: 'Two.', calls: [] });
  });

  it('renders a non-string default of an enum or a oneOf as JSON', async () => {
    const properties = {
      level: { enum: [1, 2], default: 2 },
      unit: { enum: ['m', null], default: null },
      range: { oneOf: [{ type: 'array' }, { type: 'string' }], default: [0, 1] },
      mode: { enum: ['fast'], default: 'fast' },
      count: { type: 'integer', default: 3 },
    };
    const tools = [{ type: 'function', function: { name: 'f', parameters: { type: 'object', properties } } }];
    await server.client.chat.completions.create(buildChatRequest('Go', { tools, max_tokens: 1 }));
    expect(server.getLastPrompt()).toContain(' level=2 unit=null range=[0, 1] mode=fast count=3');
  });

  it('renders reasoning with text before parallel calls, and pairs each result with its call', async () => {
    const calls = ['a', 'b', 'c'].map((id) => ({ id, type: 'function', function: { name: id, arguments: '{}' } }));
    const messages = [
      { role: 'user', content: 'Go' },
      { role: 'assistant', content: 'Wait.', reasoning_content: 'Hm', tool_calls: calls },
      ...['c', 'a', 'b'].map((id) => ({ role: 'tool', tool_call_id: id, content: `result.${id}` })),
    ];
    await server.client.chat.completions.create(buildChatRequest('Go', { messages, tools: CHAT_TOOLS, max_tokens: 1 }));
    expect(
      server
        .getLastPrompt()
        .match(/Hm\nWait|(?:functions|result)\.\w/g)
        .join(' '),
    ).toBe('Hm\nWait functions.c result.c functions.a result.a functions.b result.b');
  });
});

it('types arguments by a schema that is too large to parse on the event loop', async () => {
  const server = servers.tagged;
  await server.setOutput(SYNTAXES.tagged.calls);
  const parameters = new String(JSON.stringify(TOOL.parameters).replace('{', '{'.padEnd(2 ** 17)));
  const chat = {
    messages: [{ role: 'user', content: 'Go' }],
    tools: [{ name: 'f', parameters }],
    generationPromptMode: 'add',
    thinking: false,
  };
  const generation = await server.model.generate({ prompts: [{ kind: 'chat', chat }], maxTokens: 600 });
  let json = '';
  for await (const event of generation.events) json += event.json ?? '';
  expect(json).toBe('{"count": 1, "text": "12"}{"count": 2}');
});
