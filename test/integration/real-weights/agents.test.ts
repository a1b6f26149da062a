import { Ajv2020 } from 'ajv/dist/2020.js';
import { beforeAll, describe, expect, it } from 'vitest';
import { createUserTurn, SDK_ADAPTERS } from '../../support/sdk-adapters.ts';
import { runServe } from '../../support/serve-process.ts';
import { buildChatRequest } from '../../support/test-server.ts';
import { createSdkClients } from '../../support/vendor-server.ts';

const createObjectSchema = (properties) => ({
  type: 'object',
  properties,
  required: Object.keys(properties),
  additionalProperties: false,
});
const CITY_SCHEMA = createObjectSchema({ city: { type: 'string' } });
const PERSON_SCHEMA = createObjectSchema({
  name: { type: 'string' },
  age: { type: 'integer', minimum: 0, maximum: 130 },
});
const WEATHER_TOOL = { name: 'get_weather', description: 'Get the current weather in a city' };
const QUESTION = 'What is the weather in Paris?';

let clients;
beforeAll(async () => {
  clients = createSdkClients((await runServe(['--port', '0']).waitUntilReady()).url);
});

describe('the default model, whose chat template has no tool support', () => {
  it('makes a required tool call through OpenAI, and reuses its KV in the next turn', async () => {
    const tools = [{ type: 'function', function: { ...WEATHER_TOOL, parameters: CITY_SCHEMA } }];
    const request = buildChatRequest(QUESTION, { tools, temperature: 0, max_tokens: 100 });
    const forced = { ...request, tool_choice: 'required', stream_options: { include_usage: true } };
    const { choices, usage } = await clients.openai.chat.completions.stream(forced).finalChatCompletion();
    const [call] = choices[0].message.tool_calls;
    expect([choices[0].finish_reason, JSON.parse(call.function.arguments)]).toEqual(['tool_calls', { city: 'Paris' }]);

    request.messages.push(choices[0].message, { role: 'tool', tool_call_id: call.id, content: 'Sunny, 21 degrees' });
    const next = await clients.openai.chat.completions.create({ ...request, tool_choice: 'none', max_tokens: 20 });
    expect(next.choices[0].message.tool_calls).toBeUndefined();
    expect(next.usage.prompt_tokens_details.cached_tokens).toBeGreaterThanOrEqual(usage.prompt_tokens);
  });

  describe.each(Object.keys(SDK_ADAPTERS))('through %s', (name) => {
    it('calls the named tool', async () => {
      const chat = {
        turns: [createUserTurn(QUESTION)],
        tools: [{ ...WEATHER_TOOL, parameters: CITY_SCHEMA }],
        forcedTool: WEATHER_TOOL.name,
      };
      const { calls } = await SDK_ADAPTERS[name](clients, { ...chat, stream: true });
      expect(calls).toMatchObject([{ name: WEATHER_TOOL.name, args: { city: 'Paris' } }]);
    });

    it('generates JSON that matches a schema', async () => {
      const turns = [createUserTurn('Alice is 31 years old. Give her name and age as JSON.')];
      const { text } = await SDK_ADAPTERS[name](clients, { turns, schema: PERSON_SCHEMA });
      expect(JSON.parse(text)).toEqual({ name: 'Alice', age: 31 });
    });
  });

  it('generates an object in JSON mode', async () => {
    const fields = { response_format: { type: 'json_object' }, temperature: 0, max_tokens: 100 };
    const request = buildChatRequest('Alice is 31 years old. Give her name and age as JSON.', fields);
    const { choices } = await clients.openai.chat.completions.create(request);
    expect(JSON.parse(choices[0].message.content)).toMatchObject({ name: 'Alice' });
  });

  it('constrains sampled choices to a schema', async () => {
    const score = { type: 'number', exclusiveMinimum: 0, maximum: 1 };
    const schema = createObjectSchema({
      mood: { enum: ['glad', 'sad'] },
      word: { type: 'string', maxLength: 12 },
      score,
    });
    const response_format = { type: 'json_schema', json_schema: { name: 'feeling', schema } };
    const request = buildChatRequest('Write a poem.', {
      response_format,
      n: 4,
      seed: 1,
      temperature: 1.5,
      max_tokens: 100,
    });
    const { choices } = await clients.openai.chat.completions.create(request);
    const validate = new Ajv2020().compile(schema);
    expect(choices.map(({ message }) => validate(JSON.parse(message.content)))).toEqual([true, true, true, true]);
  });
});
