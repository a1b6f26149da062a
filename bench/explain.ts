// The overhead of cache explanations, and how it scales with prompt and log size: node bench/explain.ts [MODEL]
// Run-to-run noise on a real model exceeds the overhead. So the CPU time that explanations, metrics and the request log
// add is measured on the null runner, and divided by the time of the same requests on the real model.
import type { Prompt } from '../src/generation/generation.ts';
import { DEFAULT_MODEL, locateModel } from '../src/model/locate-model.ts';
import { Explainer } from '../src/observability/explain/explainer.ts';
import { LogAnalyzer } from '../src/observability/explain/log-analyzer.ts';
import { DEFAULT_PRICES } from '../src/observability/explain/prices.ts';
import { type RunningServer, startServer } from '../src/server/start-server.ts';
import { loadTokenizer } from '../src/tokenizer/tokenizer-client.ts';
import { createArray } from './support/arrays.ts';
import {
  createAssistantMessage,
  createContentGenerator,
  createSystemMessage,
  createUserMessage,
} from './support/chat-content.ts';
import { roundTo } from './support/tables.ts';
import { computeMedian, toCpuMs } from './support/timing.ts';

type MessageFactory = () => object[];
type Table<Column extends string> = Record<string, Record<Column, number>>;

const MAX_OVERHEAD_FRACTION = 0.02;
/** The maximum factor by which the cost per token or per request may grow at 16 times the size. */
const MAX_GROWTH = 2;
const CLIENT_COUNT = 8;
const ROUND_COUNT = 5;

const model = process.argv[2] ?? DEFAULT_MODEL;
const { generateProse, generateQuestion } = createContentGenerator(1);
const systemPrompt = generateProse(6000);
const history = createArray(40, (turn) => (turn % 2 ? createAssistantMessage : createUserMessage)(generateProse(200)));
let timestampCount = 0;
const WORKLOADS: Record<string, MessageFactory> = {
  'a new question after a shared prefix': () => [
    createSystemMessage(systemPrompt),
    createUserMessage(generateQuestion()),
  ],
  'a new question after 40 turns': () => [
    createSystemMessage(systemPrompt),
    ...history,
    createUserMessage(generateQuestion()),
  ],
  'a timestamp before the prefix': () => [
    createSystemMessage(`${new Date(1000 * timestampCount++).toJSON()} ${systemPrompt}`),
    createUserMessage(generateQuestion()),
  ],
};

async function measureTime(action: () => Promise<void>): Promise<{ wallMs: number; cpuMs: number }> {
  const [startMs, startUsage] = [performance.now(), process.cpuUsage()];
  await action();
  return { cpuMs: toCpuMs(process.cpuUsage(startUsage)), wallMs: performance.now() - startMs };
}

/** Returns the mean time per request. */
async function runLoad({ url }: RunningServer, createMessages: MessageFactory, requestsPerClient: number) {
  async function runClient(): Promise<void> {
    for (let index = 0; index < requestsPerClient; index++) {
      const response = await fetch(`${url}/v1/chat/completions`, {
        method: 'POST',
        headers: { 'content-type': 'application/json' },
        body: JSON.stringify({ messages: createMessages(), max_tokens: 32, ignore_eos: true, temperature: 0 }),
      });
      const text = await response.text();
      if (!response.ok) throw new Error(`HTTP ${response.status}: ${text}`);
    }
  }
  const { wallMs, cpuMs } = await measureTime(async () => {
    await Promise.all(createArray(CLIENT_COUNT, runClient));
    // This route responds only after all pending explanations are complete.
    await (await fetch(`${url}/cache/causes`)).text();
  });
  const requestCount = CLIENT_COUNT * requestsPerClient;
  return { wallMs: wallMs / requestCount, cpuMs: cpuMs / requestCount };
}

/** The CPU time per request with the explainer, minus that with the explainer stubbed out. */
async function measureAddedCpuMs(server: RunningServer, createMessages: MessageFactory): Promise<number> {
  const original = Explainer.prototype.onRequestStart;
  const differencesMs: number[] = [];
  await runLoad(server, createMessages, 20);
  for (let round = 0; round < ROUND_COUNT; round++) {
    Explainer.prototype.onRequestStart = () => {};
    const baseline = await runLoad(server, createMessages, 10);
    Explainer.prototype.onRequestStart = original;
    differencesMs.push((await runLoad(server, createMessages, 10)).cpuMs - baseline.cpuMs);
  }
  return computeMedian(differencesMs);
}

