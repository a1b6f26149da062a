// The soak test's clients: conversations in every dialect, with normal and faulty client behavior.
import { setTimeout as sleep } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import { createSeededFractions, createSeededText } from '../../src/tools/bench/seeded-random.ts';
import {
  type ChatOutput,
  type ChatRequest,
  DIALECT_NAMES,
  type DialectName,
  type PostOptions,
  parseResponse,
  postChat,
} from '../support/wire-formats.ts';
import { SCHEMAS, validateOutput } from './schemas.ts';

export interface SoakContext {
  readonly url: string;
  requestReference(dialect: DialectName, chat: ChatRequest): Promise<ChatOutput>;
  incrementCounters(...names: string[]): void;
  recordFailure(message: string): void;
}

/** Sends one turn. Resolves to the response body if it is complete and successful. `random` is in [0, 1). */
type ClientBehavior = (
  send: (options?: PostOptions) => Promise<Response>,
  random: number,
) => Promise<string | undefined>;

export const TENANTS = ['north', 'south'];
const SYSTEM_PROMPT_COUNT = 6;
const TURN_COUNT = 3;
const RESPONSE_TIMEOUT_MS = 120_000;
/** Each makes a request body invalid. */
const CORRUPTIONS: readonly ((json: string) => string)[] = [
  (json) => json.slice(0, json.length >> 1),
  (json) => json.replace(/"(messages|input|contents)":/, '"$1":7,"was":'),
  (json) => json.replace('"temperature":', '"temperature":-9,"was":'),
  (json) => json.replace(/"(content|text)":"/, `$&${'too long '.repeat(1000)}`),
  (json) => json.replace('{', `{"deep":${'['.repeat(1000)}${']'.repeat(1000)},`),
];

const BEHAVIORS = {
  normal: (send) => readBody(send(), 0),
  slow: (send, random) => readBody(send(), 100 + random * 400),
  async aborted(send, random) {
    const signal = AbortSignal.timeout(Math.floor(random * 60));
    return readBody(send({ signal }), 0).catch((error) => {
      if (!signal.aborted) throw error;
      return undefined;
    });
  },
  async malformed(send, random) {
    const response = await send({ transformJson: selectItem(CORRUPTIONS, random) });
    const { error } = (await response.json()) as { error?: { message?: string } };
    if (response.status === 400 && error?.message) return undefined;
    throw new Error(`Expected status 400 and an error message for a malformed request, got ${response.status}`);
  },
} satisfies Record<string, ClientBehavior>;
const BEHAVIOR_MIX = [...Array<'normal'>(5).fill('normal'), 'slow', 'aborted', 'aborted', 'malformed'] as const;
export const BEHAVIOR_NAMES = Object.keys(BEHAVIORS);

function selectItem<Item>(items: readonly Item[], random: number): Item {
  return items[Math.floor(random * items.length)]!;
}

/** Returns a generator of `count` numbers in [0, 1), seeded by `key`. */
function createRandom(key: string, count: number): () => number {
  const fractions = createSeededFractions(key, count);
  return () => fractions.shift()!;
}

/** Sleeps for `delayMs` before each of the first four reads. */
async function readBody(pendingResponse: Promise<Response>, delayMs: number): Promise<string> {
  const response = await pendingResponse;
  const chunks: Uint8Array[] = [];
  await sleep(delayMs);
  for await (const chunk of response.body!) {
    if (chunks.push(chunk) < 4) await sleep(delayMs);
  }
  const body = Buffer.concat(chunks).toString();
  if (response.status !== 200) throw new Error(`HTTP ${response.status}: ${body}`);
  return body;
}

function sampleRequestFields(nextRandom: () => number): Omit<ChatRequest, 'turns'> {
  const maxTokens = 16 + Math.floor(nextRandom() * 144);
  const stream = nextRandom() < 0.6;
  const [samplingRandom, featureRandom] = [nextRandom(), nextRandom()];
  return {
    maxTokens,
    stream,
    seed: samplingRandom < 0.7 ? Math.floor(samplingRandom * 2 ** 30) : undefined,
    cacheControl: featureRandom < 0.2,
    schema: featureRandom > 0.7 ? selectItem(SCHEMAS, nextRandom()) : undefined,
  };
}

/** Throws unless `output` equals the reference server's. */
async function verifyOutput(context: SoakContext, dialect: DialectName, chat: ChatRequest, output: ChatOutput) {
  const expected = await context.requestReference(dialect, chat);
  if (!isDeepStrictEqual(output, expected)) {
    throw new Error(`Expected ${JSON.stringify(expected)}, got ${JSON.stringify(output)}`);
  }
  context.incrementCounters('compared', output.text === '' ? 'empty' : 'nonEmpty');
  if (chat.schema && validateOutput(chat.schema, output.text)) context.incrementCounters('validated');
}

/** Runs one conversation, seeded by `key`, and verifies every response. */
export async function runConversation(key: string, context: SoakContext): Promise<void> {
  const nextConversationRandom = createRandom(key, 2);
  const apiKey = selectItem(TENANTS, nextConversationRandom());
  const promptIndex = Math.floor(nextConversationRandom() * SYSTEM_PROMPT_COUNT);
  const system = createSeededText(`system ${promptIndex}`, 20 + 12 * promptIndex);
  const turns: string[] = [];
  for (let turn = 0; turn < TURN_COUNT; turn++) {
    const turnKey = `${key}, turn ${turn}`;
    const nextRandom = createRandom(turnKey, 8);
    const dialect = selectItem(DIALECT_NAMES, nextRandom());
    const behavior = selectItem(BEHAVIOR_MIX, nextRandom());
    const behaviorRandom = nextRandom();
    turns.push(createSeededText(turnKey, 10).trim());
    const chat = { system, turns, ...sampleRequestFields(nextRandom) };
    const signal = AbortSignal.timeout(RESPONSE_TIMEOUT_MS);
    const send = (options?: PostOptions) => postChat(context.url, dialect, chat, { apiKey, signal, ...options });
    let text = '';
    try {
      const sendTurn: ClientBehavior = BEHAVIORS[behavior];
      const body = await sendTurn(send, behaviorRandom);
      context.incrementCounters(dialect, behavior);
      if (body !== undefined) {
        const output = parseResponse(dialect, chat, body);
        await verifyOutput(context, dialect, chat, output);
        text = output.text;
      }
    } catch (error) {
      context.recordFailure(`${turnKey} (${dialect}, ${behavior}): ${(error as Error).message}`);
    }
    turns.push(`So: ${text.slice(0, 40)}.`);
  }
}

/** Sends non-streaming requests to `url` one at a time, so that each runs at batch size 1. */
export function createReferenceClient(url: string): SoakContext['requestReference'] {
  let previousRequest: Promise<unknown> = Promise.resolve();
  return async (dialect, chat) => {
    const referenceChat = { ...chat, stream: false, cacheControl: false };
    const body = previousRequest.then(() => readBody(postChat(url, dialect, referenceChat), 0));
    previousRequest = body.catch(() => {});
    return parseResponse(dialect, referenceChat, await body);
  };
}
