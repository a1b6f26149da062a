import { parentPort, type Worker, type WorkerOptions } from 'node:worker_threads';
import { RequestError, type RequestErrorCode } from '../errors.ts';
import { spawnWorker, WorkerExitError } from './worker-thread.ts';

/** A `RequestError` as plain data. A structured clone of the error would lose its class and fields. */
export interface SerializedRequestError {
  readonly code: RequestErrorCode;
  readonly message: string;
  readonly field?: string;
}

interface RpcRequest<Request> {
  readonly id: number;
  readonly request: Request;
}

type RpcResponse = { readonly id: number } & (
  | { readonly result: unknown }
  | { readonly error: SerializedRequestError }
);

/** Calls a worker that runs `serveRpc`. Once ready, the worker keeps the process alive only while a call is pending. */
export class WorkerRpcClient<Request, Ready = void> {
  readonly ready: Promise<Ready>;
  private readonly worker: Worker;
  private readonly pendingCalls = new Map<number, { resolve(result: unknown): void; reject(error: Error): void }>();
  private nextId = 0;
  private stopError: RequestError | undefined;

  /** `name` identifies the worker in error messages. */
  constructor(name: string, url: URL, workerData?: WorkerOptions['workerData']) {
    const onMessage = (response: RpcResponse) => this.handleResponse(response);
    const { worker, ready, stopCause } = spawnWorker<Ready, RpcResponse>(url, { workerData, onMessage });
    this.worker = worker;
    this.ready = ready;
    ready.then(
      () => this.unrefIfIdle(),
      () => {},
    );
    void stopCause.then((cause) => this.rejectCalls(`The ${name} worker stopped: ${describeStopCause(cause)}`));
  }

  /** True once the worker has crashed or been closed. It is not restarted. */
  get isStopped(): boolean {
    return this.stopError !== undefined;
  }

  /** May be called before `ready`. Rejects with a `RequestError`, unless `request` cannot be cloned. */
  call<Result>(request: Request, transferList: readonly ArrayBuffer[] = []): Promise<Result> {
    return new Promise((resolve, reject) => {
      if (this.stopError) throw this.stopError;
      const id = this.nextId++;
      this.worker.postMessage({ id, request } satisfies RpcRequest<Request>, transferList);
      this.pendingCalls.set(id, { resolve, reject });
      this.worker.ref();
    });
  }

  /** Terminates the worker, which rejects the pending calls. */
  async close(): Promise<void> {
    this.stopError ??= new RequestError('engine_failed', 'The worker is closed.');
    await this.worker.terminate();
  }

  private handleResponse(response: RpcResponse): void {
    const call = this.pendingCalls.get(response.id);
    this.pendingCalls.delete(response.id);
    if ('error' in response) call?.reject(deserializeRequestError(response.error));
    else call?.resolve(response.result);
    this.unrefIfIdle();
  }

  /** A closing worker stays referenced, or the process could exit before `close` resolves. */
  private unrefIfIdle(): void {
    if (this.pendingCalls.size === 0 && !this.isStopped) this.worker.unref();
  }

  private rejectCalls(message: string): void {
    this.stopError = new RequestError('engine_failed', message);
    for (const { reject } of this.pendingCalls.values()) reject(this.stopError);
    this.pendingCalls.clear();
  }
}

/** The result reaches clients, and the message of an uncaught exception may contain a file system path. */
function describeStopCause(cause: NodeJS.ErrnoException): string {
  if (cause instanceof WorkerExitError || cause.code === 'ERR_WORKER_OUT_OF_MEMORY') return cause.message;
  return `uncaught ${cause.name}${cause.code ? ` (${cause.code})` : ''}`;
}

/**
 * Worker side: responds to each `WorkerRpcClient.call` with the result of `handleRequest`, and transfers the buffers that
 * `getTransferList` returns for it. Requests run concurrently.
 */
export function serveRpc<Request, Result>(
  handleRequest: (request: Request) => Result | Promise<Result>,
  getTransferList: (result: Result) => ArrayBuffer[] = () => [],
): void {
  const port = parentPort!;
  port.on('message', async ({ id, request }: RpcRequest<Request>) => {
    try {
      const result = await handleRequest(request);
      port.postMessage({ id, result } satisfies RpcResponse, getTransferList(result));
    } catch (error) {
      port.postMessage({
        id,
        error: serializeRequestError(error, `Worker request failed: ${error}`),
      } satisfies RpcResponse);
    }
  });
}

/** Anything but a `RequestError` becomes `engine_failed` with `fallbackMessage`. */
export function serializeRequestError(error: unknown, fallbackMessage: string): SerializedRequestError {
  if (!(error instanceof RequestError)) return { code: 'engine_failed', message: fallbackMessage };
  return { code: error.code, message: error.message, field: error.field };
}

export function deserializeRequestError({ code, message, field }: SerializedRequestError): RequestError {
  return new RequestError(code, message, field);
}
