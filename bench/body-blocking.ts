// The maximum time for which one request blocks each shared thread, in thread CPU time:
// node bench/body-blocking.ts [--scales 1,0.125] [--template qwen3] [--match REGEX]
// Uses the real tokenizer, chat template, HTTP server and engine thread, with the null runner.
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { syncBuiltinESMExports } from 'node:module';
import { devNull } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { parseArgs } from 'node:util';
import threads from 'node:worker_threads';
import { startBlockingProbe } from './support/blocking-probe.ts';
import type { NullRunnerOptions } from './support/null-runner.ts';
import { printMarkdownRow } from './support/tables.ts';
import { createLargeBodyRequests } from './support/worst-case-requests.ts';
import { createLargeResponseRequests } from './support/worst-case-responses.ts';

interface ClientConfig {
  readonly url: string;
  readonly scales: string;
  readonly match: string;
  readonly maxBlockingUs: Int32Array;
}

const MAX_MAIN_THREAD_BLOCKING_MS = 100;
/** After `main`, these are the base names of worker modules. */
const THREAD_NAMES = ['main', 'tokenizer-worker', 'engine-worker'];
/** The smaller scales are just under the sizes at which work moves to a task thread. */
const DEFAULT_SCALES = '1,0.125,0.03,0.008';
const HEADERS = { 'content-type': 'application/json', authorization: 'Bearer key' };

/** Runs on a separate thread, so that building requests and reading responses is not measured. */
async function runClient({ url, scales, match, maxBlockingUs }: ClientConfig): Promise<void> {
  printMarkdownRow(['Body', 'Scale', 'KiB', 'Status', ...THREAD_NAMES]);
  console.log('|---|--:|--:|--:|--:|--:|--:|');
  let overallMaxMs = THREAD_NAMES.map(() => 0);
  for (const scale of scales.split(',').map(Number)) {
    for (const { name, path, createBody } of [
      ...createLargeBodyRequests(scale),
      ...createLargeResponseRequests(scale),
    ]) {
      if (!new RegExp(match).test(name)) continue;
      const body = Buffer.from(createBody());
      maxBlockingUs.fill(0);
      const status = await sendBody(url, path, body);
      const blockingMs = Array.from(maxBlockingUs, (microseconds) => Math.round(microseconds / 1000));
      overallMaxMs = overallMaxMs.map((maxMs, index) => Math.max(maxMs, blockingMs[index]!));
      printMarkdownRow([name, scale, body.length >> 10, status, ...blockingMs]);
    }
  }
  threads.parentPort!.postMessage(overallMaxMs);
}

/** Also waits for the request's cache explanation. A stored response is also retrieved and continued. */
async function sendBody(url: string, path: string, body: Buffer<ArrayBuffer>): Promise<number | 'closed'> {
  const sendRequest = async (requestPath: string, options?: RequestInit) => {
    const response = await fetch(url + requestPath, { headers: HEADERS, ...options });
    // If a request fails after keep-alive whitespace has been sent, the server closes the connection.
    const text = await response.text().catch(() => undefined);
    return text === undefined ? { status: 'closed' as const, text: '' } : { status: response.status, text };
  };
  const headers = { ...HEADERS, 'idempotency-key': randomUUID(), 'x-reprise-semantic-cache': 'on' };
  const { status, text } = await sendRequest(path, { method: 'POST', headers, body });
  const [responseId] = /resp_\w+/.exec(text) ?? [];
  if (responseId) {
    await sendRequest(`/v1/responses/${responseId}`);
    await sendRequest(`/v1/responses/${responseId}/input_items`);
    const followUp = { previous_response_id: responseId, input: 'a', max_output_tokens: 1 };
    await sendRequest('/v1/responses', { method: 'POST', body: JSON.stringify(followUp) });
  }
  await sendRequest('/cache/requests?limit=1');
  await sleep(20);
  return status;
}

/** The server starts workers with an empty `execArgv`, so `Worker` is patched to preload the probe. */
function installProbes(maxBlockingUs: Int32Array): void {
  startBlockingProbe({ maxBlockingUs, threadIndex: 0 });
  const execArgv = ['--import', import.meta.resolve('./support/blocking-probe.ts')];
  threads.Worker = class extends threads.Worker {
    constructor(path: string | URL, options?: threads.WorkerOptions) {
      const threadIndex = THREAD_NAMES.findIndex((name) => String(path).endsWith(`${name}.ts`));
      threads.setEnvironmentData('blockingProbe', threadIndex > 0 ? { maxBlockingUs, threadIndex } : undefined);
      super(path, threadIndex > 0 ? { ...options, execArgv } : options);
    }
  };
  syncBuiltinESMExports();
}

async function startBenchServer(template: string) {
  const { DEFAULT_MODEL, locateModel } = await import('../src/model/locate-model.ts');
  const { resolvePackagePath } = await import('../src/common/package-path.ts');
  const { startServer } = await import('../src/server/start-server.ts');
  const embedding = { vector: new Float32Array(384).map(Math.random), tokenCount: 1, hasUnknownTokens: false };
  // As with the real model, a text longer than `maxTokens` has no embedding.
  const embed = (text: string, maxTokens: number) => sleep(0, text.length <= 2 * maxTokens ? embedding : undefined);
  const runner: NullRunnerOptions = { maxModelLength: 2 ** 18, pageCount: 2 ** 16, maxBatchTokens: 2048 };
  return startServer({
    model: (await locateModel(DEFAULT_MODEL, { includeWeights: false, env: process.env })).directory,
    chatTemplatePath: resolvePackagePath(`test/fixtures/text/${template}/chat_template.jinja`),
    port: 0,
    apiKeys: [{ tenant: 'tenant', key: 'key' }],
    runnerModule: import.meta.resolve('./support/probed-runner.ts'),
    runner,
    usage: 'vendor',
    partitionByCacheKey: true,
    responseCache: true,
    semanticCache: true,
    loadEmbedder: async () => ({ embed, async close() {} }),
    tracePath: devNull,
    writeLog() {},
  });
}

if (threads.isMainThread) {
  const { values: flags } = parseArgs({
    options: {
      scales: { type: 'string', default: DEFAULT_SCALES },
      template: { type: 'string', default: 'qwen3' },
      match: { type: 'string', default: '' },
    },
  });
  const maxBlockingUs = new Int32Array(new SharedArrayBuffer(4 * THREAD_NAMES.length));
  installProbes(maxBlockingUs);
  const server = await startBenchServer(flags.template);
  const workerData: ClientConfig = { ...flags, url: server.url, maxBlockingUs };
  const client = new threads.Worker(import.meta.filename, { workerData });
  const [maxMs] = (await once(client, 'message')) as [number[]];
  await server.close();
  console.log(`Maximum blocking time: ${THREAD_NAMES.map((name, index) => `${name} ${maxMs[index]} ms`).join(', ')}.`);
  if (maxMs[0]! > MAX_MAIN_THREAD_BLOCKING_MS) process.exitCode = 1;
} else await runClient(threads.workerData);
