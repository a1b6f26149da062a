import { beforeAll, expect, it } from 'vitest';
import { loadLetterEmbedder } from '../../../support/server/route-requests.ts';
import { startTestServer } from '../../../support/test-server.ts';

let server;
beforeAll(async () => {
  server = await startTestServer({ embeddings: true, loadEmbedder: loadLetterEmbedder });
});

it('gives the official client the same vectors in base64 as in floats', async () => {
  const body = { model: 'any', input: ['a', 'b b'] };
  const decoded = await server.client.embeddings.create(body);
  expect(decoded).toEqual(await server.postJson('/v1/embeddings', body));
  expect(decoded.data.map(({ index, embedding }) => [index, embedding.indexOf(1)])).toEqual([
    [0, 97],
    [1, 98],
  ]);
  expect(decoded.usage).toEqual({ prompt_tokens: 3, total_tokens: 3 });
});

it.each([
  [{ input: '' }, 'input'],
  [{ input: [] }, 'input'],
  [{ input: [[1, 2]] }, 'input[0]'],
  [{ input: ['a', 'a '.repeat(600)] }, 'input[1]'],
  [{ input: 'a', dimensions: 256 }, 'dimensions'],
])('names the invalid field, case %#', async (body, param) => {
  await expect(server.client.embeddings.create(body)).rejects.toMatchObject({ status: 400, param });
});

it('names the flag that enables embeddings', async () => {
  const { client } = await startTestServer();
  await expect(client.embeddings.create({ input: 'a' })).rejects.toThrow(/404 .*--embeddings/);
});
