import { existsSync } from 'node:fs';
import { threadId } from 'node:worker_threads';
import { RequestError } from '../../../src/common/errors.ts';

const buffers = [];

/** A task that blocks its thread until the file at `gatePath` exists. */
export function runTask({ gatePath, failure, allocatedBytes = 0 }) {
  buffers.push(new ArrayBuffer(allocatedBytes));
  while (gatePath && !existsSync(gatePath)) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 5);
  if (failure === 'exit') process.exit();
  while (failure === 'out of memory') buffers[0] = { next: buffers[0] };
  if (failure === 'request') throw new RequestError('invalid_request', 'Bad value.', 'name');
  if (failure) throw new TypeError(failure);
  return threadId;
}
