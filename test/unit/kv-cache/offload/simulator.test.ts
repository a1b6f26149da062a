import { setImmediate } from 'node:timers/promises';
import { expect, test } from 'vitest';
import { countSequencePages } from '../../../../src/common/cache-groups.ts';
import { createSeededRandom } from '../../../support/engine/cache-checks.ts';
import { createRandomGroups } from '../../../support/engine/random-groups.ts';
import { selectSweep } from '../../../support/sweep.ts';
import { delayCopies } from '../../../support/tiers/delay-copies.ts';
import { checkHostTier } from '../../../support/tiers/host-tier-checks.ts';
import { createHookedTier, createMemoryTier, createTieredHarness } from '../../../support/tiers/tiered-harness.ts';

const SCHEDULE_COUNT = selectSweep(8, 20);
const HOST_SCHEDULE_COUNT = selectSweep(4, 20);

/** Returns a tier that randomly delays calls, fails them, and corrupts or swaps entries. */
function createUnreliableTier(random, hasGroups) {
  const tier = createMemoryTier(random.pick(hasGroups ? [80, 400, 4000] : [12, 40, 400]) * 4096);
  return createHookedTier(tier, async (method, key) => {
    for (let delayTicks = random.nextInt(3); delayTicks > 0; delayTicks--) await setImmediate();
    if (method !== 'listKeys' && method !== 'remove' && random.isOneIn(40)) throw new Error('down');
    const entry = method === 'read' && random.isOneIn(15) && tier.index.peek(key);
    if (entry && random.isOneIn(2)) entry[random.nextInt(200)] ^= 1 << random.nextInt(8);
    else if (entry) entry.set(random.pick([...tier.index.values()]));
  });
}

function expectPrefixOfReference(harness, { request, tokens }) {
  for (const [choice, choiceTokens] of tokens.entries()) {
    expect(choiceTokens).toEqual(harness.getReferenceTokens(request, choice).slice(0, choiceTokens.length));
  }
}

/** Fails a page copy or a load from another tier that overwrites a page before the host tier has saved it. */
function checkWrites({ runner, engine }) {
  function wrap(object, name, listPages) {
    const method = object[name].bind(object);
    object[name] = (target, ...args) => {
      expect(listPages(target).filter((page) => engine.hostTier.store.entriesByUnsavedPage.has(page))).toEqual([]);
      method(target, ...args);
    };
  }
  wrap(runner, 'copyPages', (copies) => copies.map(({ to }) => to));
  wrap(runner.transfer, 'write', (page) => [page]);
  if (!runner.transfer.groups) return;
  wrap(runner.transfer.groups, 'writeState', (page) => [page]);
  wrap(runner.transfer.groups, 'writeBlock', ({ fullPage, windowPages = [] }) => [fullPage, ...windowPages]);
}

/** Spares `copyPages`, whose failure ends the engine. */
function injectStepFailures(harness, random) {
  const { runner } = harness;
  const submit = runner.submit.bind(runner);
  runner.submit = (input) => {
    if (input.sequences.length > 0 && random.isOneIn(60))
      harness.failNextStep = random.pick(['submit', 'sample', 'collect']);
    submit(input);
  };
}

