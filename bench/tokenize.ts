// Times chat templating and tokenization through the tokenizer's worker thread: node bench/tokenize.ts [MODEL]
import { monitorEventLoopDelay } from 'node:perf_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Conversation } from '../src/generation/input/conversation.ts';
import { computeChatLayout, encodeConversation } from '../src/generation/input/encode-conversation.ts';
import { DEFAULT_MODEL, locateModel } from '../src/model/locate-model.ts';
import { loadTokenizer } from '../src/tokenizer/tokenizer-client.ts';
import { createArray } from './support/arrays.ts';
import { roundTo } from './support/tables.ts';

type Message = Conversation['messages'][number];
type ChatEncoder = (chat: Conversation) => Promise<{ readonly tokens: Int32Array }>;

const WARM_RUN_COUNT = 60;
const LONG_TEXT_LENGTH = 2 ** 20;
const CACHE_SCOPE = 'bench';
const WORDS = 'the cache keeps every prefix, so a second question of 42 pages never waits for its prefill.'.split(' ');
/** Each is repeated to form a text that the pre-tokenizer cannot split into short words. */
const REPEATED_PATTERNS = {
  'one letter': 'a',
  spaces: ' ',
  'line breaks': '\n',
  digits: '7',
  'combining marks': '\u0301\u0323',
  'unbroken words': createProse(1000).replace(/\W|\d/g, ''),
};

const { directory } = await locateModel(process.argv[2] ?? DEFAULT_MODEL, { includeWeights: false });
const tokenizer = await loadTokenizer(directory);

/** Pseudorandom, so that no two chunks are equal, and seeded, so that every run times the same text. */
function createProse(wordCount: number, seed = 1): string {
  let state = seed;
  return createArray(wordCount, () => {
    state = (state * 48_271) % 2_147_483_647;
    return WORDS[state % WORDS.length];
  }).join(' ');
}

async function timeEncoding(encode: () => Promise<Int32Array>): Promise<{ tokenCount: number; ms: number }> {
  const startMs = performance.now();
  const { length } = await encode();
  return { tokenCount: length, ms: performance.now() - startMs };
}

/** Each run ends in a different question, so that warm runs hit the encoding cache only on the prefix. */
async function timeChat(
  createMessages: (question: string) => Message[],
  encode: ChatEncoder = (chat) => encodeConversation(tokenizer, chat, [], CACHE_SCOPE),
) {
  tokenizer.clearCache();
  const runs = [];
  for (let run = 0; run <= WARM_RUN_COUNT; run++) {
    const messages = createMessages(`Question ${run}: ${createProse(15, run + 2)}`);
    runs.push(await timeEncoding(async () => (await encode({ messages, generationPromptMode: 'add' })).tokens));
  }
  const cold = runs.shift()!;
  const warmMs = runs.map(({ ms }) => ms).sort((a, b) => a - b);
  return {
    tokens: cold.tokenCount,
    'cold ms': roundTo(cold.ms, 2),
    'warm p50 ms': roundTo(warmMs[WARM_RUN_COUNT * 0.5]!, 2),
    'warm p90 ms': roundTo(warmMs[WARM_RUN_COUNT * 0.9]!, 2),
  };
}

/** Times `pattern` repeated to two lengths, and how long the longer one delays short prompts and this event loop. */
async function timeRepeatedPattern(pattern: string) {
  const timeText = (text: string) =>
    timeEncoding(() => tokenizer.encodeText(text, { addSpecialTokens: false }, CACHE_SCOPE));
  const quarterLength = await timeText(''.padEnd(LONG_TEXT_LENGTH / 4, pattern));
  const eventLoopDelay = monitorEventLoopDelay({ resolution: 1 });
  eventLoopDelay.enable();
  const fullLength = timeText(''.padEnd(LONG_TEXT_LENGTH, pattern));
  let maxShortPromptMs = 0;
  do maxShortPromptMs = Math.max(maxShortPromptMs, (await timeText('A short prompt.')).ms);
  while (!(await Promise.race([fullLength, sleep(5)])));
  eventLoopDelay.disable();
  return {
    '256K ms': roundTo(quarterLength.ms, 2),
    '1M ms': roundTo((await fullLength).ms, 2),
    'short prompt, max ms': roundTo(maxShortPromptMs, 2),
    'event loop delay, max ms': roundTo(eventLoopDelay.max / 1e6, 2),
  };
}

const chatTable: Record<string, object> = {};
for (const wordCount of [800, 6400, 40_000]) {
  const document = createProse(wordCount);
  chatTable[`one message of ${wordCount} words`] = await timeChat((question) => [
    { role: 'user', content: `${document}\n${question}` },
  ]);
}
const turns = createArray<Message>(200, (turn) => ({
  role: turn % 2 === 0 ? 'user' : 'assistant',
  content: createProse(200, turn + 1),
}));
const appendQuestion = (content: string): Message[] => [...turns, { role: 'user', content }];
const encodeWithBreakpoint: ChatEncoder = (chat) => encodeConversation(tokenizer, chat, [{ at: 'end' }], CACHE_SCOPE);
const encodeWithLayout: ChatEncoder = (chat) => computeChatLayout(tokenizer, chat, CACHE_SCOPE);
chatTable['200 turns'] = await timeChat(appendQuestion);
chatTable['200 turns, a breakpoint'] = await timeChat(appendQuestion, encodeWithBreakpoint);
chatTable['200 turns, with layout'] = await timeChat(appendQuestion, encodeWithLayout);
console.table(chatTable);

const patternTable: Record<string, object> = {};
for (const [name, pattern] of Object.entries(REPEATED_PATTERNS))
  patternTable[name] = await timeRepeatedPattern(pattern);
console.table(patternTable);
await tokenizer.close();
