import type { Worker } from 'node:worker_threads';
import { RequestError } from '../../common/errors.ts';
import { spawnWorker } from '../../common/threads/worker-thread.ts';
import type { FromGrammarWorker, GrammarWorkerConfig, ToGrammarWorker } from './grammar-protocol.ts';
import type { GrammarSession } from './grammar-session.ts';
import { type Operation, OperationStatus } from './operation-status.ts';

/** Excludes the grammars that are in use. */
const MAX_CACHED_GRAMMARS = 32;
const IDLE_TIMEOUT_MS = 10 * 60_000;
/** A session that has exceeded its time budget by this much counts as blocking the others on its thread. */
export const STALL_THRESHOLD_MS = 150;

export interface ThreadListener {
  onRejected(session: GrammarSession, error: RequestError): void;
  onCrash(thread: GrammarThread, isOutOfMemory: boolean): void;
  onIdleTimeout(thread: GrammarThread): void;
}

/** The pool's handle on one grammar worker. */
export class GrammarThread {
  readonly sessions = new Map<number, GrammarSession>();
  /** True until the worker has indexed the vocabulary, which can take a second. */
  isStarting = true;
  private readonly worker: Worker;
  private readonly status = new OperationStatus();
  private readonly listener: ThreadListener;
  private readonly maxHeapBytes: number;
  private readonly idleTimer: NodeJS.Timeout;
  /** The compile time of each cached grammar, least recently used first. */
  private readonly compileMsByKey = new Map<string, number>();
  private heapBytes = 0;
  private isStopped = false;
  private lastSample = { sequenceNumber: 0, firstSeenMs: 0 };

  constructor(config: Omit<GrammarWorkerConfig, 'status'>, listener: ThreadListener) {
    this.listener = listener;
    this.maxHeapBytes = config.maxHeapBytes;
    const { worker, ready, stopCause, exited } = spawnWorker(new URL('./grammar-worker.ts', import.meta.url), {
      workerData: { ...config, status: this.status.memory } satisfies GrammarWorkerConfig,
      onMessage: (message: FromGrammarWorker) => this.handleMessage(message),
      resourceLimits: { maxOldGenerationSizeMb: config.maxHeapBytes / 2 ** 20 },
    });
    this.worker = worker;
    void Promise.allSettled([ready]).then(() => (this.isStarting = false));
    void Promise.all([stopCause, exited]).then(([{ code }]: [NodeJS.ErrnoException, unknown]) => {
      if (!this.isStopped) listener.onCrash(this, code === 'ERR_WORKER_OUT_OF_MEMORY');
    });
    this.worker.unref();
    this.idleTimer = setTimeout(() => this.sessions.size === 0 && listener.onIdleTimeout(this), IDLE_TIMEOUT_MS);
    this.idleTimer.unref();
  }

  get choiceCount(): number {
    return this.sessions.values().reduce((sum, { channels }) => sum + channels.length, 0);
  }

  servesTenant(tenant: string): boolean {
    return this.sessions.values().some((session) => session.tenant === tenant);
  }

  /** Whether the worker has compiled the grammar, or has been sent a session that uses it. */
  hasGrammar(key: string): boolean {
    return this.compileMsByKey.has(key) || this.isInUse(key);
  }

  /** A thread near `maxHeapBytes` compiles nothing more, and is stopped once it has no sessions. */
  isNearHeapLimit(): boolean {
    return this.heapBytes > this.maxHeapBytes / 2;
  }

  isStalled(): boolean {
    const elapsedMs = this.sampleOperation()?.elapsedMs ?? 0;
    return (
      elapsedMs > STALL_THRESHOLD_MS ||
      this.sessions.values().some((session) => session.updateExcessMs() > STALL_THRESHOLD_MS)
    );
  }

  /** `elapsedMs` counts from the first sample that saw this operation. */
  sampleOperation(): (Operation & { readonly elapsedMs: number }) | undefined {
    const operation = this.status.read();
    if (!operation) return undefined;
    const { sequenceNumber } = operation;
    const nowMs = performance.now();
    if (sequenceNumber !== this.lastSample.sequenceNumber) this.lastSample = { sequenceNumber, firstSeenMs: nowMs };
    return { ...operation, elapsedMs: nowMs - this.lastSample.firstSeenMs };
  }

  /** The sessions that wait for the operation's result. Empty if their clients have disconnected. */
  getOwners({ kind, ownerId }: Operation): GrammarSession[] {
    const idField = kind === 'compile' ? 'grammarId' : 'sessionId';
    return [...this.sessions.values()].filter(({ message }) => message[idField] === ownerId);
  }

  /** The time to recompile the grammars of `sessions` on another thread. */
  sumCompileMs(sessions: readonly GrammarSession[]): number {
    const keys = new Set(sessions.map(({ message }) => message.key));
    return keys.values().reduce((sum, key) => sum + (this.compileMsByKey.get(key) ?? 0), 0);
  }

  addSession(session: GrammarSession): void {
    this.sessions.set(session.message.sessionId, session);
    for (const channel of session.channels) channel.setOwner(this.worker.threadId);
    this.send(session.message);
    for (const { message } of session.validations.values()) this.send(message);
  }

  removeSession({ message: { sessionId, key } }: GrammarSession): void {
    this.sessions.delete(sessionId);
    this.send({ kind: 'release', sessionId });
    const compileMs = this.compileMsByKey.get(key);
    if (this.compileMsByKey.delete(key)) this.compileMsByKey.set(key, compileMs!);
    this.evictUnusedGrammars();
    this.idleTimer.refresh();
  }

  send(message: ToGrammarWorker): void {
    this.worker.postMessage(message);
  }

  /** Leaves `sessions` unchanged, for the caller to migrate or close. */
  async stop(): Promise<void> {
    const { threadId } = this.worker;
    const channels = [...this.sessions.values()].flatMap((session) => session.channels);
    clearTimeout(this.idleTimer);
    this.isStopped = true;
    await this.worker.terminate();
    if (threadId > 0) for (const channel of channels) channel.breakLock(threadId);
  }

  private isInUse(key: string): boolean {
    return this.sessions.values().some(({ message }) => message.key === key);
  }

  private evictUnusedGrammars(): void {
    if (this.compileMsByKey.size <= MAX_CACHED_GRAMMARS) return;
    const keysInUse = new Set(this.sessions.values().map(({ message }) => message.key));
    const unusedKeys = [...this.compileMsByKey.keys()].filter((key) => !keysInUse.has(key));
    for (const key of unusedKeys.slice(0, -MAX_CACHED_GRAMMARS)) {
      this.compileMsByKey.delete(key);
      this.send({ kind: 'evict', key });
    }
  }

  private handleMessage(message: FromGrammarWorker): void {
    if (this.isStopped) return;
    if (message.kind === 'compiled') {
      this.compileMsByKey.set(message.key, message.compileMs);
      this.heapBytes = message.heapBytes;
      return;
    }
    const session = this.sessions.get(message.sessionId);
    if (!session) return;
    if (message.kind === 'opened') session.markOpen();
    else if (message.kind === 'validated') session.resolveValidation(message.validationId, message.violation);
    else this.listener.onRejected(session, new RequestError('invalid_request', message.message, message.field));
  }
}
