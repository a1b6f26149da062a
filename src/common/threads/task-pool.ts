import { posix } from 'node:path';
import pLimit from 'p-limit';
import { RequestError } from '../errors.ts';
import { type SerializedBatches, serializeBatches } from './batched-clone.ts';
import type { TaskRequest, TaskResult } from './task-worker.ts';
import { TenantLimiter } from './tenant-limiter.ts';
import { runInSlices } from './time-slices.ts';
import { deserializeRequestError, WorkerRpcClient } from './worker-rpc.ts';

export const MAX_TASK_THREADS = 4;
/** A task can use 70 times its input size in memory, so tasks with a larger input than this run one at a time. */
export const MAX_CONCURRENT_INPUT_BYTES = 2 * 2 ** 20;
/** An idle thread collects no garbage, so one with a larger heap than this is stopped after its task. */
export const MAX_IDLE_HEAP_BYTES = 128 * 2 ** 20;
const IDLE_TIMEOUT_MS = 60_000;

/**
 * Calls `runTask(input)` of the module at the file URL `moduleUrl` on another thread. Resolves to the serialized
 * result, which the caller deserializes or forwards.
 */
export type TaskRunner = (moduleUrl: string, input: unknown) => Promise<SerializedBatches>;

type TaskThread = WorkerRpcClient<TaskRequest>;

/**
 * A thread pool for long tasks that cannot yield, such as `JSON.parse` or rendering a template. Each tenant runs one
 * task at a time, so its backlog cannot occupy every thread. Threads start on demand and exit when idle.
 */
export class TaskPool {
  private readonly threadLimit = pLimit(MAX_TASK_THREADS);
  private readonly largeInputLimit = pLimit(1);
  private readonly tenantLimiter = new TenantLimiter(1, MAX_TASK_THREADS);
  private readonly threads = new Set<TaskThread>();
  private readonly idleTimers = new Map<TaskThread, NodeJS.Timeout>();
  private isClosed = false;

  getTaskRunner(tenant: string): TaskRunner {
    return (moduleUrl, input) => this.tenantLimiter.run(tenant, () => this.runTask(moduleUrl, input));
  }

  async close(): Promise<void> {
    this.isClosed = true;
    await Promise.all([...this.threads].map((thread) => this.stopThread(thread)));
  }

  private async runTask(moduleUrl: string, input: unknown): Promise<SerializedBatches> {
    const request: TaskRequest = { moduleUrl, input: await runInSlices(serializeBatches(input)) };
    const inputBytes = request.input.reduce((sum, { byteLength }) => sum + byteLength, 0);
    const runOnThread = () => this.threadLimit(() => this.sendRequest(this.acquireThread(), request));
    const result = await (inputBytes > MAX_CONCURRENT_INPUT_BYTES ? this.largeInputLimit(runOnThread) : runOnThread());
    if ('error' in result) throw deserializeRequestError(result.error);
    return result.output;
  }

  private async sendRequest(thread: TaskThread, request: TaskRequest): Promise<TaskResult> {
    try {
      const result = await thread.call<TaskResult>(request, request.input);
      if (result.heapBytes > MAX_IDLE_HEAP_BYTES) await this.stopThread(thread);
      else this.releaseThread(thread);
      return result;
    } catch (error) {
      void this.stopThread(thread);
      const taskName = posix.basename(request.moduleUrl);
      throw new RequestError('engine_failed', `The task ${taskName} failed. ${(error as Error).message}`);
    }
  }

  private acquireThread(): TaskThread {
    if (this.isClosed) throw new RequestError('engine_failed', 'The task pool is closed.');
    // The most recently used thread has the most code compiled, and the others can time out.
    const thread = [...this.idleTimers.keys()].findLast(({ isStopped }) => !isStopped) ?? this.startThread();
    this.clearIdleTimer(thread);
    return thread;
  }

  private startThread(): TaskThread {
    const thread: TaskThread = new WorkerRpcClient('task', new URL('./task-worker.ts', import.meta.url));
    this.threads.add(thread);
    return thread;
  }

  private releaseThread(thread: TaskThread): void {
    if (!this.threads.has(thread)) return;
    this.idleTimers.set(thread, setTimeout(() => void this.stopThread(thread), IDLE_TIMEOUT_MS).unref());
  }

  private clearIdleTimer(thread: TaskThread): void {
    clearTimeout(this.idleTimers.get(thread));
    this.idleTimers.delete(thread);
  }

  private async stopThread(thread: TaskThread): Promise<void> {
    this.clearIdleTimer(thread);
    this.threads.delete(thread);
    await thread.close();
  }
}
