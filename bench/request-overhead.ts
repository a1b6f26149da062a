// The host overhead of a warm 50,000-token request in each API dialect: node bench/request-overhead.ts [MODEL]
// Uses the real tokenizer, chat template, HTTP server and engine thread, with a runner that does no computation.
import { isMainThread } from 'node:worker_threads';
import { Client } from 'undici';
import { DEFAULT_MODEL, locateModel } from '../src/model/locate-model.ts';
import type { RunnerLimits } from '../src/runner/runner.ts';
import type { LoadedRunner } from '../src/runner/runner-options.ts';
import type { HostLogits } from '../src/runner/sampling/host-logits.ts';
import { createSynchronousRunner } from '../src/runner/synchronous-runner.ts';
import type { RunningServer } from '../src/server/start-server.ts';
import { createArray } from './support/arrays.ts';
import { NULL_RUNNER_DESCRIPTION, NULL_RUNNER_LIMITS } from './support/null-runner.ts';
import { roundTo } from './support/tables.ts';
import { toCpuMs } from './support/timing.ts';
import { splitSseEvents } from './support/wire-formats.ts';

type Message = { role: string; content: string };
type TokenUsage = { promptTokens: number; cachedTokens: number };

interface Dialect {
  readonly path: string;
  buildBody(system: string, turns: readonly Message[]): object;
  /** Returns undefined if the stream event `json` carries no usage. */
  parseUsage(json: string): TokenUsage | undefined;
}

interface RequestCase extends Omit<Dialect, 'buildBody'> {
  /** The end of the prompt differs for each `run`. */
  buildBody(run: number): object;
}

const PROMPT_TOKENS = 50_000;
const MAX_MEDIAN_MS = 15;
const WARM_UP_RUN_COUNT = 20;
const TIMED_RUN_COUNT = 100;
const RUNNER_LIMITS: RunnerLimits = {
  ...NULL_RUNNER_LIMITS,
  vocabularySize: 2 ** 18,
  maxModelLength: 2 ** 17,
  pageSize: 32,
  pageCount: 2 ** 14,
  maxBatchTokens: 2048,
  maxBatchSequences: 64,
  maxLogitsRows: 64,
};

/** The engine thread imports this file as its `runnerModule`. The runner always returns the same single candidate. */
export function loadRunner(): LoadedRunner {
  const rowCount = RUNNER_LIMITS.maxLogitsRows;
  const output: HostLogits = {
    candidateCount: 1,
    candidateIds: new Int32Array(rowCount).fill(1000),
    candidateLogits: new Float32Array(rowCount),
    sumExp: new Float32Array(rowCount).fill(1),
    temperatureScaledSumExp: new Float32Array(rowCount).fill(1),
    readLogits() {
      throw new Error('readLogits is not implemented: greedy sampling needs only the top candidate.');
    },
  };
  return {
    runner: createSynchronousRunner({ limits: RUNNER_LIMITS, run: () => output, close() {} }),
    description: NULL_RUNNER_DESCRIPTION,
  };
}

const OPENAI_FIELDS = { max_tokens: 1, temperature: 0, stream: true, stream_options: { include_usage: true } };

function parseOpenAiUsage(json: string): TokenUsage | undefined {
  type Event = { usage?: { prompt_tokens: number; prompt_tokens_details: { cached_tokens: number } } };
  const { usage }: Event = JSON.parse(json);
  return usage && { promptTokens: usage.prompt_tokens, cachedTokens: usage.prompt_tokens_details.cached_tokens };
}

const ANTHROPIC: Dialect = {
  path: '/v1/messages',
  buildBody: (system, messages) => ({ system, messages, max_tokens: 1, temperature: 0, stream: true }),
  parseUsage(json) {
    type Event = { usage?: Record<'input_tokens' | 'cache_read_input_tokens' | 'cache_creation_input_tokens', number> };
    const { usage }: Event = JSON.parse(json);
    if (!usage) return undefined;
    const cachedTokens = usage.cache_read_input_tokens;
    return { promptTokens: usage.input_tokens + cachedTokens + usage.cache_creation_input_tokens, cachedTokens };
  },
};

const DIALECTS: Record<string, Dialect> = {
  'OpenAI chat': {
    path: '/v1/chat/completions',
    buildBody: (system, turns) => ({ messages: [{ role: 'system', content: system }, ...turns], ...OPENAI_FIELDS }),
    parseUsage: parseOpenAiUsage,
  },
  'OpenAI Responses': {
    path: '/v1/responses',
    buildBody: (instructions, input) => ({
      instructions,
      input,
      max_output_tokens: 1,
      temperature: 0,
      stream: true,
      store: false,
    }),
    parseUsage(json) {
      type Event = { response?: { usage?: { input_tokens: number; input_tokens_details: { cached_tokens: number } } } };
      const usage = (JSON.parse(json) as Event).response?.usage;
      return usage && { promptTokens: usage.input_tokens, cachedTokens: usage.input_tokens_details.cached_tokens };
    },
  },
  Anthropic: ANTHROPIC,
  'Anthropic, cache_control': {
    ...ANTHROPIC,
    buildBody: (system, turns) => ({ ...ANTHROPIC.buildBody(system, turns), cache_control: { type: 'ephemeral' } }),
  },
  Gemini: {
    path: '/v1/models/any:streamGenerateContent?alt=sse',
    buildBody: (text, turns) => ({
      systemInstruction: { parts: [{ text }] },
      contents: turns.map(({ role, content }) => ({
        role: role === 'user' ? role : 'model',
        parts: [{ text: content }],
      })),
      generationConfig: { maxOutputTokens: 1, temperature: 0 },
    }),
    parseUsage(json) {
      type Event = { usageMetadata: { promptTokenCount: number; cachedContentTokenCount: number } };
      const { usageMetadata }: Event = JSON.parse(json);
      return { promptTokens: usageMetadata.promptTokenCount, cachedTokens: usageMetadata.cachedContentTokenCount };
    },
  },
};

