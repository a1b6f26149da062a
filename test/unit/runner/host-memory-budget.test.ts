import * as fc from 'fast-check';
import { expect, onTestFinished, test, vi } from 'vitest';
import {
  checkMinimumMemory,
  EMBEDDER_BYTES,
  getHostPoolBounds,
  getSpareHostBytes,
  TIER_OVERHEAD_BYTES,
} from '../../../src/runner/host-memory-budget.ts';
import { getHostMemory, getMemoryPerGpu } from '../../../src/runner/host-resources.ts';
import { loadRunner } from '../../../src/runner/load-runner.ts';
import { loadWithHostCache } from '../../../src/runner/load-with-host-cache.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

vi.mock('../../../src/runner/host-resources.ts', () => ({
  getHostMemory: vi.fn(),
  getMemoryPerGpu: vi.fn(),
  getCoreCount: () => 1,
}));

const [MIB, GIB] = [2 ** 20, 2 ** 30];
const USED_BYTES = 100 * MIB;
const directory = writeTinyCheckpoint('llama');
const createMemory = (limitBytes, freeBytes = limitBytes - USED_BYTES) => ({
  limitBytes,
  headroomBytes: limitBytes - USED_BYTES,
  freeBytes,
});

function loadWithMemory(memory, options = {}, tiers = {}, createRunner = loadRunner) {
  getHostMemory.mockReturnValue(memory);
  const loaded = createRunner({ directory, device: 'cpu', ...options, ...tiers });
  onTestFinished(() => loaded.runner?.close());
  return { ...loaded.description, hostCacheBytes: loaded.hostCache.capacityBytes };
}

test('the default pool, the host tier and a steady-state process fit in any limit that is accepted', async () => {
  const toBytes = (mebibytes) => mebibytes * MIB;
  const limits = fc.integer({ min: 1700, max: 6000 }).map(toBytes);
  const hostCacheSizes = fc.option(fc.integer({ min: 1, max: 8000 }).map(toBytes), { nil: undefined, freq: 3 });
  const property = fc.property(limits, hostCacheSizes, fc.boolean(), (limitBytes, requestedBytes, hasEmbedder) => {
    const reservedHostBytes = hasEmbedder ? EMBEDDER_BYTES : 0;
    const tiers = { hostCacheBytes: requestedBytes, hasTransferWorker: requestedBytes !== undefined };
    const {
      kvBytes,
      hostCacheBytes = 0,
      notes,
    } = loadWithMemory(createMemory(limitBytes), { reservedHostBytes }, tiers);
    const processBytes = USED_BYTES + GIB + reservedHostBytes + (requestedBytes ? TIER_OVERHEAD_BYTES : 0);
    expect(kvBytes + hostCacheBytes + processBytes).toBeLessThan(limitBytes);
    expect(kvBytes).toBeGreaterThan((limitBytes - processBytes) / 3);
    expect(notes).toHaveLength(hostCacheBytes < requestedBytes ? 1 : 0);
  });
  await fc.assert(property, { seed: 1, numRuns: 25 });
});

test.each([
  [2 * GIB, 0, (GIB - USED_BYTES) / 2],
  [32 * GIB, 20 * GIB, (12 * GIB - USED_BYTES) / 2],
  [8 * GIB, 4 * GIB, (3 * GIB - USED_BYTES) / 2],
])(
  'in %i bytes with weights of %i, the default pool reserves memory for on-demand threads',
  (limitBytes, weightBytes, expectedBytes) => {
    expect(getHostPoolBounds(createMemory(limitBytes), { weightBytes }).defaultBytes).toBe(expectedBytes);
  },
);

test('a large machine with little free memory gives the pool half of it', () => {
  expect(loadWithMemory(createMemory(16 * GIB, 600 * MIB)).kvBytes / MIB).toBeCloseTo(300, -1);
});

