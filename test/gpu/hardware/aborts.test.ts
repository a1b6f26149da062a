// Clients that disconnect in prefill and in decode, on a pool that is too small for them all.
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import { assertGenerationsMatch } from '../../support/gpu/drift-bound.ts';
import { createPrompt } from '../../support/gpu/prompts.ts';
import { assertIntendedKernels, startDeviceServer } from '../../support/gpu/server.ts';
import { kernelSets, modelDirectory, reduced } from '../../support/gpu/settings.ts';

/** Lengths are in tokens. */
const POOL_TOKENS = reduced ? 256 : 2048;
/** A GPU can prefill one prompt before a disconnect arrives, so each request has several, in small steps. */
const PREFILL = reduced
  ? { abortCount: 1, promptCount: 2, prompt: 100, step: 16, output: 4 }
  : { abortCount: 5, promptCount: 16, prompt: 700, step: 32, output: 16 };
/** The prompts fill the pool, so decoding them together must preempt. */
const STRESS = reduced
  ? { promptCount: 2, prompt: 124, step: 64, output: 16, roundCount: 1, clientCount: 5, maxChunkCount: 12 }
  : { promptCount: 8, prompt: 250, step: 256, output: 64, roundCount: 3, clientCount: 60, maxChunkCount: 120 };
const MAX_PREFILL_ATTEMPTS = 10 * PREFILL.abortCount;
const METRICS_TIMEOUT_MS = 30_000;
const STRESS_SALT = 'stress';

/** Far more than any client reads, so that only its disconnect ends a request. */
const abortedMaxTokens = Math.min(POOL_TOKENS, readModelSpec(modelDirectory).maxModelLength) - STRESS.prompt;
const prompts = Array.from({ length: STRESS.promptCount }, (_, index) => createPrompt(101 * index, STRESS.prompt));

async function waitForMetrics(server, condition, isMet) {
  const deadlineMs = performance.now() + METRICS_TIMEOUT_MS;
  for (;;) {
    const metrics = await server.readMetrics();
    if (isMet(metrics)) return metrics;
    assert.ok(
      performance.now() < deadlineMs,
      `Timed out waiting for ${condition}: ${JSON.stringify(getState(metrics))}`,
    );
    await sleep(1);
  }
}

function getState(metrics) {
  const [running, waiting] = ['running', 'waiting'].map((state) => metrics[`reprise_sequences{state="${state}"}`]);
  const [activePages, cachedPages, freePages] = ['active', 'cached', 'free'].map(
    (state) => metrics[`reprise_kv_pages{state="${state}"}`],
  );
  return { running, waiting, activePages, cachedPages, freePages };
}

function waitUntilIdle(server) {
  return waitForMetrics(server, 'an idle engine', (metrics) => {
    const { running, waiting } = getState(metrics);
    return running === 0 && waiting === 0;
  });
}

/** Opens a stream, and closes its connection once `waitForTrigger(response)` resolves. */
async function abortStream(server, fields, waitForTrigger) {
  const controller = new AbortController();
  const body = { stream: true, ignore_eos: true, temperature: 1, ...fields };
  const response = await server.post('/v1/completions', body, controller.signal);
  await waitForTrigger(response).finally(() => controller.abort());
}

async function readChunks(response, chunkCount) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let text = '';
  while (text.split('\n\n').length <= chunkCount) {
    const { done, value } = await reader.read();
    assert.ok(!done, `The stream ended before chunk ${chunkCount}: ${text.slice(-300)}`);
    text += value;
  }
}

/** Disconnects once prefill has started. Returns how many prompt tokens had been computed by the end. */
async function abortInPrefill(server, fields) {
  const getComputedCount = (metrics) => metrics.reprise_computed_tokens_total;
  const initialCount = getComputedCount(await server.readMetrics());
  await abortStream(server, fields, () =>
    waitForMetrics(server, 'prefill to start', (metrics) => getComputedCount(metrics) > initialCount),
  );
  return getComputedCount(await waitUntilIdle(server)) - initialCount;
}

/** Clients with one to three choices. Some disconnect on the response's headers, while queued or in prefill. */
function startAbortingClients(server) {
  return Array.from({ length: STRESS.clientCount }, (_, index) => {
    // Half share pages with the requests that are checked. The others keep the pool full.
    const salt = index % 16 < 8 ? STRESS_SALT : `client ${index}`;
    const fields = { prompt: prompts[index % prompts.length], n: 1 + (index % 3), seed: index, cache_salt: salt };
    const chunkCount = index % 5 === 4 ? 0 : 1 + ((17 * (index + 1)) % STRESS.maxChunkCount);
    return abortStream(server, { ...fields, max_tokens: abortedMaxTokens }, (response) =>
      readChunks(response, chunkCount),
    );
  });
}

