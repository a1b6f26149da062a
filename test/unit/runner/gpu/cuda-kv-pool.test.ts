import { expect, test } from 'vitest';
import { CudaKvPool } from '../../../../src/runner/gpu/cuda-kv-pool.ts';
import { DeviceLostError } from '../../../../src/runner/runner.ts';
import { createSeededRandom } from '../../../support/engine/cache-checks.ts';
import { SimulatedStream, toBytes } from '../../../support/simulated-stream.ts';

const [PAGE_COUNT, PAGE_SIZE] = [24, 4];

/** Each page is one byte. */
function createPool(rowSlotBytes) {
  const [computeStream, copyStream] = [new SimulatedStream(), new SimulatedStream()];
  const shape = { cacheCount: 1, pageCount: PAGE_COUNT, pageSize: PAGE_SIZE, pageBytes: 1, rowSlotBytes };
  const pool = new CudaKvPool(computeStream, copyStream, shape);
  pool.prepare(new Uint8Array());
  return { pool, computeStream, copyStream };
}

const locatePage = (page) => [
  { page, firstTensorIndex: 0, tensorCount: 1, byteOffset: 0, byteLength: 1, hostOffset: 0 },
];

/** A step that uses one page in each role. `runKernel` returns the values that it read. */
function createRandomStep(random, value) {
  const [from, to, ...pages] = Array.from({ length: 8 }, () => random.nextInt(PAGE_COUNT));
  const [readPages, writtenPages] = [pages.slice(0, 3), pages.slice(3)];
  const sequence = {
    tokens: [0],
    position: 2 * PAGE_SIZE + random.nextInt(PAGE_SIZE),
    // The first entry is a placeholder page.
    pages: [PAGE_COUNT + 5, readPages[0], writtenPages[0]],
    window: { firstBlockIndex: 1, blocks: [{ pages: [readPages[1]] }, { pages: [writtenPages[1]] }] },
    recurrent: { initialPages: [readPages[2]], outputs: [{ pages: [writtenPages[2]] }] },
  };
  function runKernel(memory) {
    const values = pages.map((page) => memory[page]);
    for (const page of writtenPages) memory[page] = value;
    return values;
  }
  return { input: { pageCopies: [{ from, to }], sequences: [sequence] }, runKernel };
}

test('steps, saves and loads take effect in call order, however the two streams interleave', () => {
  const random = createSeededRandom(1);
  const { pool, computeStream, copyStream } = createPool();
  const [memory, expectedMemory] = [toBytes(pool.buffer), new Uint8Array(PAGE_COUNT)];
  const [stepReads, expectedStepReads] = [[], []];
  let saves = [];
  for (let index = 0; index < 3000; index++) {
    const [page, value] = [random.nextInt(PAGE_COUNT), index % 256];
    const kind = random.pick(['step', 'save', 'load']);
    if (kind === 'step') {
      const { input, runKernel } = createRandomStep(random, value);
      pool.queueStep(input, () => computeStream.queueOperation(() => stepReads.push(runKernel(memory))));
      for (const { from, to } of input.pageCopies) expectedMemory[to] = expectedMemory[from];
      expectedStepReads.push(runKernel(expectedMemory));
    } else if (kind === 'save') {
      const staging = new Uint8Array(1);
      pool.read(locatePage(page), staging);
      saves.push({ staging, expected: expectedMemory[page], fence: pool.createFence() });
    } else {
      pool.write(locatePage(page), Uint8Array.of(value));
      expectedMemory[page] = value;
    }
    if (random.isOneIn(4)) random.pick([computeStream, copyStream]).advance(random.nextInt(12));
    const { completed = [], pending = [] } = Object.groupBy(saves, ({ fence }) =>
      fence.isComplete() ? 'completed' : 'pending',
    );
    for (const { staging, expected } of completed) expect(staging[0]).toBe(expected);
    saves = pending;
  }
  for (const stream of [computeStream, copyStream]) stream.synchronize();
  expect(saves.filter(({ fence }) => !fence.isComplete())).toEqual([]);
  expect([stepReads, memory]).toEqual([expectedStepReads, expectedMemory]);
});

test('a step and the copies that do not conflict with it do not wait for each other', () => {
  const { pool, computeStream, copyStream } = createPool();
  const input = { pageCopies: [], sequences: [{ tokens: [0], position: PAGE_SIZE, pages: [0, 1, 3] }] };
  let completedStepCount = 0;
  const queueStep = () => pool.queueStep(input, () => computeStream.queueOperation(() => completedStepCount++));
  function queueCopies() {
    for (const page of [0, 3]) pool.read(locatePage(page), new Uint8Array(1));
    pool.write(locatePage(2), new Uint8Array(1));
    return pool.createFence();
  }
  queueStep();
  const firstFence = queueCopies();
  copyStream.synchronize();
  expect([firstFence.isComplete(), completedStepCount]).toEqual([true, 0]);
  const secondFence = queueCopies();
  queueStep();
  computeStream.synchronize();
  expect([secondFence.isComplete(), completedStepCount]).toEqual([false, 2]);
});

test('a sticky fault is a DeviceLostError from a copy and from its fence', () => {
  const { pool, copyStream } = createPool();
  pool.read(locatePage(0), new Uint8Array(1));
  const fence = pool.createFence();
  copyStream.isEventComplete = copyStream.synchronize = () => {
    throw new Error('an illegal memory access was encountered');
  };
  expect(() => fence.isComplete()).toThrow(DeviceLostError);
  expect(() => pool.write(locatePage(1), new Uint8Array(1))).toThrow(DeviceLostError);
});

test('a step, whose padding may write the scratch page, waits for a save of that page', () => {
  const { pool, computeStream } = createPool([1]);
  pool.read(locatePage(PAGE_COUNT - 1), new Uint8Array(1));
  const fence = pool.createFence();
  pool.queueStep({ pageCopies: [], sequences: [{ tokens: [0], position: 0, pages: [0] }] }, () => {});
  computeStream.synchronize();
  expect(fence.isComplete()).toBe(true);
});

test('only a failure that loses a copy of slots is a DeviceLostError', () => {
  const { pool, computeStream } = createPool([1]);
  const throwError = () => {
    throw new RangeError('invalid argument');
  };
  const queueStep = (slots) => pool.queueStep({ pageCopies: [{ from: 0, to: 1, slots }], sequences: [] }, throwError);
  const slots = { from: 0, to: 0, count: PAGE_SIZE };
  expect(() => queueStep(slots)).toThrow(RangeError);
  computeStream.copyRows = throwError;
  expect(() => queueStep(undefined)).toThrow(RangeError);
  expect(() => queueStep(slots)).toThrow(DeviceLostError);
});
