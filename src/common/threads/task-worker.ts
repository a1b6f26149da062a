import { posix } from 'node:path';
import { getHeapStatistics } from 'node:v8';
import { deserializeBatches, type SerializedBatches, serializeBatches } from './batched-clone.ts';
import { runToCompletion } from './time-slices.ts';
import { type SerializedRequestError, serializeRequestError, serveRpc } from './worker-rpc.ts';
import { sendReadyMessage } from './worker-thread.ts';

export interface TaskRequest {
  readonly moduleUrl: string;
  readonly input: SerializedBatches;
}

/** A failed task also reports `heapBytes`, so its error is part of the result. */
export type TaskResult = { readonly heapBytes: number } & (
  | { readonly output: SerializedBatches }
  | { readonly error: SerializedRequestError }
);

function getHeapBytes(): number {
  const { total_physical_size, external_memory } = getHeapStatistics();
  return total_physical_size + external_memory;
}

async function handleTask({ moduleUrl, input }: TaskRequest): Promise<TaskResult> {
  try {
    const { runTask } = await import(moduleUrl);
    const output = runToCompletion(serializeBatches(runTask(runToCompletion(deserializeBatches(input)))));
    return { output, heapBytes: getHeapBytes() };
  } catch (error) {
    // The message of an unexpected error may quote the input, and `engine_failed` is logged.
    const fallbackMessage = `The task ${posix.basename(moduleUrl)} threw a ${(error as Error).name}.`;
    return { error: serializeRequestError(error, fallbackMessage), heapBytes: getHeapBytes() };
  }
}

serveRpc(handleTask, (result) => ('output' in result ? result.output : []));
sendReadyMessage();