async function testPrefillAborts(server, kernelSet) {
  const generate = (prompt, salt) => server.complete(prompt, { max_tokens: PREFILL.output, cache_salt: salt });
  const [computedCounts, resumed, uninterrupted] = [[], [], []];
  for (let attempt = 0; attempt < MAX_PREFILL_ATTEMPTS && resumed.length < PREFILL.abortCount; attempt++) {
    const salt = `prefill ${attempt}`;
    const longPrompts = Array.from({ length: PREFILL.promptCount }, (_, index) =>
      createPrompt(37 * attempt + 53 * index, PREFILL.prompt),
    );
    computedCounts.push(await abortInPrefill(server, { prompt: longPrompts, max_tokens: 1, cache_salt: salt }));
    const prompt = longPrompts[Math.floor(computedCounts.at(-1) / PREFILL.prompt)];
    const generation = prompt && (await generate(prompt, salt));
    // Only a disconnect that came inside a prompt counts.
    const cachedCount = generation?.cachedTokenCount ?? 0;
    if (cachedCount < PREFILL.step / 2 || cachedCount === PREFILL.prompt - 1) continue;
    resumed.push(generation);
    uninterrupted.push(await generate(prompt, `uninterrupted ${attempt}`));
  }
  const totalTokens = PREFILL.promptCount * PREFILL.prompt;
  console.log(`${kernelSet.name}: prefills of ${totalTokens} tokens stopped after ${computedCounts.join(', ')}`);
  assert.equal(resumed.length, PREFILL.abortCount, 'Too few disconnects left a prompt partly cached');
  assertGenerationsMatch(kernelSet, 'resumed prefills', uninterrupted, resumed);
}

async function testConcurrentAborts(server, kernelSet) {
  const generate = (prompt, salt) => server.complete(prompt, { max_tokens: STRESS.output, cache_salt: salt });
  async function generateRounds(roundCount) {
    const outputs = [];
    for (let round = 0; round < roundCount; round++) outputs.push(...(await generate(prompts, STRESS_SALT)).outputs);
    return outputs;
  }
  const baselines = [];
  for (const prompt of prompts) baselines.push(await generate(prompt, 'baseline'));
  const [concurrentOutputs] = await Promise.all([generateRounds(STRESS.roundCount), ...startAbortingClients(server)]);
  const metrics = await waitUntilIdle(server);
  const [cancelled, failed] = ['cancelled', 'failed'].map(
    (outcome) => metrics[`reprise_request_seconds_count{outcome="${outcome}"}`],
  );
  const preemptions = metrics.reprise_preemptions_total;
  console.log(`${kernelSet.name}: stress test ${JSON.stringify({ cancelled, failed, preemptions })}`);
  const actual = [...concurrentOutputs, ...(await generateRounds(1))];
  const expected = actual.map((_, index) => baselines[index % baselines.length]);
  assertGenerationsMatch(kernelSet, 'during and after the stress test', expected, actual);
  assert.deepEqual({ cancelled, failed }, { cancelled: STRESS.clientCount, failed: 0 });
  assert.ok(preemptions > 0, 'The stress test caused no preemption');
}

/** Runs `scenario` on a new server, and then looks for leaks, even if it failed. */
async function runScenario(context, kernelSet, flags, scenario) {
  await using server = await startDeviceServer(kernelSet, ['--kv-tokens', POOL_TOKENS, ...flags]);
  const initialState = getState(await server.readMetrics());
  await context.test('outputs are unchanged', () => scenario(server, kernelSet));
  await context.test('no page has leaked', async () => {
    const idleState = getState(await waitUntilIdle(server));
    await server.postJson('/reset_prefix_cache', {});
    const resetState = getState(await server.readMetrics());
    console.log(`${kernelSet.name}: idle ${JSON.stringify(idleState)}, after a reset ${JSON.stringify(resetState)}`);
    assert.equal(idleState.activePages, 0);
    assert.deepEqual(resetState, initialState);
  });
  assertIntendedKernels(server, kernelSet);
}

describe('aborts', { concurrency: reduced ? 1 : true }, () => {
  for (const kernelSet of kernelSets) {
    test(`${kernelSet.name}: disconnects in prefill`, (context) =>
      runScenario(context, kernelSet, ['--step-tokens', PREFILL.step], testPrefillAborts));
    // With a tier, disconnects also interrupt saves and loads.
    test(`${kernelSet.name}: concurrent disconnects`, (context) =>
      runScenario(context, kernelSet, ['--step-tokens', STRESS.step, '--host-cache', '1GiB'], testConcurrentAborts));
  }
});
