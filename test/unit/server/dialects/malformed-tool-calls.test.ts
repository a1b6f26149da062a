import { beforeAll, describe, expect, it } from 'vitest';
import { createUserTurn, SDK_ADAPTERS } from '../../../support/sdk-adapters.ts';
import { AGENT_TEMPLATE, formatToolCall } from '../../../support/test-server.ts';
import { startVendorServer } from '../../../support/vendor-server.ts';

const tools = [
  { name: 'note', parameters: { type: 'object', properties: { text: { type: 'string' } }, required: ['text'] } },
  { name: 'tree', parameters: { $ref: '#/$defs/tree', $defs: { tree: { type: 'object', required: ['id'] } } } },
  { name: 'ping', parameters: { type: 'object', properties: {} } },
];
const addTags = (json) => `<tool_call>\n${json}\n</tool_call>`;
const VALID_CALL = formatToolCall('note', '{"text": "a"}');

let server;
beforeAll(async () => {
  server = await startVendorServer({ scripted: true, chatTemplatePath: AGENT_TEMPLATE });
});

const DIALECTS = ['openai', 'responses', 'anthropic', 'gemini3'];
describe.each(
  DIALECTS.flatMap((name) => [
    [name, false],
    [name, true],
  ]),
)('%s, stream=%s', (dialect, stream) => {
  async function sendChat(output, maxTokens) {
    server.setScriptedOutput(output);
    const response = await SDK_ADAPTERS[dialect](server, { turns: [createUserTurn('Hi')], tools, stream, maxTokens });
    return { ...response, arguments: response.calls.map(({ args }) => args) };
  }
  /** If a dialect sends arguments as a string, the client receives the malformed text unchanged. */
  const getExpectedArguments = (json) => (['openai', 'responses'].includes(dialect) ? [json] : []);

  it.each(['{oops}', '{"text": "a", "more": oops}'])('does not repair the arguments %s', async (json) => {
    const response = await sendChat(formatToolCall('note', json));
    expect(response.arguments).toEqual(getExpectedArguments(json));
    if (dialect === 'anthropic')
      expect(response).toMatchObject({ text: expect.stringContaining(json), finish: 'end_turn' });
    const mixed = await sendChat(`${formatToolCall('note', json)}\n${VALID_CALL}`);
    expect(mixed.arguments).toEqual([...getExpectedArguments(json), { text: 'a' }]);
  });

  it.each(['{', '{"text": "a", "mo'])('does not complete arguments that were truncated after %s', async (json) => {
    const output = `${VALID_CALL}\n${formatToolCall('note', '{"text": "a", "more": 1}')}`;
    const response = await sendChat(output, output.lastIndexOf(json) + json.length);
    expect(response.arguments).toEqual([{ text: 'a' }, ...getExpectedArguments(json)]);
    expect(response.finish).toMatch(/length|max_.*tokens/i);
  });

  it('reports a call without usable arguments as text, unless the tool needs none', async () => {
    for (const json of [
      '{"name": "ping", "args": {"text": "a"}}',
      '{"name": "ping", "text": "a"}',
      '{"name": "ping", "arguments": "oops"}',
      '{"name": "ping", "arguments": ["a"]}',
      '{"name": "note"}',
      '{"name": "tree"}',
      '{"name": "note", "arguments": null}',
      '{"name": "note", "arguments": ""}',
    ]) {
      expect(await sendChat(addTags(json))).toMatchObject({ text: addTags(json), calls: [] });
    }
    expect((await sendChat(addTags('{"name": "ping"}'))).arguments).toEqual([{}]);
  });
});
