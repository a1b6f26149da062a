import { RequestError } from '../../../common/errors.ts';
import { estimateJsonBytes } from '../../../common/json/json-chunks.ts';
import { deserializeBatches } from '../../../common/threads/batched-clone.ts';
import type { TaskRunner } from '../../../common/threads/task-pool.ts';
import { runInSlices } from '../../../common/threads/time-slices.ts';
import type { GenerationRequest } from '../../../generation/generation.ts';
import { ApiError } from '../../http/api-error.ts';
import type { ReaderOptions } from '../../protocol/dialect.ts';
import { type InputItems, type ResponsesBody, readRequest } from './request.ts';

/** As measured by `estimateJsonBytes`, which also counts each value. */
const MAX_INLINE_HISTORY_BYTES = 2 ** 21;

interface RequestInput {
  readonly body: ResponsesBody;
  readonly history: InputItems;
  readonly options: ReaderOptions;
}

/** Runs `readRequest` on a task thread if the history is large, which stored items can cause even for a small body. */
export async function readRequestWithoutBlocking(
  { body, history: { previousItems, currentItems }, options }: RequestInput,
  runOnTaskThread: TaskRunner,
): Promise<GenerationRequest> {
  const history = { previousItems, currentItems };
  if (estimateJsonBytes(history, MAX_INLINE_HISTORY_BYTES) <= MAX_INLINE_HISTORY_BYTES) {
    return readRequest(body, history, options);
  }
  const input: RequestInput = { body: { ...body, input: undefined }, history, options };
  const output = await runOnTaskThread(new URL('./read-request-task.ts', import.meta.url).href, input);
  return runInSlices(deserializeBatches<GenerationRequest>(output));
}

export function runTask({ body, history, options }: RequestInput): GenerationRequest {
  try {
    return readRequest(body, history, options);
  } catch (error) {
    throw error instanceof ApiError ? new RequestError('invalid_request', error.message, error.field) : error;
  }
}
