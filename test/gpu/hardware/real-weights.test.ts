// Logprobs of real weights: against the CPU in f32, and against the same device with another batch or cache state.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import {
  assertGenerationsMatch,
  assertGenerationsWithinDrift,
  assertWithinDrift,
  isRecordedModel,
} from '../../support/gpu/drift-bound.ts';
import { createPrompt } from '../../support/gpu/prompts.ts';
import { assertIntendedKernels, startDeviceServer, startReferenceServer } from '../../support/gpu/server.ts';
import { kernelSets, modelDirectory, reduced } from '../../support/gpu/settings.ts';

/** Lengths are in tokens. Teacher forcing crosses a page boundary at every page size, and the hits end inside a page. */
const SIZES = reduced
  ? {
      text: 160,
      forced: [120, 136],
      greedyCount: 1,
      promptCount: 2,
      prompt: 40,
      output: 6,
      sharedPrefix: 140,
      streamCount: 3,
      streamOutput: 3,
    }
  : {
      text: 1280,
      forced: [992, 1056],
      greedyCount: 4,
      promptCount: 16,
      prompt: 300,
      output: 64,
      sharedPrefix: 900,
      streamCount: 32,
      streamOutput: 12,
    };
const POOL_FLAGS = ['--kv-tokens', 16_384];
const CHAT = {
  messages: [{ role: 'user', content: 'What is the capital of France?' }],
  max_tokens: 12,
  temperature: 0,
};

const { maxModelLength } = readModelSpec(modelDirectory);
const textTokens = createPrompt(0, Math.min(SIZES.text, maxModelLength - 1));
const prompts = Array.from({ length: SIZES.promptCount }, (_, index) => createPrompt(61 * index, SIZES.prompt + index));

/** Row `i` is the distribution of token `i`, so row 0 is null. */
const getPromptLogprobs = async (server) =>
  (await server.complete(textTokens, { echo: true, cache_salt: 'text' })).rows;

/** One at a time, so that each is alone in its steps. */
async function generateEach(server, promptList, getFields) {
  const generations = [];
  for (const [index, prompt] of promptList.entries()) generations.push(await server.complete(prompt, getFields(index)));
  return generations;
}

const generateGreedy = (server) =>
  generateEach(server, prompts.slice(0, SIZES.greedyCount), () => ({ max_tokens: SIZES.output, cache_salt: 'greedy' }));

const requestChatContent = async (server) =>
  (await server.postJson('/v1/chat/completions', CHAT)).choices[0].message.content;

async function computeReference() {
  await using server = await startReferenceServer(['--kv-tokens', 4096]);
  return {
    textRows: await getPromptLogprobs(server),
    generations: await generateGreedy(server),
    // A base model has no chat template.
    chatContent: await requestChatContent(server).catch((error) => error.message),
  };
}

// It runs beside the first tests, which do not need it. Those that do will report its failure.
const referencePromise = computeReference();
referencePromise.catch(() => {});

