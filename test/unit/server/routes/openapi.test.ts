import { Ajv } from 'ajv';
import { expect, it } from 'vitest';
import { buildChatRequest, startTestServer } from '../../../support/test-server.ts';

const server = await startTestServer();
const { openapi, paths } = await (await server.request('GET', '/openapi.json')).json();

it('lists the routes of every dialect', () => {
  expect(openapi).toBe('3.1.0');
  expect(Object.keys(paths)).toEqual(
    expect.arrayContaining(['/v1/responses/{id}', '/v1/messages', '/v1beta/cachedContents', '/cache/pin']),
  );
});

it('has a request schema that accepts and rejects the same bodies as the server', async () => {
  const { schema } = paths['/v1/chat/completions'].post.requestBody.content['application/json'];
  const isValid = new Ajv({ allowUnionTypes: true }).compile(schema);
  for (const fields of [{ temperature: null }, { temperature: 3 }, { stop: ['a'] }, { tools: [{}] }]) {
    const body = buildChatRequest('Hi', { max_tokens: 1, ...fields });
    expect(isValid(body)).toBe((await server.post('/v1/chat/completions', body)).ok);
  }
});