async function measureOverhead() {
  const options = { model, port: 0, writeLog: () => {} };
  const nullServer = await startServer({ ...options, runnerModule: import.meta.resolve('./support/null-runner.ts') });
  const realServer = await startServer(options);
  const table: Table<'added ms' | 'request ms' | 'overhead'> = {};
  for (const [name, createMessages] of Object.entries(WORKLOADS)) {
    const addedMs = await measureAddedCpuMs(nullServer, createMessages);
    if (!name.includes('timestamp')) await runLoad(realServer, createMessages, 1);
    const { wallMs, cpuMs } = await runLoad(realServer, createMessages, 1);
    // On a loaded machine, wall time would understate the overhead.
    const requestMs = Math.min(wallMs, cpuMs);
    table[name] = { 'added ms': addedMs, 'request ms': requestMs, overhead: addedMs / requestMs };
  }
  await Promise.all([nullServer.close(), realServer.close()]);
  return table;
}

/** Creates four prompts that differ only in their first token. */
function createDivergentPrompts(tokenCount: number, getToken: (index: number) => number): Prompt[] {
  const tokens = createArray(tokenCount, getToken);
  return [1, 2, 3, 4].map((firstToken) => ({ kind: 'tokens', tokens: tokens.with(0, firstToken) }));
}

function createChatPrompts(count: number): Prompt[] {
  return createArray(count, () => ({
    kind: 'chat',
    chat: {
      messages: [createSystemMessage(systemPrompt.slice(0, 1500)), createUserMessage(generateProse(600))],
      generationPromptMode: 'add',
    },
  }));
}

/** Measures microseconds per token or per request, at two sizes. */
async function measureScaling() {
  const tokenizer = await loadTokenizer((await locateModel(model, { includeWeights: false })).directory);
  const cases: [name: string, size: number, createPrompts: (size: number) => Prompt[]][] = [
    [
      'per token, 4 random prompts',
      2 ** 16,
      (size) => createDivergentPrompts(size, () => Math.floor(Math.random() * 40_000)),
    ],
    ['per token, 4 periodic prompts', 2 ** 16, (size) => createDivergentPrompts(size, (index) => 1000 + (index % 7))],
    ['per request of a log', 250, createChatPrompts],
  ];
  const table: Table<'size' | 'µs' | 'µs at 16 times the size' | 'growth'> = {};
  for (const [name, size, createPrompts] of cases) {
    const measureUnitUs = async (count: number) => {
      const prompts = createPrompts(count);
      const { cpuMs } = await measureTime(async () => {
        const analyzer = new LogAnalyzer(tokenizer, DEFAULT_PRICES);
        for (const prompt of prompts) await analyzer.addRequest('', { prompts: [prompt] });
      });
      return (1000 * cpuMs) / count;
    };
    await measureUnitUs(size);
    const [smallUs, largeUs] = [await measureUnitUs(size), await measureUnitUs(16 * size)];
    table[name] = { size, µs: smallUs, 'µs at 16 times the size': largeUs, growth: largeUs / smallUs };
  }
  await tokenizer.close();
  return table;
}

/** Prints `table`, and sets a failing exit code unless every value in `column` is below `limit`. */
function reportTable<Column extends string>(table: Table<Column>, column: NoInfer<Column>, limit: number): void {
  const roundRow = (row: Record<string, number>) =>
    Object.fromEntries(Object.entries(row).map(([key, value]) => [key, roundTo(value, 4)]));
  console.table(Object.fromEntries(Object.entries(table).map(([name, row]) => [name, roundRow(row)])));
  const passed = Object.values(table).every((row) => row[column] < limit);
  console.log(`${column} below ${limit}: ${passed ? 'passed' : 'FAILED'}`);
  if (!passed) process.exitCode = 1;
}

reportTable(await measureOverhead(), 'overhead', MAX_OVERHEAD_FRACTION);
reportTable(await measureScaling(), 'growth', MAX_GROWTH);
