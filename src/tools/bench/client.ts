import { finished } from 'node:stream/promises';
import { createParser } from 'eventsource-parser';
import { Agent, request } from 'undici';
import { SetupError } from '../../common/errors.ts';
import { sanitizeForTerminal } from '../../common/format.ts';
import { parseServerAddress } from '../../common/server-address.ts';

export interface Endpoint {
  /** The server's base URL, with or without `/v1`. */
  readonly url: string;
  readonly name?: string;
  /** Defaults to the first model that the server lists. */
  readonly model?: string;
  readonly apiKey?: string;
}

export interface ChatMessage {
  readonly role: 'system' | 'user' | 'assistant';
  readonly content: string;
}

export type Prompt = { readonly prompt: string | readonly number[] } | { readonly messages: readonly ChatMessage[] };

export interface SamplingFields {
  readonly temperature: number;
  readonly top_p?: number;
  readonly presence_penalty?: number;
  readonly frequency_penalty?: number;
  readonly response_format?: object;
  readonly ignore_eos?: boolean;
}

export interface TimedCompletion {
  readonly text: string;
  /** From sending the request to the first generated text, or to `finish_reason` if no chunk had text. */
  readonly ttftMs: number;
  /** From sending the request to the chunk with `finish_reason`. */
  readonly latencyMs: number;
  /** The maximum interval between two consecutive text chunks. */
  readonly maxGapMs: number;
  /** `usage.completion_tokens`, or the number of text chunks if the server reports no usage. */
  readonly outputTokens: number;
  readonly promptTokens?: number;
  readonly cachedTokens?: number;
}

interface CompletionChunk {
  error?: unknown;
  choices?: {
    text?: string;
    delta?: { content?: string; reasoning?: string; reasoning_content?: string };
    finish_reason?: string | null;
  }[];
  usage?: { prompt_tokens?: number; completion_tokens?: number; prompt_tokens_details?: { cached_tokens?: number } };
}

/** Reprise's counter and vLLM's, with any labels. */
const ACCEPTED_DRAFT_SERIES =
  /^(?:reprise_accepted_draft_tokens|vllm:spec_decode_num_accepted_tokens)_total(?:\{.*\})? (\S+)$/gm;
const METRICS_TIMEOUT_MS = 5000;

const toOptionalNumber = (value: unknown) => (typeof value === 'number' ? value : undefined);

/** Times streamed completions from one OpenAI-compatible server. Failures are `SetupError`s that name the server. */
export class StreamingClient {
  readonly timeoutMs: number;
  readonly name: string;
  /** Ends in `/v1` and contains no credentials. */
  readonly baseUrl: string;
  readonly headers: Record<string, string>;
  model: string | undefined;
  readonly #agent: Agent;

  constructor(endpoint: Endpoint, timeoutMs = 600_000) {
    this.timeoutMs = timeoutMs;
    const { host, base } = parseServerAddress(endpoint.url);
    this.name = endpoint.name ?? host;
    this.baseUrl = `${base}/v1`;
    this.headers = endpoint.apiKey ? { authorization: `Bearer ${endpoint.apiKey}` } : {};
    this.model = endpoint.model;
    // No keep-alive: llama-server closes the connection after a stream, and reusing it would race with the close.
    this.#agent = new Agent({ pipelining: 0, headersTimeout: timeoutMs, bodyTimeout: timeoutMs });
  }

  /** Returns `model`. If it is unset, takes the first entry of `/v1/models`. */
  async resolveModel(): Promise<string> {
    this.model ??= await this.#withErrorContext('/models', async () => {
      const modelList = (await (await this.#sendRequest('/models')).json()) as { data?: { id?: unknown }[] } | null;
      const id = modelList?.data?.[0]?.id;
      if (typeof id !== 'string') throw new Error('the model list is empty. Set --model or --peer-model.');
      return id;
    });
    return this.model;
  }

