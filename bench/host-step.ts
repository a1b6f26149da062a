// The host overhead of a decode step: scheduling, drafting, masks, sampling and delivering events across threads.
// node bench/host-step.ts [MODEL] [--table sync|async] [--rows 1,4] [--steps 1000] [--no-host-tier]
// MODEL gives the vocabulary of the second table. A directory with config.json and the tokenizer's files is enough.
// --rows selects rows of the second table, by index. --no-host-tier turns its host tier off.
//
// The first table has a synchronous runner that takes no time, and includes the host sampler.
//
// The second has an asynchronous runner with a timed forward pass, and real grammars on their workers. "engine" is all
// CPU time of the engine thread, including its waits' system calls and the runner's copy of new masks to staging memory.
// The runner looks its tokens up in a prepared output, and does not pack a GPU's inputs. "late" is the share of streams
// that get no token in a step, because their mask missed it.

import { parseArgs } from 'node:util';
import type { Worker } from 'node:worker_threads';
import type { SamplingOptions } from '../src/engine/engine.ts';
import { startEngine } from '../src/engine/start-engine.ts';
import { GrammarPool } from '../src/engine/structured-output/grammar-pool.ts';
import { createGrammarSource } from '../src/engine/structured-output/grammar-source.ts';
import { locateModel } from '../src/model/locate-model.ts';
import { loadTokenizer } from '../src/tokenizer/tokenizer-client.ts';
import { createArray } from './support/arrays.ts';
import { createContentGenerator } from './support/chat-content.ts';
import { createEngineRequest, createRandomTokens } from './support/engine-requests.ts';
import { measurePerStep, WARM_UP_STEP_COUNT } from './support/measure-steps.ts';
import type { NullDeviceOptions } from './support/null-device-runner.ts';
import type { NullRunnerOptions } from './support/null-runner.ts';
import { createPeopleJson, createPeopleSchema } from './support/people-schema.ts';
import { roundTo } from './support/tables.ts';
import { computeMedian, toCpuMs } from './support/timing.ts';

const { values: flags, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    table: { type: 'string' },
    rows: { type: 'string' },
    steps: { type: 'string', default: '1000' },
    'no-host-tier': { type: 'boolean' },
  },
});

const BATCH_CASES = [
  { streamCount: 64, targetMs: 0.3 },
  { streamCount: 256, targetMs: 1 },
];
const SAMPLING_CASES: Record<string, Partial<SamplingOptions>> = {
  greedy: {},
  'top-p': { temperature: 0.8, topP: 0.95 },
  'top-k, penalty': { temperature: 0.7, topK: 20, topP: 0.8, repetitionPenalty: 1.1 },
};
const TIMED_STEP_COUNT = Number(flags.steps);
const MAX_STEP_COUNT = 2 * (WARM_UP_STEP_COUNT + TIMED_STEP_COUNT);
const ROUND_COUNT = 5;

/** It has Llama 3's 128,256 tokens, 1,110 of which are digits. */
const DEFAULT_VOCABULARY_MODEL = 'HuggingFaceTB/SmolLM3-3B';
const DEVICE_STREAM_COUNT = 64;
const FORWARD_PASS_MS = 7;
/** Enough for the timed steps, even if most draft tokens are accepted. */
const PERSON_COUNT = 500;

interface DeviceCase {
  readonly name: string;
  readonly getSchema?: (streamIndex: number) => object;
  readonly speculation?: boolean;
  readonly forwardPassMs?: number;
  readonly createOutput?: () => string;
}

const PEOPLE_CASES: DeviceCase[] = [
  { name: 'none' },
  { name: 'people', getSchema: () => createPeopleSchema(24) },
  { name: 'people, all distinct', getSchema: (streamIndex) => createPeopleSchema(24 + streamIndex) },
];
// On a shared host, the processor's caches do not survive 7 ms. A string's masks take the workers little time, which
// allows short steps, and cost the engine as much as any others. Few drafts of the prose are accepted.
const { generateProse } = createContentGenerator(1);
const STRING_CASE = { getSchema: () => ({ type: 'string' }), forwardPassMs: 1 };
const PROSE_CASE = {
  ...STRING_CASE,
  name: 'a string of prose',
  createOutput: () => JSON.stringify(generateProse(10 * MAX_STEP_COUNT).replaceAll('\n', ' ')),
};
const DEVICE_CASES: DeviceCase[] = [
  ...PEOPLE_CASES,
  ...PEOPLE_CASES.map((deviceCase) => ({ ...deviceCase, speculation: true })),
  { name: 'none', forwardPassMs: 1 },
  PROSE_CASE,
  { ...PROSE_CASE, speculation: true },
  {
    ...STRING_CASE,
    name: 'a repetitive string',
    createOutput: () => JSON.stringify('The quick brown fox jumps over the lazy dog. '.repeat(MAX_STEP_COUNT)),
    speculation: true,
  },
];

const prefix = createRandomTokens(2048);
const runnerLimits = { directory: '', pageCount: 2 ** 18, maxModelLength: 2 ** 20 } satisfies NullRunnerOptions;
const engineOptions = { prefixCache: true, speculation: true, maxQueue: 256 };
let workers: Worker[] = [];
process.on('worker', (worker) => workers.push(worker));

