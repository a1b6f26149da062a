import { setTimeout as sleep } from 'node:timers/promises';
import { expect, it, onTestFinished, vi } from 'vitest';
import { createMatcherClient } from '../../../../src/engine/structured-output/grammar-constraint.ts';
import { GrammarPool } from '../../../../src/engine/structured-output/grammar-pool.ts';
import { ASCII_VOCABULARY, listMaskTokens } from '../../../support/grammar/ascii-grammar.ts';
import { createLock } from '../../../support/grammar/stub-compiler.ts';

const BACKTRACKING_SCHEMA = { json: '{"pattern": "^(a+)+$"}', field: 'format', strict: true };
const BACKTRACKING_DOCUMENT = { schemaIndex: 0, json: `"${'a'.repeat(60)}!"` };
const STUB_COMPILER_URL = new URL('../../../support/grammar/stub-compiler.ts', import.meta.url).href;
const NO_TIMEOUTS = { compileTimeoutMs: 600_000, operationTimeoutMs: 600_000 };
const ONE_SHARED_THREAD = { ...NO_TIMEOUTS, threadSharingThreshold: 1 };

/** The pool's clock and watchdog run only inside `advanceUntil`, so that load on the machine causes no timeout. */
function createPool(limits, startLock) {
  vi.useFakeTimers({ toFake: ['setInterval', 'clearInterval', 'performance'] });
  const pool = new GrammarPool({ ...ASCII_VOCABULARY, startLock }, limits, STUB_COMPILER_URL);
  onTestFinished(() => pool.close().finally(() => vi.useRealTimers()));
  return pool;
}

async function advanceUntil(predicate) {
  while (!predicate()) {
    await sleep(2);
    await vi.advanceTimersByTimeAsync(25);
  }
}

async function advanceUntilSettled(promise) {
  let isSettled = false;
  void Promise.allSettled([promise]).then(() => (isSettled = true));
  await advanceUntil(() => isSettled);
  return promise;
}

async function openSource(pool, source, { tenant = '', signal } = {}) {
  const request = { tenant, source, schemas: [BACKTRACKING_SCHEMA], outputPrefix: '', choiceCount: 1, field: 'format' };
  const grammar = await pool.open(request, signal);
  return { ...grammar, matcher: createMatcherClient(grammar.constraint, 0) };
}

/** Polls as the scheduler does, which leaves this thread free for the pool's watchdog. */
async function getAllowedText({ matcher }) {
  while (!matcher.waitForMasks(0)) await sleep(0);
  return String.fromCharCode(...listMaskTokens(matcher.getMasks()[0]));
}

async function acceptText(grammar, text) {
  for (const character of text) {
    expect(await getAllowedText(grammar)).toContain(character);
    grammar.matcher.acceptToken(character.charCodeAt(0));
  }
}

it('serves more open schemas and tenants than it has threads', async () => {
  const pool = createPool({ maxThreads: 3, reservedThreadCount: 1 });
  const grammars = await Promise.all(
    Array.from({ length: 80 }, (_, index) => openSource(pool, { text: `${index}.` }, { tenant: `tenant${index % 5}` })),
  );
  for (const [index, grammar] of grammars.entries()) await acceptText(grammar, `${index}.`);
  expect(pool.threadCount).toBeLessThanOrEqual(3);
});

it("migrates a session away from another request's compilation, which is terminated when its last client aborts", async () => {
  const pool = createPool(ONE_SHARED_THREAD);
  // Longer than a channel's window, so that the new thread needs several replays.
  const prefix = 'abcdefg'.repeat(90);
  const stream = await openSource(pool, { text: `${prefix}xy0` });
  await acceptText(stream, prefix);
  const clients = [new AbortController(), new AbortController()];
  const results = clients.map(({ signal }) =>
    openSource(pool, { fault: 'loop' }, { signal }).catch(({ name }) => name),
  );
  await advanceUntil(() => pool.threadCount === 2);
  await advanceUntilSettled(acceptText(stream, 'xy'));
  expect(await getAllowedText(stream)).toBe('0');

  clients[0].abort();
  expect(await results[0]).toBe('AbortError');
  await vi.advanceTimersByTimeAsync(1000);
  expect(pool.threadCount).toBe(2);
  clients[1].abort();
  expect(await results[1]).toBe('AbortError');
  await advanceUntil(() => pool.threadCount === 1);
});

it("migrates another tenant's session and pending validation away from a non-terminating validation", async () => {
  const pool = createPool({ ...NO_TIMEOUTS, maxThreads: 2, reservedThreadCount: 1 });
  const slow = await openSource(pool, { text: 'a' }, { tenant: 'a' });
  const other = await openSource(pool, { text: 'xyz' }, { tenant: 'b' });
  expect(pool.threadCount).toBe(1);
  const pendingValidation = slow.validate([BACKTRACKING_DOCUMENT]).catch(({ message }) => message);
  expect(await advanceUntilSettled(other.validate([{ schemaIndex: 0, json: '"b"' }]))).toMatchObject({
    documentIndex: 0,
  });
  await acceptText(other, 'xyz');
  slow.close();
  expect(await pendingValidation).toContain('closed');
});