  /** Streams one greedy completion of `outputTokens` tokens. `fields` overrides fields of the request body. */
  async complete(prompt: Prompt, outputTokens: number, fields: object = {}): Promise<TimedCompletion> {
    const path = 'messages' in prompt ? '/chat/completions' : '/completions';
    const json = JSON.stringify({
      model: this.model,
      ...prompt,
      max_tokens: outputTokens,
      temperature: 0,
      ignore_eos: true,
      stream: true,
      stream_options: { include_usage: true },
      ...fields,
    });
    return this.#withErrorContext(path, async () => {
      const timer = new CompletionTimer();
      const body = await this.#sendRequest(path, json);
      const parser = createParser({ onEvent: ({ data }) => timer.recordEvent(data) });
      const decoder = new TextDecoder();
      body.on('data', (bytes: Buffer) => {
        try {
          parser.feed(decoder.decode(bytes, { stream: true }));
        } catch (error) {
          body.destroy(error as Error);
        }
      });
      await finished(body).catch((error: Error) => {
        throw Object.assign(error, { message: `the stream failed: ${error.message}` });
      });
      return timer.getResult();
    });
  }

  /** The draft tokens that the server has accepted since it started. Undefined unless its `/metrics` counts them. */
  async readAcceptedDraftCount(): Promise<number | undefined> {
    const options = { dispatcher: this.#agent, headers: this.headers, signal: AbortSignal.timeout(METRICS_TIMEOUT_MS) };
    const text = await request(new URL('metrics', this.baseUrl), options)
      .then(({ body }) => body.text())
      .catch(() => '');
    const counts = Array.from(text.matchAll(ACCEPTED_DRAFT_SERIES), ([, count]) => Number(count));
    return counts.length > 0 ? counts.reduce((a, b) => a + b) : undefined;
  }

  /** Also aborts in-flight requests. */
  close(): Promise<void> {
    return this.#agent.destroy();
  }

  async #sendRequest(path: string, json?: string) {
    const { statusCode, body } = await request(this.baseUrl + path, {
      dispatcher: this.#agent,
      method: json ? 'POST' : 'GET',
      headers: { ...this.headers, 'content-type': 'application/json' },
      body: json,
    });
    if (statusCode !== 200) throw new Error(`rejected with HTTP ${statusCode}: ${await body.text()}`);
    return body;
  }

  async #withErrorContext<T>(path: string, operation: () => Promise<T>): Promise<T> {
    try {
      return await operation();
    } catch (error) {
      const { code, message } = error as NodeJS.ErrnoException;
      let reason = message || String(code);
      if (code === 'ECONNREFUSED') reason = 'connection refused. Is the server running?';
      if (/^UND_ERR_(HEADERS|BODY)_TIMEOUT$/.test(code ?? '')) reason = `timed out after ${this.timeoutMs / 1000} s`;
      throw new SetupError(`${this.name} (${this.baseUrl}${path}): ${sanitizeForTerminal(reason)}`, { cause: error });
    }
  }
}

/** Timestamps the events of one streamed completion, relative to its own construction. */
class CompletionTimer {
  readonly #sentAtMs = performance.now();
  readonly #textTimesMs: number[] = [];
  #finishMs: number | undefined;
  #text = '';
  #usage: CompletionChunk['usage'];

  recordEvent(data: string): void {
    if (data === '[DONE]') return;
    const elapsedMs = performance.now() - this.#sentAtMs;
    const chunk: CompletionChunk = JSON.parse(data);
    if (chunk.error) throw new Error(`the server reported ${JSON.stringify(chunk.error)}`);
    this.#usage = chunk.usage ?? this.#usage;
    const choice = chunk.choices?.[0];
    const text = choice?.text ?? choice?.delta?.content ?? '';
    // A role or keep-alive chunk can be sent before the first forward pass, so only text counts.
    if (text || choice?.delta?.reasoning || choice?.delta?.reasoning_content) this.#textTimesMs.push(elapsedMs);
    this.#text += text;
    if (choice?.finish_reason) this.#finishMs = elapsedMs;
  }

  getResult(): TimedCompletion {
    if (this.#finishMs === undefined) throw new Error('the response was not an event stream with a finish_reason');
    const timesMs = this.#textTimesMs;
    return {
      text: this.#text,
      ttftMs: timesMs[0] ?? this.#finishMs,
      latencyMs: this.#finishMs,
      maxGapMs: timesMs.reduce((maxGapMs, timeMs, i) => Math.max(maxGapMs, timeMs - (timesMs[i - 1] ?? timeMs)), 0),
      outputTokens: toOptionalNumber(this.#usage?.completion_tokens) ?? timesMs.length,
      promptTokens: toOptionalNumber(this.#usage?.prompt_tokens),
      cachedTokens: toOptionalNumber(this.#usage?.prompt_tokens_details?.cached_tokens),
    };
  }
}
