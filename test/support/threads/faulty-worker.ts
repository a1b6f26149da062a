import { parentPort, workerData } from 'node:worker_threads';
import { RequestError, SetupError } from '../../../src/common/errors.ts';
import { serveRpc } from '../../../src/common/threads/worker-rpc.ts';
import { reportSetupError, sendReadyMessage } from '../../../src/common/threads/worker-thread.ts';

// `fault` selects how start-up ends. `exitFlag` is set when the thread exits.
const { fault, exitFlag } = workerData ?? {};
if (exitFlag) process.on('exit', () => Atomics.store(exitFlag, 0, 1) && Atomics.notify(exitFlag, 0));

if (fault === 'setup error') reportSetupError(new SetupError('Bad configuration.'));
if (fault === 'exception') reportSetupError(new TypeError('Unexpected failure.'));
if (fault === 'exit') process.exit(3);

serveRpc(async (request) => {
  if (request === 'reject') throw new RequestError('invalid_request', 'Bad value.', 'name');
  if (request !== 'crash') return request;
  setImmediate(() => {
    throw Object.assign(new Error("ENOENT: open '/private/model'"), { code: 'ENOENT' });
  });
  return new Promise(() => {});
});
sendReadyMessage('metadata');

if (fault === 'exit when ready') {
  parentPort.postMessage('last message');
  process.exit();
}
