import type { SamplingFields } from './client.ts';
import type { PromptFormat } from './conversation.ts';

/** The dimensions of a synthetic workload. Prefixes are assigned to conversations round-robin. */
export interface WorkloadShape {
  readonly conversationCount: number;
  readonly turnCount: number;
  readonly prefixCount: number;
  readonly prefixTokens: number;
  /** Whether the prefixes are sent in an untimed warm-up. */
  readonly isWarm: boolean;
  /** A `user` prefix shares one message with the new tokens that follow it. */
  readonly prefixRole: 'system' | 'user';
  readonly newTokens: number;
  readonly outputTokens: number;
  readonly concurrency: number;
  /** Whether the warm-up sends the timed requests themselves, all at once. */
  readonly isRepeated?: boolean;
  /** Text that precedes the new tokens of each turn. */
  readonly instruction?: string;
}

export interface SuiteEntry {
  readonly name: string;
  readonly title: string;
  readonly promptFormat: PromptFormat;
  readonly shape: WorkloadShape;
  /** Request fields that replace greedy decoding. */
  readonly samplingFields?: SamplingFields;
  /** Prefix lengths that override `shape.prefixTokens`. Each yields one workload. */
  readonly prefixSweep?: readonly number[];
}

const SHRINKABLE_FIELDS = [
  'conversationCount',
  'concurrency',
  'prefixCount',
  'prefixTokens',
  'newTokens',
  'outputTokens',
] as const;

const DEFAULT_SHAPE: WorkloadShape = {
  conversationCount: 1,
  turnCount: 1,
  prefixCount: 1,
  prefixTokens: 2048,
  isWarm: false,
  prefixRole: 'system',
  newTokens: 64,
  outputTokens: 64,
  concurrency: 1,
};
const COLD_TTFT = { prefixCount: Infinity, prefixTokens: 4096, newTokens: 32, outputTokens: 1 };
const WARM_TTFT = { ...COLD_TTFT, prefixCount: 1, isWarm: true, conversationCount: 5 };
const NO_SHARING = { conversationCount: 16, prefixCount: 0, newTokens: 256, concurrency: 8 };
const FOUR_CONCURRENT = { conversationCount: 4, concurrency: 4 };
const prefixSweep = [256, 1024, 4096];
const LONG_PREFIX = { prefixTokens: 16_384 };
const ONE_STREAM = { prefixCount: 0, newTokens: 16, outputTokens: 256 };
const MANY_STREAMS = { conversationCount: 64, concurrency: 64, prefixCount: 0, newTokens: 128, outputTokens: 256 };

const createObjectSchema = (properties: object) => ({
  type: 'object',
  properties,
  required: Object.keys(properties),
  additionalProperties: false,
});
const SHORT_STRING = { type: 'string', maxLength: 24 };
const ORDER_SCHEMA = createObjectSchema({ customer: SHORT_STRING, product: SHORT_STRING, count: { type: 'integer' } });
/** `minItems` keeps the document open for the whole response, so that every token has a mask. */
const ORDERS_SCHEMA = createObjectSchema({ orders: { type: 'array', items: ORDER_SCHEMA, minItems: 40 } });

const createEntryFactory =
  (promptFormat: PromptFormat) => (name: string, title: string, shape: Partial<WorkloadShape>) => ({
    name,
    title,
    promptFormat,
    shape: { ...DEFAULT_SHAPE, ...shape },
  });
const createChatEntry = createEntryFactory('chat');
const createTokensEntry = createEntryFactory('tokens');

