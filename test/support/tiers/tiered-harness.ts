import { setImmediate } from 'node:timers/promises';
import { allocateStaging } from '../../../src/kv-cache/offload/buffer-pool.ts';
import { KvTransferWorker } from '../../../src/kv-cache/offload/transfer-worker.ts';
import { createHarness } from '../engine/harness.ts';
import { createFakeRunner } from '../fake-runner.ts';
import { MemoryTier } from './memory-tier.ts';

export const createMemoryTier = (capacityBytes = 2 ** 26, retentionMs) => new MemoryTier(capacityBytes, retentionMs);

/** Wraps `tier` so that each call first awaits `beforeCall(method, ...args)`, and fails if that throws. */
export function createHookedTier(tier, beforeCall) {
  const hookedTier = Object.create(tier);
  for (const method of ['touch', 'read', 'write', 'listKeys', 'remove']) {
    hookedTier[method] = async (...args) => {
      await beforeCall(method, ...args);
      return tier[method](...args);
    };
  }
  return hookedTier;
}

/** `createHarness` with a `KvTransferWorker` for `tiers` on the same thread, if there are any. */
export function createTieredHarness(tiers, runnerOptions = {}, { tierConfig, ...engineOptions } = {}) {
  const { layout } = createFakeRunner(runnerOptions).transfer;
  const staging = allocateStaging(layout);
  const pendingMessages = [];
  const workerConfig = { tierConfig: { loadMarginMs: Infinity, ...tierConfig }, fingerprint: 'fake', layout, staging };
  const transferWorker = new KvTransferWorker(workerConfig, tiers, (message) => pendingMessages.push(message));
  const transferChannel = {
    staging,
    stats: transferWorker.getStats(),
    send: (message) => transferWorker.receive(message),
    poll: () => pendingMessages.shift(),
  };
  const harness = createHarness(runnerOptions, {
    ...engineOptions,
    transferChannel: tiers.length > 0 && transferChannel,
  });

  /** Steps until `promise` settles, and yields to the transfer worker between steps. */
  async function runUntilSettled(promise) {
    let isSettled = false;
    const result = promise.finally(() => {
      isSettled = true;
    });
    while (!isSettled) {
      harness.step();
      await setImmediate();
    }
    return result;
  }

  return Object.assign(harness, {
    runUntilSettled,
    getTierStats: () => transferWorker.getStats(),
    /** Checks the output against the reference, and resolves once its pages have been saved. */
    async generate(prompt, options) {
      const output = await runUntilSettled(harness.submit(prompt, options).done);
      harness.assertMatchesReference(output);
      await runUntilSettled(harness.engine.flushTiers());
      return output.started;
    },
  });
}
