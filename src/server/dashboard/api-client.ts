import { EventSourceParserStream } from 'eventsource-parser/stream';

const API_KEY_STORAGE_KEY = 'reprise-api-key';
const TIMEOUT_MS = 15_000;
const NO_RESPONSE = 'No response from the server.';
const CONNECTION_LOST = 'The connection to the server was lost before the reply ended.';

export class HttpError extends Error {
  readonly status: number;

  constructor(status: number, message: string) {
    super(message);
    this.status = status;
  }
}

export const hasApiKey = () => sessionStorage.getItem(API_KEY_STORAGE_KEY) !== null;

/** Reloads the page, so that none of the previous tenant's data remains. */
export function setApiKey(key: string | undefined): void {
  if (key === undefined) sessionStorage.removeItem(API_KEY_STORAGE_KEY);
  else sessionStorage.setItem(API_KEY_STORAGE_KEY, key);
  location.reload();
}

/** `path` is relative, so that the dashboard works behind a proxy that adds a path prefix. */
async function sendRequest(path: string, init: RequestInit): Promise<Response> {
  const headers = new Headers(init.headers);
  if (init.body) headers.set('content-type', 'application/json');
  if (hasApiKey()) headers.set('authorization', `Bearer ${sessionStorage.getItem(API_KEY_STORAGE_KEY)}`);
  const response = await fetch(path, { ...init, headers, cache: 'no-store' }).catch(rethrowAs(NO_RESPONSE));
  if (response.ok) return response;
  const errorBody = await response.json().catch(() => undefined);
  throw new HttpError(response.status, errorBody?.error?.message ?? `The server returned HTTP ${response.status}.`);
}

/** Browsers' own messages, such as "Failed to fetch", must not reach the page. */
const rethrowAs = (message: string) => (cause: unknown) => {
  throw new Error(message, { cause });
};

async function fetchJson<Body>(path: string, init?: RequestInit): Promise<Body> {
  const response = await sendRequest(path, { ...init, signal: AbortSignal.timeout(TIMEOUT_MS) });
  return response.json().catch(rethrowAs("The server's response was incomplete or not JSON."));
}

export const getJson = <Body>(path: string) => fetchJson<Body>(path);

export const postJson = <Body>(path: string, body: object) =>
  fetchJson<Body>(path, { method: 'POST', body: JSON.stringify(body) });

/** Yields the chunks of an OpenAI event stream. Throws unless the stream ends with `[DONE]`. */
export async function* postStream<Chunk>(path: string, body: object, init: RequestInit): AsyncGenerator<Chunk> {
  const response = await sendRequest(path, { ...init, method: 'POST', body: JSON.stringify(body) });
  const reader = response
    .body!.pipeThrough(new TextDecoderStream())
    .pipeThrough(new EventSourceParserStream())
    .getReader();
  for (;;) {
    const { done, value } = await reader.read().catch(rethrowAs(CONNECTION_LOST));
    if (done) throw new Error(CONNECTION_LOST);
    if (value.data === '[DONE]') return;
    const chunk = JSON.parse(value.data);
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
}
