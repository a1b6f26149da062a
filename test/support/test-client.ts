// Separate from test-server.ts, so that a test of a child process need not import the server.
import OpenAI from 'openai';
import { expect } from 'vitest';
import { readMetrics } from '../../bench/support/read-metrics.ts';

/** The official client, and raw HTTP helpers for requests that it cannot send. */
export function createTestClient(url, apiKey = 'unused') {
  const headers = { 'content-type': 'application/json', authorization: `Bearer ${apiKey}` };
  const post = (path, body, signal) =>
    fetch(url + path, { method: 'POST', headers, body: JSON.stringify(body), signal });
  return {
    client: new OpenAI({ baseURL: `${url}/v1`, apiKey, maxRetries: 0 }),
    post,
    request: (method, path) => fetch(url + path, { method, headers }),
    async postJson(path, body) {
      const response = await post(path, body);
      expect(response.status).toBe(200);
      return response.json();
    },
    readMetrics: () => readMetrics(url, apiKey),
  };
}
