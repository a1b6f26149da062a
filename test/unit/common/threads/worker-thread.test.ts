import { describe, expect, onTestFinished, test } from 'vitest';
import { RequestError, SetupError } from '../../../../src/common/errors.ts';
import { WorkerRpcClient } from '../../../../src/common/threads/worker-rpc.ts';
import { spawnWorker, WorkerExitError } from '../../../../src/common/threads/worker-thread.ts';

const WORKER_URL = new URL('../../../support/threads/faulty-worker.ts', import.meta.url);

/** Blocks this thread until the worker exits, so that its last message and its exit are both pending. */
function spawnAndBlockUntilExit(fault, onMessage) {
  const exitFlag = new Int32Array(new SharedArrayBuffer(4));
  const thread = spawnWorker(WORKER_URL, { workerData: { fault, exitFlag }, onMessage });
  Atomics.wait(exitFlag, 0, 0, 30_000);
  Atomics.wait(exitFlag, 0, 1, 100);
  return thread;
}

describe('spawnWorker', () => {
  test.each([
    ['setup error', SetupError, 'Bad configuration.'],
    ['exception', TypeError, 'Unexpected failure.'],
    ['exit', WorkerExitError, 'Worker thread exited with code 3'],
  ])('rejects with the cause of a failed start-up (%s)', async (fault, errorClass, message) => {
    const error = await spawnAndBlockUntilExit(fault).ready.catch((error) => error);
    expect(error).toMatchObject({ message, name: errorClass.prototype.name });
    expect(error instanceof SetupError).toBe(errorClass === SetupError);
  });

  test('delivers the messages of a worker that exits while the parent is busy', async () => {
    const messages = [];
    const { ready, exited } = spawnAndBlockUntilExit('exit when ready', (message) => messages.push(message));
    expect(await ready).toBe('metadata');
    await exited;
    expect(messages).toEqual(['last message']);
  });
});

describe('WorkerRpcClient', () => {
  function createClient() {
    const client = new WorkerRpcClient('test', WORKER_URL);
    onTestFinished(() => client.close());
    return client;
  }

  test('accepts calls before the worker is ready, and rethrows a RequestError', async () => {
    const client = createClient();
    const [error, result] = await Promise.all([client.call('reject').catch((error) => error), client.call(7)]);
    expect(error).toBeInstanceOf(RequestError);
    expect(error).toMatchObject({ code: 'invalid_request', message: 'Bad value.', field: 'name' });
    expect(result).toBe(7);
  });

  test('rejects pending and later calls after a crash, without the path in its message', async () => {
    const client = createClient();
    const expected = { code: 'engine_failed', message: 'The test worker stopped: uncaught Error (ENOENT)' };
    await expect(client.call('crash')).rejects.toMatchObject(expected);
    expect(client.isStopped).toBe(true);
    await expect(client.call(7)).rejects.toMatchObject(expected);
  });
});