async function runSchedule(seed, hasGroups, hasHostTier) {
  const random = createSeededRandom(seed);
  const limits = { pageSize: random.pick([4, 16]), maxBatchTokens: random.pick([24, 128]), maxBatchSequences: 4 };
  limits.pageCount = 192 / limits.pageSize;
  limits.isAsynchronous = seed % 2 === 1;
  if (hasGroups) {
    limits.cacheGroups = createRandomGroups(random);
    limits.pageCount = countSequencePages(limits, 144) + random.pick([0, 8, 16]);
  }
  const options = { speculation: random.isOneIn(2), maxRetentionMs: random.pick([undefined, 5000]) };
  const tiers = Array.from({ length: hasHostTier ? Number(seed % 3 === 0) : 2 }, () =>
    createUnreliableTier(random, hasGroups),
  );
  const pageBytes = 8 * limits.pageSize;
  if (hasHostTier) {
    options.hostCacheBytes = Math.ceil(random.pick([0.4, 1.5, 3, 8]) * limits.pageCount) * pageBytes;
    options.getSpareBytes = () => (random.isOneIn(20) ? random.pick([0, -3, -40]) : 1000) * pageBytes;
  }
  const harness = createTieredHarness(tiers, limits, options);
  const { engine } = harness;
  if (hasHostTier) engine.hostPool.getPollCount = () => random.pick([0, 0, 1, 3]);
  // Splits loads and saves into several batches.
  if (hasHostTier && random.isOneIn(2)) engine.core.connector.getMaxPendingPages = () => 1 + random.nextInt(6);
  if (seed % 4 > 0) delayCopies(harness.runner.transfer, () => random.pick([0, 0, 0, 1, 4]));
  if (hasHostTier) checkWrites(harness);
  if (hasHostTier) injectStepFailures(harness, createSeededRandom(seed + 1000));
  // Leaves every save until just before its page is written.
  if (hasHostTier && seed % 3 === 0) engine.hostTier.store.takeSaves = () => [];
  const prefixes = Array.from({ length: 3 }, () => random.nextTokens(100, 32));
  const [outputs, cancelled, calls] = [[], [], []];
  for (let step = 0; step < 150; step++) {
    const tenant = random.pick(['a', 'a', 'b']);
    if (random.isOneIn(5)) {
      const prompt = [
        ...random.pick(prefixes).slice(0, 20 + random.nextInt(80)),
        ...random.nextTokens(random.nextInt(6), 32),
      ];
      const leases = random.isOneIn(6)
        ? [{ name: 'kept', tokenCount: hasGroups ? 1 + random.nextInt(prompt.length) : 20, ttlMs: 3000 }]
        : [];
      // Later prompts can resume only at a checkpoint.
      const checkpointPositions = [19, 48, 70].filter((position) => position < prompt.length);
      const shape = { maxTokens: random.nextInt(hasGroups ? 38 : 25), choiceCount: random.pick([1, 1, 2]) };
      outputs.push(harness.submit(prompt, { tenant, leases, checkpointPositions, ...shape }));
    }
    if (random.isOneIn(25) && outputs.length > 0) {
      cancelled.push(outputs.pop());
      cancelled.at(-1).handle.cancel();
    }
    if (random.isOneIn(20)) calls.push(engine.deleteLeaseAndPrefix(tenant, 'kept'));
    if (random.isOneIn(100)) calls.push(engine.resetCache(random.pick([tenant, undefined])));
    harness.wallMs += random.nextInt(200);
    harness.step();
    await setImmediate();
  }
  await harness.runUntilSettled(Promise.all([...outputs.map(({ done }) => done), ...calls]));
  await harness.runUntilSettled(engine.flushTiers());
  harness.drain();
  if (hasHostTier) checkHostTier(engine);
  // With cache groups, leases may leave too few pages for a prompt, or for the rest of its output.
  const mayLackPages =
    hasGroups && [...outputs, ...cancelled].some(({ started }) => started?.grantedLeases.some(Boolean));
  for (const output of outputs.filter(({ failureCode }) => failureCode !== 'invalid_request')) {
    const isInjectedFailure = hasHostTier && output.failure === 'The model failed: out of memory';
    if (!isInjectedFailure && mayLackPages)
      expect([undefined, 'context_length_exceeded']).toContain(output.failureCode);
    if (isInjectedFailure || mayLackPages) expectPrefixOfReference(harness, output);
    else harness.assertMatchesReference(output);
  }
  const loads = outputs.filter(({ started }) => started?.loadedTokens?.[hasHostTier ? 'host' : 'disk']).length;
  const corruptEntries = harness.getTierStats().reduce((sum, stats) => sum + stats.corruptEntries, 0);
  return { loads, ...(!hasHostTier && { corruptEntries }), preemptions: engine.getStats().preemptions };
}

test.each([
  ['without', 'unreliable tiers', false, false],
  ['with', 'unreliable tiers', true, false],
  ['without', 'the host tier', false, true],
  ['with', 'the host tier', true, true],
])(
  'seeded schedules %s cache groups preserve all invariants and outputs on %s',
  async (_, __, hasGroups, hasHostTier) => {
    const totals = {};
    const scheduleCount = hasHostTier ? HOST_SCHEDULE_COUNT : SCHEDULE_COUNT;
    for (let seed = 0; seed < scheduleCount; seed++) {
      const counts = await runSchedule(seed, hasGroups, hasHostTier).catch((cause) =>
        Promise.reject(new Error(`Seed ${seed}`, { cause })),
      );
      for (const [name, count] of Object.entries(counts)) totals[name] = (totals[name] ?? 0) + count;
    }
    for (const count of Object.values(totals)) expect(count).toBeGreaterThan(scheduleCount / 2);
  },
);
