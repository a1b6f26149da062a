import { expect } from 'vitest';
import { startVendorServer } from '../vendor-server.ts';

export async function startExplainServer(options) {
  const server = await startVendorServer({
    ...options,
    limits: { maxModelLength: 8192, pageCount: 8192, ...options?.limits },
  });
  return { ...server, ...createExplainClient(server.url) };
}

/** `explain(body)` sends a request and resolves to its explanation. */
export function createExplainClient(url) {
  async function sendJson(method, path, body, headers) {
    const init = { method, headers: { 'content-type': 'application/json', ...headers }, body: JSON.stringify(body) };
    const response = await fetch(url + path, init);
    const json = await response.json();
    expect(json.error).toBeFalsy();
    return json;
  }
  const get = (path, headers) => sendJson('GET', path, undefined, headers);
  async function explain(body, { path = '/v1/chat/completions', headers } = {}) {
    const { id, responseId } = await sendJson('POST', path, { max_tokens: 1, ...body }, headers);
    return get(`/cache/requests/${id ?? responseId}`, headers);
  }
  return { sendJson, get, explain, reset: () => sendJson('POST', '/reset_prefix_cache', {}) };
}

export const ANTHROPIC = { path: '/v1/messages' };
export const createBreakpointBlock = (text) => ({ type: 'text', text, cache_control: { type: 'ephemeral' } });
export const getWarningKinds = ({ warnings }) => warnings.map(({ kind }) => kind);
