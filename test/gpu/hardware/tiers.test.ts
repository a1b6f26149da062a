// Pages that are offloaded to the host tier or the disk tier, and loaded again.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { mkdtempDisposableSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { describe, test } from 'node:test';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { computeMaxDifference, pairGeneratedRows } from '../../support/gpu/divergence.ts';
import { createPrompt } from '../../support/gpu/prompts.ts';
import { assertIntendedKernels, startDeviceServer } from '../../support/gpu/server.ts';
import { kernelSets, reduced } from '../../support/gpu/settings.ts';

/** A multiple of every page size. */
const POOL_TOKENS = reduced ? 256 : 1024;
/** At full size, the second ends at a page boundary and the others inside a page. */
const PREFIX_LENGTHS = reduced ? [140] : [700, 512, 301, 90];
const OUTPUT_TOKENS = reduced ? 4 : 24;
const FLUSH_TIMEOUT_MS = 60_000;
/** The same KV in steps of the same shape gives the same logits. This allows only for the order of softmax's f32 sum. */
const MAX_LOGPROB_DIFFERENCE = 1e-4;

/** Each is a stored prefix and one token more, so a hit has the same length from the pool and from a tier. */
const prompts = PREFIX_LENGTHS.map((length, index) => createPrompt(211 * index, length + 1));

function startTierServer(kernelSet, tierFlags) {
  const options = { command: [resolvePackagePath('test/support/gpu/tier-server.ts')], ipc: true };
  // Drafts make the steps' shapes vary between runs, which changes the logits of kernels that are not batch-invariant.
  const draftFlags = kernelSet.fusedKernels ? [] : ['--no-speculation'];
  return startDeviceServer(kernelSet, ['--kv-tokens', POOL_TOKENS, ...draftFlags, ...tierFlags], options);
}

/** Waits for the saves too, since a page that is evicted before its save is not saved. */
async function completeAndFlush(server, prompt, fields) {
  const generation = await server.complete(prompt, fields);
  server.child.send('flush');
  await once(server.child, 'message', { signal: AbortSignal.timeout(FLUSH_TIMEOUT_MS) });
  return generation;
}

const generate = (server, index) =>
  completeAndFlush(server, prompts[index], { max_tokens: OUTPUT_TOKENS, cache_salt: `prefix ${index}` });

/** Computes and saves each prefix, and returns the generations that hit them in the pool. */
async function storePrefixes(server) {
  const poolHits = [];
  for (const [index, prompt] of prompts.entries()) {
    await completeAndFlush(server, prompt.slice(0, -1), { cache_salt: `prefix ${index}` });
    poolHits.push(await generate(server, index));
  }
  assert.deepEqual(
    poolHits.map(({ cachedTokenCount }) => cachedTokenCount),
    PREFIX_LENGTHS,
  );
  return poolHits;
}

/** A prompt that needs every page overwrites all that the pool held. */
const overwritePool = (server) =>
  completeAndFlush(server, createPrompt(500, POOL_TOKENS - 1), { cache_salt: 'filler' });

/** Generates from every prefix again, passes the results to `compare`, and asserts that `tier` supplied them all. */
async function checkTierHits(server, tier, label, compare) {
  const tierHits = [];
  for (const index of prompts.keys()) tierHits.push(await generate(server, index));
  const metrics = await server.readMetrics();
  const [loaded, failures, corrupt] = ['loaded_tokens', 'failures', 'corrupt_entries'].map(
    (name) => metrics[`reprise_tier_${name}_total{tier="${tier}"}`],
  );
  const actual = { cached: tierHits.map(({ cachedTokenCount }) => cachedTokenCount), loaded, failures, corrupt };
  console.log(`${label}: ${JSON.stringify(actual)}`);
  compare(label, tierHits);
  const totalTokens = PREFIX_LENGTHS.reduce((a, b) => a + b);
  assert.deepEqual(actual, { cached: PREFIX_LENGTHS, loaded: totalTokens, failures: 0, corrupt: 0 });
}

const createExactComparison = (poolHits) => (label, tierHits) => {
  const rowPairs = poolHits.flatMap((poolHit, index) => pairGeneratedRows(poolHit, tierHits[index]));
  const difference = Math.max(...rowPairs.map(([expected, actual]) => computeMaxDifference(expected, actual)));
  const summary = `${label}: ${rowPairs.length} rows, max logprob difference from a pool hit ${difference}`;
  console.log(summary);
  assert.ok(difference <= MAX_LOGPROB_DIFFERENCE, summary);
};

async function testHostTier(kernelSet) {
  await using server = await startTierServer(kernelSet, ['--host-cache', '1GiB']);
  const poolHits = await storePrefixes(server);
  await overwritePool(server);
  await checkTierHits(server, 'host', `${kernelSet.name}: host tier`, createExactComparison(poolHits));
  assertIntendedKernels(server, kernelSet);
}

async function testDiskTier(context, kernelSet, otherKernelSet) {
  using directory = mkdtempDisposableSync(join(tmpdir(), 'reprise-tiers-'));
  /** Each server ends by SIGKILL. A subtest that fails does not stop the next. */
  const testOnNewServer = (title, serverKernelSet, run) =>
    context.test(title, async () => {
      await using server = await startTierServer(serverKernelSet, ['--data-dir', directory.path]);
      await run(server, `${kernelSet.name}: disk tier ${title}`);
      assertIntendedKernels(server, serverKernelSet);
    });

  let poolHits;
  await testOnNewServer('after eviction', kernelSet, async (server, label) => {
    poolHits = await storePrefixes(server);
    await overwritePool(server);
    await checkTierHits(server, 'disk', label, createExactComparison(poolHits));
  });
  await testOnNewServer('after SIGKILL', kernelSet, (server, label) =>
    checkTierHits(server, 'disk', label, createExactComparison(poolHits)),
  );
  if (otherKernelSet === kernelSet) return;
  await testOnNewServer(`is not used by the ${otherKernelSet.name} kernels`, otherKernelSet, async (server) => {
    for (const index of prompts.keys()) assert.equal((await generate(server, index)).cachedTokenCount, 0);
  });
  await testOnNewServer('after a start with other kernels', kernelSet, (server, label) =>
    checkTierHits(server, 'disk', label, createExactComparison(poolHits)),
  );
}

describe('tiers', { concurrency: reduced ? 1 : true }, () => {
  for (const [index, kernelSet] of kernelSets.entries()) {
    const otherKernelSet = kernelSets[(index + 1) % kernelSets.length];
    test(`${kernelSet.name}: pages are loaded from the host tier`, () => testHostTier(kernelSet));
    test(`${kernelSet.name}: pages are loaded from the disk tier`, (context) =>
      testDiskTier(context, kernelSet, otherKernelSet));
  }
});
