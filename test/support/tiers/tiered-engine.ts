import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { expect, onTestFinished } from 'vitest';
import { startEngine } from '../../../src/engine/start-engine.ts';
import { loadRunner } from '../../../src/runner/load-runner.ts';
import { createSeededRandom } from '../engine/cache-checks.ts';
import { createEngineRequest, startLocalEngine, trackRequest } from '../local-engine.ts';

export const PAGE_SIZE = 128;

/** Prompts with different seeds below 256 have no common prefix. */
export const createPrompt = (seed, length) => [seed, ...createSeededRandom(seed).nextTokens(length - 1, 256)];

/** Returns the paths of a data directory's page files, excluding child lists. */
export function listPageFiles(dataDirectory) {
  const directory = join(dataDirectory, 'pages');
  return readdirSync(directory)
    .filter((name) => /-[\da-f]{64}$/.test(name))
    .sort()
    .map((name) => join(directory, name));
}

const buildRequest = (tokens, options) =>
  createEngineRequest(tokens, { maxTokens: 6, topLogprobs: 5, sampling: { temperature: 0.9, seed: 5 }, ...options });

/**
 * Starts an engine with tiers on a real CPU runner, until the test ends. `generate` asserts that the tokens and
 * logprobs equal those of an engine with no prefix cache, and resolves after the tiers are flushed.
 */
export async function startTieredEngine(runnerOptions, tiers, options = {}) {
  const runner = { device: 'cpu', threads: 1, kvTokens: 8 * PAGE_SIZE, ...runnerOptions };
  const started = await startEngine({
    runner,
    tiers: { loadMarginMs: Infinity, ...tiers },
    prefixCache: true,
    speculation: false,
    maxQueue: 64,
    ...options,
  });
  const { engine } = started;
  const referenceEngine = startLocalEngine(loadRunner(runner).runner, { prefixCache: false });
  onTestFinished(() => Promise.all([engine.close(), referenceEngine.close()]));

  async function generate(tokens, requestOptions = {}) {
    const output = await trackRequest(engine, buildRequest(tokens, requestOptions)).done;
    const reference = await trackRequest(referenceEngine, buildRequest(tokens, { ...requestOptions, leases: [] })).done;
    expect(output.failure ?? reference.failure).toBeUndefined();
    expect([output.tokens, output.logprobs]).toStrictEqual([reference.tokens, reference.logprobs]);
    await engine.flushTiers();
    return { ...output.started, tokens: output.tokens[0] };
  }
  const getTierStats = (name) => engine.getStats().tiers.find((stats) => stats.name === name);
  return { ...started, generate, getTierStats };
}
