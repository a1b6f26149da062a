import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setFlagsFromString } from 'node:v8';
import { afterAll, expect, onTestFinished, test } from 'vitest';
import { deserializeBatches } from '../../../../src/common/threads/batched-clone.ts';
import {
  MAX_CONCURRENT_INPUT_BYTES,
  MAX_IDLE_HEAP_BYTES,
  MAX_TASK_THREADS,
  TaskPool,
} from '../../../../src/common/threads/task-pool.ts';
import { runToCompletion } from '../../../../src/common/threads/time-slices.ts';
import { createTempDirectory } from '../../../support/tiny-models.ts';

const pool = new TaskPool();
afterAll(() => pool.close());

/** Resolves to the id of the thread that ran the task. */
async function runTask(tenant, input = {}, targetPool = pool) {
  return runToCompletion(
    deserializeBatches(
      await targetPool.getTaskRunner(tenant)(
        new URL('../../../support/threads/gated-task.ts', import.meta.url).href,
        input,
      ),
    ),
  );
}

test("a tenant's backlog occupies one thread and delays no other tenant", async () => {
  const gatePath = join(createTempDirectory(), 'gate');
  const backlog = Array.from({ length: 2 * MAX_TASK_THREADS }, () => runTask('a', { gatePath }));
  const otherThreadId = await runTask('b');
  writeFileSync(gatePath, '');
  const threadIds = new Set(await Promise.all(backlog));
  expect(threadIds.size).toBe(1);
  expect(threadIds).not.toContain(otherThreadId);
});

test('many tenants share a bounded number of threads', async () => {
  const threadIds = await Promise.all(Array.from({ length: 3 * MAX_TASK_THREADS }, (_, index) => runTask(`t${index}`)));
  expect(new Set(threadIds).size).toBeLessThanOrEqual(MAX_TASK_THREADS);
});

test('tasks with large inputs run one at a time, and delay no task with a small input', async () => {
  const input = { gatePath: join(createTempDirectory(), 'gate'), bytes: new Uint8Array(MAX_CONCURRENT_INPUT_BYTES) };
  const largeTasks = Array.from({ length: MAX_TASK_THREADS }, (_, index) => runTask(`t${index}`, input));
  for (let count = 0; count < 10; count++) await runTask('small');
  writeFileSync(input.gatePath, '');
  expect(new Set(await Promise.all(largeTasks)).size).toBe(1);
});

test('a thread is reused unless its task has left a large heap', async () => {
  const threadId = await runTask('a');
  expect(await runTask('a', { allocatedBytes: MAX_IDLE_HEAP_BYTES })).toBe(threadId);
  expect(await runTask('a')).not.toBe(threadId);
});

test.each([
  ['request', { code: 'invalid_request', message: 'Bad value.', field: 'name' }],
  ['private text', { code: 'engine_failed', message: 'The task gated-task.ts threw a TypeError.' }],
  ['exit', { code: 'engine_failed', message: expect.stringContaining('thread exited with code 0') }],
])('a failure (%s) rejects only its own task', async (failure, expected) => {
  const [failed, next] = await Promise.allSettled([runTask('a', { failure }), runTask('a')]);
  expect(failed.reason).toMatchObject(expected);
  expect(next.value).toBeGreaterThan(0);
});

test('a thread that runs out of memory rejects its task with the memory error', async () => {
  // The flag applies to threads that start after it.
  setFlagsFromString('--max-old-space-size=32');
  onTestFinished(() => setFlagsFromString('--max-old-space-size=0'));
  const smallHeapPool = new TaskPool();
  onTestFinished(() => smallHeapPool.close());
  await expect(runTask('a', { failure: 'out of memory' }, smallHeapPool)).rejects.toThrow(/reaching memory limit/);
  expect(await runTask('a', {}, smallHeapPool)).toBeGreaterThan(0);
});

test('closing rejects running and queued tasks', async () => {
  const closingPool = new TaskPool();
  await runTask('a', {}, closingPool);
  const input = { gatePath: join(createTempDirectory(), 'never') };
  const results = Promise.allSettled([runTask('a', input, closingPool), runTask('a', input, closingPool)]);
  await runTask('b', {}, closingPool);
  await closingPool.close();
  expect((await results).map(({ reason }) => reason.code)).toEqual(['engine_failed', 'engine_failed']);
});