function createRequests(streamCount: number, sampling: Partial<SamplingOptions> = {}) {
  return createArray(streamCount, (seed) =>
    createEngineRequest(Int32Array.from([...prefix, ...createRandomTokens(32)]), Infinity, { ...sampling, seed }),
  );
}

async function measureHostSampling(): Promise<object[]> {
  const runnerModule = import.meta.resolve('./support/null-runner.ts');
  const { engine } = await startEngine({ ...engineOptions, runner: runnerLimits, runnerModule });
  const readClock = async () => ({ wallMs: performance.now() });
  const table: object[] = [];
  for (const [name, sampling] of Object.entries(SAMPLING_CASES)) {
    for (const { streamCount, targetMs } of BATCH_CASES) {
      const samples: number[] = [];
      while (samples.length < ROUND_COUNT) {
        const requests = createRequests(streamCount, sampling);
        samples.push((await measurePerStep(engine, requests, TIMED_STEP_COUNT, readClock)).wallMs);
      }
      const stepMs = computeMedian(samples);
      table.push({ sampling: name, streamCount, 'ms per step': roundTo(stepMs, 3), targetMs, met: stepMs < targetMs });
    }
  }
  await engine.close();
  return table;
}

async function sumCpuMs(threads: readonly Worker[]): Promise<number> {
  const usages = await Promise.all(threads.map((worker) => worker.cpuUsage()));
  return usages.reduce((sum, usage) => sum + toCpuMs(usage), 0);
}

async function measureDeviceCase(
  runner: NullDeviceOptions,
  pool: GrammarPool,
  { name, getSchema, speculation = false }: DeviceCase,
) {
  const runnerModule = import.meta.resolve('./support/null-device-runner.ts');
  workers = [];
  const tiers = flags['no-host-tier'] ? { hostCacheBytes: 0 } : {};
  const { engine } = await startEngine({ ...engineOptions, speculation, runner, runnerModule, tiers });
  const requests = await Promise.all(
    createRequests(DEVICE_STREAM_COUNT).map(async (request, index) => {
      if (!getSchema) return request;
      const json = { schema: getSchema(index), field: 'schema', strict: true };
      const source = createGrammarSource({ reasoning: 'closed', json });
      const { constraint } = await pool.open({ tenant: '', source, outputPrefix: '', choiceCount: 1, field: 'schema' });
      return { ...request, constraint };
    }),
  );
  const step = await measurePerStep(engine, requests, TIMED_STEP_COUNT, async () => {
    const { generatedTokens, acceptedDraftTokens } = engine.getStats();
    const wallMs = performance.now();
    const [engineMs, workersMs] = await Promise.all([sumCpuMs(workers.slice(0, 1)), sumCpuMs(workers.slice(1))]);
    return { generatedTokens, acceptedDraftTokens, wallMs, engineMs, workersMs };
  });
  await engine.close();
  return {
    schema: name,
    drafts: speculation,
    'forward pass, ms': runner.forwardPassMs,
    'engine, ms': roundTo(step.engineMs, 3),
    'grammar workers, ms': roundTo(step.workersMs, 2),
    workers: pool.threadCount,
    'late, %': roundTo(100 - (100 * (step.generatedTokens - step.acceptedDraftTokens)) / DEVICE_STREAM_COUNT, 1),
    'step, ms': roundTo(step.wallMs, 2),
    tokens: Math.round(step.generatedTokens),
  };
}

function selectDeviceCases(): DeviceCase[] {
  const indices = flags.rows?.split(',').map(Number) ?? [...DEVICE_CASES.keys()];
  if (indices.every((index) => index in DEVICE_CASES)) return indices.map((index) => DEVICE_CASES[index]!);
  throw new Error(`--rows must list indices from 0 to ${DEVICE_CASES.length - 1}, but is ${flags.rows}.`);
}

async function measureDeviceSampling(model: string): Promise<object[]> {
  const tokenizer = await loadTokenizer((await locateModel(model, { includeWeights: false })).directory);
  const { bytes, offsets, specialTokenIds } = tokenizer.tokenTable;
  const vocabularySize = offsets.length - 1;
  const vocabulary = { size: vocabularySize, bytes, offsets, nonTextTokenIds: specialTokenIds, stopTokenIds: [] };
  console.log(`Per step of ${DEVICE_STREAM_COUNT} streams, with a vocabulary of ${vocabularySize} tokens:`);
  const table: object[] = [];
  for (const deviceCase of selectDeviceCases()) {
    const { forwardPassMs = FORWARD_PASS_MS, createOutput = () => createPeopleJson(PERSON_COUNT) } = deviceCase;
    const encodeOutput = () => tokenizer.encodeText(createOutput(), { addSpecialTokens: false }, '');
    const outputsBySeed = await Promise.all(createArray(DEVICE_STREAM_COUNT, encodeOutput));
    const runner = { ...runnerLimits, vocabularySize, forwardPassMs, outputsBySeed };
    const pool = new GrammarPool(vocabulary);
    table.push(await measureDeviceCase(runner, pool, deviceCase));
    await pool.close();
  }
  return table;
}

const { table = flags.rows && 'async' } = flags;
if (table !== 'async') console.table(await measureHostSampling());
if (table !== 'sync') console.table(await measureDeviceSampling(positionals[0] ?? DEFAULT_VOCABULARY_MODEL));
