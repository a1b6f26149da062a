// The latency that constrained decoding adds to its own request and to a concurrent stream:
// node bench/constrained.ts [MODEL]
import OpenAI from 'openai';
import { startServer } from '../src/server/start-server.ts';
import { roundTo } from './support/tables.ts';
import { computeMedian } from './support/timing.ts';

/** Returns extra fields for a request body. */
type FieldFactory = () => object;

const STREAM_TOKENS = 40;
const ROUND_COUNT = 3;

const server = await startServer({ model: process.argv[2], port: 0, speculation: false });
const client = new OpenAI({ baseURL: `${server.url}/v1`, apiKey: 'unused' });

function buildBody(content: string, fields: object) {
  return { model: 'any', messages: [{ role: 'user' as const, content }], temperature: 0, ...fields };
}

function sendListRequest(createFields: FieldFactory, maxTokens: number, signal?: AbortSignal) {
  const body = buildBody('List fruits as JSON.', { ...createFields(), max_tokens: maxTokens });
  return client.chat.completions.create(body, { signal });
}

function createSchemaFields(key: string): object {
  const items = { type: 'object', properties: { [key]: { type: 'string' } }, required: [key] };
  const schema = { type: 'array', items, minItems: 100 };
  return { response_format: { type: 'json_schema', json_schema: { name: 'list', schema } } };
}

let schemaCount = 0;
const CASES = {
  unconstrained: () => ({ ignore_eos: true }),
  'a cached schema': () => createSchemaFields('fruit'),
  'a new schema': () => createSchemaFields(`fruit${schemaCount++}`),
} satisfies Record<string, FieldFactory>;

/** The inter-token latencies of an unconstrained stream, while requests with `createFields` run back to back. */
async function measureInterTokenMs(createFields: FieldFactory): Promise<number[]> {
  const abortController = new AbortController();
  const { signal } = abortController;
  const backgroundLoad = (async () => {
    while (!signal.aborted) await sendListRequest(createFields, 30, signal);
  })().catch((error) => {
    if (!signal.aborted) throw error;
  });
  const timesMs: number[] = [];
  const body = buildBody('Tell a story.', { ignore_eos: true, max_tokens: STREAM_TOKENS });
  for await (const _ of await client.chat.completions.create({ ...body, stream: true }))
    timesMs.push(performance.now());
  abortController.abort();
  await backgroundLoad;
  return timesMs.slice(1, STREAM_TOKENS).map((timeMs, index) => timeMs - timesMs[index]!);
}

async function measureTtftMs(createFields: FieldFactory): Promise<number> {
  const startMs = performance.now();
  await sendListRequest(createFields, 1);
  return performance.now() - startMs;
}

await measureTtftMs(CASES['a cached schema']);
const runs = Object.entries(CASES).map(([name, createFields]) => ({
  name,
  createFields,
  ttftsMs: [] as number[],
  interTokenMs: [] as number[],
}));
// Interleaved, so that drift in machine speed affects every case equally.
for (let round = 0; round < ROUND_COUNT; round++) {
  for (const { createFields, ttftsMs, interTokenMs } of runs) {
    ttftsMs.push(await measureTtftMs(createFields));
    interTokenMs.push(...(await measureInterTokenMs(createFields)));
  }
}
console.table(
  runs.map(({ name, ttftsMs, interTokenMs }) => ({
    request: name,
    'TTFT, ms': roundTo(computeMedian(ttftsMs), 1),
    'concurrent stream: median ITL, ms': roundTo(computeMedian(interTokenMs), 1),
    'max ITL, ms': roundTo(Math.max(...interTokenMs), 1),
  })),
);
await server.close();