async function createRequestCases({ model }: RunningServer): Promise<Record<string, RequestCase>> {
  const createSentence = (index: number) =>
    `Entry ${index} says that the "north" shelf was restocked before the morning shift.\n`;
  const encode = (text: string) => model.tokenize({ kind: 'text', text, addSpecialTokens: false });
  const sentenceCount = Math.ceil(PROMPT_TOKENS / (await encode(createSentence(999))).length);
  const sentences = createArray(sentenceCount, createSentence);
  const tokenIds = [...(await encode(sentences.join('')))];
  const turns = createArray(200, (turn) => ({
    role: turn % 2 === 0 ? 'user' : 'assistant',
    content: sentences.slice((turn * sentenceCount) / 200, ((turn + 1) * sentenceCount) / 200).join(''),
  }));
  const chats = [
    { chatName: 'one long system message', system: sentences.join(''), history: [] },
    { chatName: '200 turns', system: 'Be brief.', history: turns },
  ];
  const cases: Record<string, RequestCase> = {};
  for (const { chatName, system, history } of chats) {
    for (const [dialectName, dialect] of Object.entries(DIALECTS)) {
      cases[`${chatName}, ${dialectName}`] = {
        ...dialect,
        buildBody: (run) => dialect.buildBody(system, [...history, { role: 'user', content: `${run}: what is new?` }]),
      };
    }
  }
  cases['token ids'] = {
    path: '/v1/completions',
    buildBody: (run) => ({ prompt: [...tokenIds, run, run], ...OPENAI_FIELDS }),
    parseUsage: parseOpenAiUsage,
  };
  return cases;
}

async function measureCase(client: Client, { path, buildBody, parseUsage }: RequestCase) {
  const headers = { 'content-type': 'application/json' };
  const timesMs: number[] = [];
  let cpuMs = 0;
  let usage: TokenUsage | undefined;
  for (let run = 0; run < WARM_UP_RUN_COUNT + TIMED_RUN_COUNT; run++) {
    const body = Buffer.from(JSON.stringify(buildBody(run)));
    const [startMs, startCpuUsage] = [performance.now(), process.cpuUsage()];
    const response = await client.request({ path, method: 'POST', headers, body });
    const text = await response.body.text();
    if (run >= WARM_UP_RUN_COUNT) {
      timesMs.push(performance.now() - startMs);
      cpuMs += toCpuMs(process.cpuUsage(startCpuUsage));
    }
    if (response.statusCode !== 200) throw new Error(`POST ${path} returned ${response.statusCode}: ${text}`);
    usage = splitSseEvents(text).map(parseUsage).findLast(Boolean);
  }
  timesMs.sort((a, b) => a - b);
  const getQuantile = (fraction: number) => roundTo(timesMs[Math.floor(TIMED_RUN_COUNT * fraction)]!, 2);
  return {
    tokens: usage!.promptTokens,
    cached: usage!.cachedTokens,
    'p50 ms': getQuantile(0.5),
    'p90 ms': getQuantile(0.9),
    // Summed over all threads, including the client's. Less sensitive to machine load than wall time.
    'mean CPU ms': roundTo(cpuMs / TIMED_RUN_COUNT, 2),
  };
}

if (isMainThread) {
  const { startServer } = await import('../src/server/start-server.ts');
  const { directory } = await locateModel(process.argv[2] ?? DEFAULT_MODEL, { includeWeights: false });
  const server = await startServer({ model: directory, port: 0, runnerModule: import.meta.url });
  const client = new Client(server.url);
  const table: Record<string, Awaited<ReturnType<typeof measureCase>>> = {};
  for (const [name, requestCase] of Object.entries(await createRequestCases(server))) {
    // Otherwise, a case would also hit on the previous case's final messages.
    await server.model.resetPrefixCache();
    table[name] = await measureCase(client, requestCase);
  }
  await client.close();
  await server.close();
  console.table(table);
  const passed = Object.values(table).every((row) => row['p50 ms'] < MAX_MEDIAN_MS && row.cached > 0.99 * row.tokens);
  console.log(`Over 99% cached, with a median under ${MAX_MEDIAN_MS} ms: ${passed ? 'passed' : 'FAILED'}`);
  process.exitCode = passed ? 0 : 1;
}
