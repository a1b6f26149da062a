import { renameSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { LIMITS } from '../../../../src/generation/limits.ts';
import { startAgentServer } from '../../../support/server/agent-server.ts';
import { collectChunks, MINUTE_MS } from '../../../support/test-server.ts';
import { createTempDirectory } from '../../../support/tiny-models.ts';

const server = await startAgentServer();
const NOT_FOUND = { status: 400, code: 'previous_response_not_found', param: 'previous_response_id' };
server.setScriptedOutput('Yes');

describe.each(server.openAiClients)('a stored response through openai %i', (_, { responses }) => {
  it('is continued without its instructions, even after a cache reset and the deletion of its parent', async () => {
    const first = await responses.create({ input: 'One', instructions: 'Rules' });
    const second = await responses.stream({ input: 'Two', previous_response_id: first.id }).finalResponse();
    await responses.delete(first.id);
    await server.postJson('/reset_prefix_cache');
    await responses.create({ input: 'Three', previous_response_id: second.id });
    expect(server.getLastPrompt()).toMatch(/^\S+user\nOne.*Yes.*Two.*Yes.*Three/s);
  });

  it('is fetched and listed in pages until it is deleted', async () => {
    const created = await responses.create({ input: ['a', 'b', 'c'].map((content) => ({ role: 'user', content })) });
    expect(await responses.retrieve(created.id)).toEqual(created);
    const listTexts = async (query) =>
      (await collectChunks(responses.inputItems.list(created.id, query))).map(({ content }) => content[0].text);
    expect(await listTexts({ limit: 2 })).toEqual(['c', 'b', 'a']);
    expect(await listTexts({ limit: 1, order: 'asc' })).toEqual(['a', 'b', 'c']);
    await responses.delete(created.id);
    await expect(responses.retrieve(created.id)).rejects.toMatchObject({ status: 404 });
    await expect(responses.delete(created.id)).rejects.toMatchObject({ status: 404 });
  });

  it('is not found with store false, or after 30 days', async () => {
    const continueResponse = ({ id }) => responses.create({ input: 'More', previous_response_id: id });
    await expect(continueResponse(await responses.create({ input: 'Hi', store: false }))).rejects.toMatchObject(
      NOT_FOUND,
    );
    const stored = await responses.create({ input: 'Hi' });
    server.advanceClock(30 * 24 * 60 * MINUTE_MS - 1000);
    expect((await continueResponse(stored)).status).toBe('completed');
    server.advanceClock(1000);
    await expect(continueResponse(stored)).rejects.toMatchObject(NOT_FOUND);
  });

  it('has items that item_reference can refer to', async () => {
    const { output } = await responses.create({ input: 'One' });
    const createWithReference = (id) =>
      responses.create({
        input: [
          { type: 'item_reference', id },
          { role: 'user', content: 'Two' },
        ],
      });
    await createWithReference(output[0].id);
    expect(server.getLastPrompt()).toMatch(/Yes.*Two/s);
    await expect(createWithReference('msg_none')).rejects.toMatchObject({ status: 404, param: 'input[0].id' });
  });
});

describe('a request that refers to stored items', () => {
  const { responses } = server.openAiClients[1][1];
  /** A hosted tool call is omitted from the prompt, so the context window does not bound its size. */
  async function storeHostedCall(fields) {
    const { id } = await responses.create({
      input: [
        { type: 'web_search_call', ...fields },
        { role: 'user', content: 'Hi' },
      ],
    });
    return { id, item: (await responses.inputItems.list(id, { order: 'asc' })).data[0] };
  }

  it.each(['/v1/responses', '/v1/responses/input_tokens'])('is rejected by %s if they are too large', async (path) => {
    const { id, item } = await storeHostedCall({ result: 'x'.repeat(LIMITS.expandedBytes / 100) });
    const input = Array(99).fill({ type: 'item_reference', id: item.id });
    await server.postJson(path, { input: [...input, { role: 'user', content: 'Hi' }], store: false });
    const result = await server.post(path, { input, previous_response_id: id });
    expect([result.status, (await result.json()).error]).toMatchObject([
      400,
      { code: 'context_length_exceeded', param: 'input', message: expect.stringContaining(`${LIMITS.expandedBytes}`) },
    ]);
  });

  it('gets an item with too many elements to parse on the event loop', async () => {
    const results = Array.from({ length: 20_000 }, (_, index) => ({ index }));
    const { item } = await storeHostedCall({ results });
    expect(JSON.stringify(item.results) === JSON.stringify(results)).toBe(true);
  });

  it.each(['in_ID_i2', 'in_ID_0', 'msg_ID_1', 'msg_ID_i0', 'msg_ID'])('gets 404 for the id %s', async (pattern) => {
    const { id } = await responses.create({ input: 'Hi' });
    const input = [{ type: 'item_reference', id: pattern.replace('ID', id.slice('resp_'.length)) }];
    await expect(responses.create({ input })).rejects.toMatchObject({ status: 404, param: 'input[0].id' });
  });
});

it("rejects a namespace whose name would multiply the body's size", async () => {
  const name = 'n'.repeat(LIMITS.namespaceCharacters + 1);
  const tools = [{ type: 'namespace', name, tools: [{ type: 'function', name: 'f' }] }];
  const result = await server.post('/v1/responses', { input: 'Hi', tools });
  expect([result.status, (await result.json()).error.param]).toEqual([400, 'tools[0].name']);
});

it('fails a create or delete whose disk write fails, and leaves the stored responses unchanged', async () => {
  const dataDirectory = createTempDirectory();
  const persistentServer = await startAgentServer({ dataDirectory });
  persistentServer.setScriptedOutput('Yes');
  const { responses } = persistentServer.openAiClients[1][1];
  const stored = await responses.create({ input: 'One' });
  const directory = join(dataDirectory, 'records', 'responses');
  renameSync(directory, `${directory}-moved`);
  writeFileSync(directory, '');
  const failure = { status: 500, code: 'storage_failed' };
  await expect(responses.create({ input: 'Two' })).rejects.toMatchObject(failure);
  await expect(responses.delete(stored.id)).rejects.toMatchObject(failure);
  const events = await collectChunks(await responses.create({ input: 'Two', stream: true }));
  const terminalEvents = events.filter(({ response }) => response && response.status !== 'in_progress');
  expect(terminalEvents).toMatchObject([{ type: 'response.failed', response: { error: { code: 'server_error' } } }]);
  await expect(responses.retrieve(terminalEvents[0].response.id)).rejects.toMatchObject({ status: 404 });
  expect(await responses.retrieve(stored.id)).toEqual(stored);
  rmSync(directory);
  renameSync(`${directory}-moved`, directory);
  await responses.delete(stored.id);
});

it.each([false, true])('keeps a long list of logprobs, also in a continuation, with stream %s', async (stream) => {
  const { responses } = server.openAiClients[1][1];
  const settings = { input: 'Hi', ignore_eos: true, max_output_tokens: 40, top_logprobs: 2, stream };
  server.setScriptedOutput('a'.repeat(40));
  const result = await responses.create({ ...settings, include: ['message.output_text.logprobs'] });
  const { id, output } = stream ? (await collectChunks(result)).at(-1).response : result;
  expect(output[0].content[0].logprobs).toHaveLength(40);
  expect((await responses.retrieve(id)).output).toEqual(output);
  const next = await responses.create({ previous_response_id: id, input: 'More' });
  expect((await responses.inputItems.list(next.id)).data[1]).toEqual(output[0]);
});