function defineTests(kernelSet) {
  const { name } = kernelSet;
  let server;
  before(async () => {
    server = await startDeviceServer(kernelSet, POOL_FLAGS);
  });
  after(() => server?.[Symbol.asyncDispose]());

  test('the intended kernels run', () => assertIntendedKernels(server, kernelSet));

  test('a cache hit matches the same prompt cold', async () => {
    const getFields = (index) => ({ max_tokens: SIZES.output, cache_salt: `hit ${index}` });
    const [cold, warm] = [[], []];
    for (const [index, prompt] of prompts.entries()) {
      for (const results of [cold, warm]) results.push(await server.complete(prompt, getFields(index)));
    }
    assertGenerationsMatch(kernelSet, 'warm against cold', cold, warm);
    assert.deepEqual(
      prompts.map((_, index) => [cold[index].cachedTokenCount, warm[index].cachedTokenCount]),
      prompts.map((prompt) => [0, prompt.length - 1]),
    );
  });

  test('a hit on KV from one-token steps, as decoding writes it, matches the same prompt cold', async () => {
    const prefixes = Array.from({ length: SIZES.output }, (_, index) => createPrompt(0, SIZES.sharedPrefix + index));
    const warm = (await generateEach(server, prefixes, () => ({ cache_salt: 'one by one' }))).at(-1);
    const cold = await server.complete(prefixes.at(-1), { cache_salt: 'at once' });
    assertGenerationsMatch(kernelSet, 'one-token steps against one prefill', [cold], [warm]);
    assert.deepEqual([cold.cachedTokenCount, warm.cachedTokenCount], [0, prefixes.at(-1).length - 1]);
  });

  test('batched sequences on a shared prefix match the same sequences unbatched', async () => {
    const { streamCount, streamOutput, sharedPrefix } = SIZES;
    const prefix = createPrompt(0, sharedPrefix);
    const streams = Array.from({ length: streamCount }, (_, index) => [
      ...prefix,
      ...createPrompt(29 * index, 2 + index).slice(1),
    ]);
    // The reduced run cannot afford to compute the prefix again for each stream.
    const getSalt = (index) => (reduced ? 'alone' : `alone ${index}`);
    const unbatched = await generateEach(server, streams, (index) => ({
      max_tokens: streamOutput,
      cache_salt: getSalt(index),
    }));
    await server.complete(prefix, { cache_salt: 'shared' });
    const stepsBefore = (await server.readMetrics()).reprise_steps_total;
    const batched = await server.complete(streams, { max_tokens: streamOutput, cache_salt: 'shared' });
    const stepCount = (await server.readMetrics()).reprise_steps_total - stepsBefore;
    assertGenerationsMatch(
      kernelSet,
      `${streamCount} streams in ${stepCount} steps against unbatched`,
      unbatched,
      batched.outputs,
    );
    assert.ok(batched.cachedTokenCount >= streamCount * sharedPrefix, `cached_tokens is ${batched.cachedTokenCount}`);
    assert.ok(stepCount < streamCount * streamOutput, `The streams were not batched: stepCount is ${stepCount}`);
  });

  test('prompt logprobs match the CPU in f32', async () => {
    const rows = await getPromptLogprobs(server);
    const { textRows } = await referencePromise;
    const rowPairs = textRows.map((row, index) => [row, rows[index]]).slice(1);
    assertWithinDrift(`${name}: prompt logprobs against the CPU`, rowPairs);
  });

  test('teacher-forced decode logprobs match the CPU in f32', async () => {
    // Each prompt adds one token to the one before, which is cached, so each but the first is one decode step.
    const [start, end] = [SIZES.forced[0], Math.min(SIZES.forced[1], textTokens.length)];
    const prefixes = Array.from({ length: end - start }, (_, index) => textTokens.slice(0, start + index));
    const steps = await generateEach(server, prefixes, () => ({ cache_salt: 'forced' }));
    const { textRows } = await referencePromise;
    const rowPairs = steps.map(({ rows }, index) => [textRows[start + index], rows[0]]);
    assertWithinDrift(`${name}: teacher-forced decode against the CPU`, rowPairs);
    assert.deepEqual(
      steps.map(({ cachedTokenCount }) => cachedTokenCount),
      prefixes.map((prefix, index) => (index === 0 ? 0 : prefix.length - 1)),
    );
  });

  test('greedy decoding matches the CPU in f32', async () => {
    const generations = await generateGreedy(server);
    assertGenerationsWithinDrift(
      `${name}: decoding against the CPU`,
      (await referencePromise).generations,
      generations,
    );
  });

  test('a chat completion has the expected content', async (context) => {
    const { chatContent } = await referencePromise;
    if (!isRecordedModel && !chatContent.includes('Paris'))
      return context.skip(`The CPU's response is: ${chatContent}`);
    const content = await requestChatContent(server);
    console.log(`${name}: chat response ${JSON.stringify(content)}`);
    assert.match(content, /Paris/);
  });
}

describe('real weights', { concurrency: true }, () => {
  for (const kernelSet of kernelSets) describe(kernelSet.name, { concurrency: 1 }, () => defineTests(kernelSet));
});
