// Checks that CPU time and allocation grow linearly with each dimension of a request:
// node bench/request-scale.ts [chat|responses|anthropic|gemini...]
// Uses the real tokenizer, chat template, grammar compiler, HTTP server and engine thread, with the null runner.
import { getHeapStatistics } from 'node:v8';
import type { Worker } from 'node:worker_threads';
import { resolvePackagePath } from '../src/common/package-path.ts';
import { DEFAULT_MODEL, locateModel } from '../src/model/locate-model.ts';
import { startServer } from '../src/server/start-server.ts';
import { createSeededText } from '../src/tools/bench/seeded-random.ts';
import { createArray } from './support/arrays.ts';
import type { NullRunnerOptions } from './support/null-runner.ts';
import { printMarkdownRow } from './support/tables.ts';
import { computeMedian, toCpuMs } from './support/timing.ts';
import { type ChatRequest, DIALECT_NAMES, type DialectName, postChat, supportsField } from './support/wire-formats.ts';

type Dimension = [
  baseSize: number,
  /** `key` is unique to each request, so that no cache hits. */
  createFields: (size: number, key: string) => Partial<ChatRequest>,
  requiredField?: 'stop' | 'choices',
];

interface ResourceUsage {
  readonly cpuMs: number;
  readonly allocatedMib: number;
}

const SIZE_FACTOR = 10;
const MAX_GROWTH = 20;
const RUN_COUNT = 3;

function createObjectSchema(propertyCount: number, key: string): object {
  const required = createArray(propertyCount, (index) => `${key}_${index}`);
  const properties = Object.fromEntries(required.map((name) => [name, { type: 'string' }]));
  return { type: 'object', properties, required };
}

function createTool(name: string) {
  return { name, description: createSeededText(name, 40), parameters: createObjectSchema(4, name) };
}

const DIMENSIONS: Record<string, Dimension> = {
  'Words in the system prompt': [20_000, (size, key) => ({ system: createSeededText(key, size) })],
  'Words without spaces': [5000, (size, key) => ({ system: createSeededText(key, size).replaceAll(' ', '') })],
  Messages: [200, (size, key) => ({ turns: createArray(size + 1, (index) => createSeededText(key + index, 50)) })],
  Tools: [100, (size, key) => ({ tools: createArray(size, (index) => createTool(`${key}_${index}`)) })],
  'Required properties in a schema': [100, (size, key) => ({ schema: createObjectSchema(size, key) })],
  'Stop strings': [
    6,
    (size, key) => ({ stop: createArray(size, (index) => `${key} ${index}`), maxTokens: 500 }),
    'stop',
  ],
  Choices: [12, (size) => ({ choices: size, maxTokens: 50 }), 'choices'],
  'Output tokens': [500, (size) => ({ maxTokens: size })],
};

const workers = new Set<Worker>();
process.on('worker', (worker) => workers.add(worker.once('exit', () => workers.delete(worker))));

/** Cumulative over all threads, including the client's. Less sensitive to machine load than wall time. */
async function readResourceUsage(): Promise<ResourceUsage> {
  const heaps = [getHeapStatistics(), ...(await Promise.all([...workers].map((worker) => worker.getHeapStatistics())))];
  const allocatedBytes = heaps.reduce((sum, heap) => sum + heap.total_allocated_bytes, 0);
  return { cpuMs: toCpuMs(process.cpuUsage()), allocatedMib: allocatedBytes / 2 ** 20 };
}

let requestCount = 0;
let requestLogged = Promise.withResolvers<void>();
const runner: NullRunnerOptions = { maxModelLength: 2 ** 19, pageCount: 2 ** 15, maxBatchTokens: 2048 };
const server = await startServer({
  model: (await locateModel(DEFAULT_MODEL, { includeWeights: false, env: process.env })).directory,
  chatTemplatePath: resolvePackagePath('test/fixtures/text/qwen3/chat_template.jinja'),
  port: 0,
  speculation: false,
  runnerModule: import.meta.resolve('./support/null-runner.ts'),
  runner,
  writeLog: () => requestLogged.resolve(),
});

/** The median usage of one request, including its cache explanation, which completes before the request is logged. */
async function measureRequest(dialect: DialectName, size: number, createFields: Dimension[1]): Promise<ResourceUsage> {
  const samples: ResourceUsage[] = [];
  for (let run = 0; run < RUN_COUNT; run++) {
    const fields = createFields(size, `k${requestCount++}`);
    const chat = { turns: ['Hi'], maxTokens: 1, stream: true, cacheControl: true, ...fields };
    await server.engine.resetCache();
    const before = await readResourceUsage();
    const response = await postChat(server.url, dialect, chat);
    const text = await response.text();
    if (!response.ok) throw new Error(`HTTP ${response.status}: ${text}`);
    await requestLogged.promise;
    requestLogged = Promise.withResolvers();
    const after = await readResourceUsage();
    samples.push({ cpuMs: after.cpuMs - before.cpuMs, allocatedMib: after.allocatedMib - before.allocatedMib });
  }
  return {
    cpuMs: computeMedian(samples.map(({ cpuMs }) => cpuMs)),
    allocatedMib: computeMedian(samples.map(({ allocatedMib }) => allocatedMib)),
  };
}

const dialects = process.argv.length > 2 ? (process.argv.slice(2) as DialectName[]) : DIALECT_NAMES;
const scaledHeading = `At ${SIZE_FACTOR} times`;
printMarkdownRow(['Dimension', 'Dialect', 'Base size', 'CPU ms', scaledHeading, 'MiB allocated', scaledHeading]);
console.log('|---|---|--:|--:|--:|--:|--:|');
let maxGrowth = 0;
try {
  for (const [name, [baseSize, createFields, requiredField]] of Object.entries(DIMENSIONS)) {
    for (const dialect of dialects) {
      if (requiredField && !supportsField(dialect, requiredField)) continue;
      // The larger size runs first, so that JIT warm-up cannot understate the ratio.
      const scaled = await measureRequest(dialect, SIZE_FACTOR * baseSize, createFields);
      const base = await measureRequest(dialect, baseSize, createFields);
      maxGrowth = Math.max(maxGrowth, scaled.cpuMs / base.cpuMs, scaled.allocatedMib / base.allocatedMib);
      const values = [base.cpuMs, scaled.cpuMs, base.allocatedMib, scaled.allocatedMib];
      printMarkdownRow([name, dialect, baseSize, ...values.map((value) => value.toFixed(1))]);
    }
  }
} finally {
  await server.close();
}
console.log(`The maximum growth was ${maxGrowth.toFixed(1)} times. The limit is ${MAX_GROWTH}.`);
if (!(maxGrowth <= MAX_GROWTH)) process.exitCode = 1;