it('assigns each tenant a separate thread while the pool is below maxThreads', async () => {
  const pool = createPool(ONE_SHARED_THREAD);
  for (const [index, tenant] of ['a', 'a', 'b', 'b'].entries())
    await openSource(pool, { text: `${index}` }, { tenant });
  expect(pool.threadCount).toBe(2);
});

it.each([
  [false, [1, 1, 2, 2, 2]],
  [true, [2, 2, 2, 2, 2]],
])(
  'spreads the streams of one schema over spreadThreadCount threads, if prestartsThreads is %s',
  async (prestartsThreads, expected) => {
    const pool = createPool({ spreadChoiceCount: 2, spreadThreadCount: 2, prestartsThreads });
    const threadCounts = [];
    for (let index = 0; index < 5; index++) {
      await acceptText(await openSource(pool, { text: 'ab' }), 'ab');
      threadCounts.push(pool.threadCount);
    }
    expect(threadCounts).toEqual(expected);
  },
);

it("migrates another tenant's session away from a non-terminating mask computation", async () => {
  const pool = createPool({ ...NO_TIMEOUTS, maxThreads: 2, reservedThreadCount: 1 });
  const slow = await openSource(pool, { text: '!a' }, { tenant: 'a' });
  const other = await openSource(pool, { text: 'wxyz' }, { tenant: 'b' });
  await acceptText(other, 'w');
  await acceptText(slow, '!');
  slow.matcher.waitForMasks(0);
  await advanceUntil(() => pool.threadCount === 2);
  await advanceUntilSettled(acceptText(other, 'xyz'));
  expect(slow.matcher.waitForMasks(0)).toBe(false);
});

/** Returns after the watchdog has started a second thread. */
async function blockSharedThread(pool, maskLock, beforeBlocking) {
  const slow = await openSource(pool, { text: '!a', maskLock });
  const other = await openSource(pool, { text: 'wxyz' });
  await acceptText(slow, '!');
  beforeBlocking?.();
  slow.matcher.waitForMasks(0);
  // The watchdog must not take an earlier operation for the slow one.
  while (Atomics.load(maskLock, 1) === 0) await sleep(2);
  await advanceUntil(() => pool.threadCount === 2);
  return { slow, other };
}

it('keeps sessions on their thread if a slow mask ends before another thread has started', async () => {
  const [startLock, maskLock] = [createLock(0), createLock(1)];
  const pool = createPool(ONE_SHARED_THREAD, startLock);
  const { slow, other } = await blockSharedThread(pool, maskLock, () => Atomics.store(startLock, 0, 1));
  await vi.advanceTimersByTimeAsync(500);
  Atomics.store(maskLock, 0, 0);
  await acceptText(other, 'wxyz');
  expect(await getAllowedText(slow)).toBe('a');
  expect(pool.threadCount).toBe(2);
});

it('migrates sessions at the first check after the new thread has started', async () => {
  const pool = createPool(ONE_SHARED_THREAD);
  const { other } = await blockSharedThread(pool, createLock(1));
  while (pool.threads.values().some(({ isStarting }) => isStarting)) await sleep(2);
  await vi.advanceTimersByTimeAsync(25);
  await acceptText(other, 'wxyz');
  expect(pool.threadCount).toBe(2);
});

it('fails only the session whose validation or mask times out', async () => {
  const pool = createPool({ maxThreads: 1, reservedThreadCount: 0, operationTimeoutMs: 300 });
  const [other, validated, masked] = await Promise.all(['wxyz', 'a', '!a'].map((text) => openSource(pool, { text })));
  await acceptText(other, 'wx');
  expect(await getAllowedText(other)).toBe('y');
  await expect(advanceUntilSettled(validated.validate([BACKTRACKING_DOCUMENT]))).rejects.toThrow(
    "The schema in 'format' took over 300 ms to validate the output",
  );
  // Its result shows that the new thread has opened both sessions.
  await masked.validate([]);
  await expect(advanceUntilSettled(acceptText(masked, '!a'))).rejects.toThrow('could not be enforced after 1 tokens');
  await acceptText(other, 'yz');
});

it.each([
  ['took over 300 ms to compile', 'loop', { compileTimeoutMs: 300 }],
  ['MiB to compile', 'allocate', { maxHeapBytes: 64 * 2 ** 20 }],
  ['could not be compiled', 'throw', {}],
])('rejects a schema with "%s", and caches the rejection', async (reason, fault, limits) => {
  const pool = createPool(limits);
  const first = openSource(pool, { fault });
  await expect(fault === 'loop' ? advanceUntilSettled(first) : first).rejects.toThrow(reason);
  const second = openSource(pool, { fault });
  expect(pool.threadCount).toBe(0);
  await expect(second).rejects.toThrow(reason);
});