export const SUITES: Record<'standard' | 'headline' | 'gpu', readonly SuiteEntry[]> = {
  standard: [
    { ...createChatEntry('ttft', 'First token, cold', COLD_TTFT), prefixSweep },
    { ...createChatEntry('ttft', 'First token, warm', WARM_TTFT), prefixSweep },
    createChatEntry('system-prompts', 'Shared system prompts', {
      conversationCount: 16,
      prefixCount: 2,
      prefixTokens: 1024,
      concurrency: 8,
    }),
    createChatEntry('chat', 'Multi-turn chat', { ...FOUR_CONCURRENT, turnCount: 4, prefixTokens: 128 }),
    createChatEntry('documents', 'Document Q&A', {
      ...FOUR_CONCURRENT,
      conversationCount: 12,
      prefixCount: 2,
      prefixRole: 'user',
      newTokens: 32,
      outputTokens: 32,
    }),
    createChatEntry('agent', 'Agent loop', {
      conversationCount: 2,
      concurrency: 2,
      turnCount: 8,
      prefixTokens: 1024,
      newTokens: 192,
      outputTokens: 32,
    }),
    createChatEntry('no-sharing', 'No sharing', NO_SHARING),
  ],
  headline: [
    createTokensEntry('cold-prefixes', 'A burst on cold prefixes', {
      conversationCount: 32,
      prefixCount: 4,
      concurrency: 16,
    }),
    createTokensEntry('warm-prefix', 'A burst on one warm prefix', {
      conversationCount: 16,
      isWarm: true,
      concurrency: 16,
    }),
    createTokensEntry('ttft-warm', 'First token, warm', WARM_TTFT),
    createTokensEntry('ttft-cold', 'First token, cold', COLD_TTFT),
    createTokensEntry('unshared', 'No sharing', NO_SHARING),
    createTokensEntry('decode-long', 'One stream, long context', { prefixTokens: 4096, isWarm: true, newTokens: 1 }),
    createTokensEntry('decode-short', 'One stream, short context', {
      prefixCount: 0,
      newTokens: 16,
      outputTokens: 128,
    }),
  ],
  gpu: [
    createTokensEntry('one-stream', 'One stream, short context', ONE_STREAM),
    createTokensEntry('one-stream-16k', 'One stream, long context', {
      ...LONG_PREFIX,
      isWarm: true,
      newTokens: 1,
      outputTokens: 256,
    }),
    createChatEntry('quoting', 'One stream that quotes its prompt', {
      ...ONE_STREAM,
      instruction: 'Repeat this text word for word:',
      newTokens: 256,
    }),
    createChatEntry('editing', 'One stream that edits its prompt', {
      ...ONE_STREAM,
      instruction: 'Repeat this text word for word, but write each word that starts with "w" in capitals:',
      newTokens: 256,
    }),
    createTokensEntry('regenerating', 'One stream that was generated before', { ...ONE_STREAM, isRepeated: true }),
    createTokensEntry('ttft-warm-16k', 'First token, warm', { ...WARM_TTFT, ...LONG_PREFIX }),
    createTokensEntry('ttft-cold-2k', 'First token, cold', { ...COLD_TTFT, prefixTokens: 2016, conversationCount: 5 }),
    createTokensEntry('ttft-cold-16k', 'First token, cold', { ...COLD_TTFT, ...LONG_PREFIX, conversationCount: 3 }),
    createTokensEntry('cold-then-warm', 'The same requests, cold and then warm', {
      conversationCount: 16,
      prefixCount: 0,
      newTokens: 700,
      concurrency: 4,
      isRepeated: true,
    }),
    createTokensEntry('unshared-64', 'No sharing, greedy', MANY_STREAMS),
    { ...createTokensEntry('sampled-64', 'No sharing, sampled', MANY_STREAMS), samplingFields: { temperature: 1 } },
    {
      ...createTokensEntry('penalties-64', 'No sharing, top-p and penalties', MANY_STREAMS),
      samplingFields: { temperature: 0.7, top_p: 0.9, presence_penalty: 0.5, frequency_penalty: 0.2 },
    },
    {
      // llama.cpp accepts `response_format` only in a chat, and only without `ignore_eos`.
      ...createChatEntry('schema-64', 'No sharing, a JSON schema', { ...MANY_STREAMS, newTokens: 24 }),
      samplingFields: {
        temperature: 0.7,
        ignore_eos: false,
        response_format: { type: 'json_schema', json_schema: { name: 'orders', strict: true, schema: ORDERS_SCHEMA } },
      },
    },
    createTokensEntry('shared-16k', 'A burst on one long prefix', {
      ...LONG_PREFIX,
      conversationCount: 256,
      concurrency: 128,
      outputTokens: 128,
    }),
    createTokensEntry('shared-2k', 'A burst on many prefixes', {
      conversationCount: 512,
      concurrency: 256,
      prefixCount: 32,
      newTokens: 128,
      outputTokens: 256,
    }),
    createTokensEntry('agents-32', 'Agents on one system prompt', {
      conversationCount: 32,
      concurrency: 32,
      turnCount: 5,
      prefixTokens: 8192,
      newTokens: 768,
      outputTokens: 128,
    }),
    createTokensEntry('unshared-256', 'No sharing, a full batch', {
      ...MANY_STREAMS,
      conversationCount: 512,
      concurrency: 256,
      newTokens: 512,
    }),
  ],
};

/** Divides counts and lengths by `divisor`, but not below 2, so that a batch stays a batch and a stream a stream. */
export function shrinkEntry(entry: SuiteEntry, divisor: number): SuiteEntry {
  const shrinkSize = (size: number) => Math.max(Math.min(size, 2), Math.round(size / divisor));
  const shape = { ...entry.shape };
  for (const field of SHRINKABLE_FIELDS) shape[field] = shrinkSize(shape[field]);
  // Requests must still outnumber the prefixes that they share.
  if (shape.prefixCount < Infinity)
    shape.conversationCount = Math.max(shape.conversationCount, 2 * shape.prefixCount - 1);
  return { ...entry, shape, prefixSweep: entry.prefixSweep?.map(shrinkSize) };
}