test.each([
  [300, {}, /^The memory limit is 0.29 GiB, and the server needs over 0.35 GiB to start\./],
  [300, { kvTokens: 128 }, /needs over 0.35 GiB to start/],
  [300, { device: 'webgpu' }, /needs over 0.35 GiB to start\. Raise it\.$/],
  [400, { kvTokens: 128, reservedHostBytes: EMBEDDER_BYTES }, /needs over 0.51 GiB to start/],
  [1024, {}, /limit is 1.00 GiB, and the weights and the process need 1.11 GiB.*--kv-memory below 0.65 GiB/],
  [1024, { kvMemoryBytes: 900 * MIB }, /the maximum is 0.65 GiB. Lower --kv-memory/],
])('a limit of %i MiB with %j fails at start-up', (limitMebibytes, options, expectedMessage) => {
  expect(() => loadWithMemory(createMemory(limitMebibytes * MIB), options)).toThrow(expectedMessage);
});

test('the buffer for the largest tensor must fit beside the weights', () => {
  const memory = createMemory(4 * GIB);
  expect(checkMinimumMemory(memory, { weightBytes: 3 * GIB })).toBeGreaterThan(0);
  expect(() => checkMinimumMemory(memory, { weightBytes: 3 * GIB, loadBufferBytes: GIB })).toThrow('over 4.10 GiB');
});

test('an explicit pool that leaves the process under 1 GiB starts with a note, and without a host tier', () => {
  const { notes, hostCacheBytes } = loadWithMemory(
    createMemory(GIB),
    { kvMemoryBytes: 100 * MIB },
    { hostCacheBytes: GIB, hasTransferWorker: true },
  );
  expect(hostCacheBytes).toBeUndefined();
  expect(notes).toEqual([expect.stringContaining('can need 1.52 GiB'), expect.stringContaining('host tier is off')]);
});

test.each([
  [14 * GIB, 14 * GIB],
  [15 * GIB, (16 * GIB - USED_BYTES) / 2],
])('with a GPU and 16 GiB of host memory, a host tier of %i bytes gets %i', (requestedBytes, expectedBytes) => {
  const loadGpuRunner = (options) => loadWithHostCache(() => ({ description: { notes: [] } }), options);
  const { hostCacheBytes } = loadWithMemory(
    createMemory(16 * GIB),
    {},
    { hostCacheBytes: requestedBytes, hasTransferWorker: true },
    loadGpuRunner,
  );
  expect(hostCacheBytes).toBe(expectedBytes);
});

test.each([
  ['an idle machine', { limit: 200, free: 180, share: 200 }, {}, 135],
  ['one of 8 GPUs', { limit: 1600, free: 1500, share: 200 }, {}, 150],
  ['a busy machine', { limit: 400, free: 110, share: 400 }, {}, 70],
  ['a container that is smaller than the pool', { limit: 48, free: 44, share: 200 }, {}, 33],
  ['a container that is too small', { limit: 12, free: 8, share: 200 }, {}, undefined],
  ['--host-cache off', { limit: 200, free: 180, share: 200 }, { hostCacheBytes: 0 }, undefined],
])(
  'the default host tier beside a GPU pool of 50 GiB, for %s',
  (_, { limit, free, share }, options, expectedGibibytes) => {
    getHostMemory.mockReturnValue(createMemory(limit * GIB, free * GIB));
    getMemoryPerGpu.mockReturnValue(share * GIB);
    const loaded = {
      description: { notes: [], kvBytes: 50 * GIB },
      runner: { limits: { pageCount: 6400 } },
      hasDefaultHostCache: true,
    };
    const { hostCache, description } = loadWithHostCache(() => loaded, options);
    expect(hostCache.capacityBytes).toBe(expectedGibibytes && expectedGibibytes * GIB);
    const isSkipped = !expectedGibibytes && options.hostCacheBytes === undefined;
    expect(description.notes).toEqual(isSkipped ? [expect.stringMatching(/5.00 GiB.*needs 6.25 GiB/)] : []);
  },
);

test('the default host tier grows down to a reserve of free memory, and shrinks well below it', () => {
  const getSpareGibibytes = (limit, free) => getSpareHostBytes(createMemory(limit * GIB, free * GIB)) / GIB;
  expect([30, 10, 9, 7].map((free) => getSpareGibibytes(100, free))).toEqual([20, 0, 0, -3]);
  expect(getSpareGibibytes(16, 5)).toBe(2);
});
