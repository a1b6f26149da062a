import { expect, test } from 'vitest';
import { CheckpointPlan } from '../../../../src/kv-cache/checkpoints/checkpoint-plan.ts';
import { BufferPool } from '../../../../src/kv-cache/offload/buffer-pool.ts';
import { selectSavedPositions } from '../../../../src/kv-cache/offload/select-checkpoints.ts';

const MIB = 2 ** 20;
const createLayout = (blockBytes, groups) => ({
  pageSize: 128,
  segments: [{ rows: 1, slotBytes: blockBytes / 128 }],
  groups,
});
const QWEN_27B = createLayout(8 * MIB, { fullPageBytes: 8 * MIB, statePageBytes: Array(19).fill(8 * MIB) });
const GEMMA_31B = createLayout(110 * MIB, { fullPageBytes: 10 * MIB, windowSize: 1024 });

/** The saved positions of a cold prompt without known forks. */
function selectOptionalPositions(layout, promptLength) {
  const positions = new CheckpointPlan({ tokenCount: promptLength }, 0, 0).listPositions(promptLength);
  const checkpoints = positions.toSorted((a, b) => a - b).map((position) => ({ position }));
  return selectSavedPositions(layout, checkpoints, {
    start: 0,
    end: promptLength,
    promptLength,
    checkpointPositions: [],
  });
}

test('a long prompt saves few of its large interval checkpoints, at growing distances from its end', () => {
  const getDistances = (layout, length) => selectOptionalPositions(layout, length).map((position) => length - position);
  expect(getDistances(QWEN_27B, 2000)).toEqual([256]);
  expect(getDistances(GEMMA_31B, 32_768)).toEqual([256]);
  const distances = getDistances(QWEN_27B, 32_768);
  expect([distances.length, ...distances.slice(-2)]).toEqual([4, 1024, 256]);
});

test("the checkpoints of earlier turns are saved again only if they are leased or the request's own forks", () => {
  const checkpoints = [100, 200, 300, 400, 500].map((position) => ({
    position,
    isFork: true,
    isLeased: position === 200,
  }));
  const range = { start: 400, end: 500, promptLength: 450, checkpointPositions: [100] };
  expect(selectSavedPositions(QWEN_27B, checkpoints, range)).toEqual([100, 200, 400, 500]);
});

test('staging buffers of different sizes never overlap, and a large request is not overtaken', async () => {
  const pool = new BufferPool(new Uint8Array(4 * 4096));
  const buffers = await Promise.all([1, 2, 1].map((blockCount) => pool.acquire(blockCount * 4096)));
  expect(buffers.map(({ bytes }) => bytes.byteOffset / 4096)).toEqual([0, 1, 3]);
  const [large, small] = [pool.acquire(3 * 4096), pool.acquire(4096)];
  for (const buffer of buffers) buffer.release();
  expect([(await large).bytes.byteOffset / 4096, (await small).bytes.byteOffset / 4096]).toEqual([0, 3]);
});
