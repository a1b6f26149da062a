import { hash, randomUUID } from 'node:crypto';
import { LRUCache } from 'lru-cache';
import { RequestError } from '../../common/errors.ts';
import { ChannelAllocator } from './channel-allocator.ts';
import type { GrammarConstraint } from './grammar-constraint.ts';
import { DEFAULT_LIMITS, type GrammarLimits } from './grammar-limits.ts';
import type {
  GrammarWorkerConfig,
  OutputDocument,
  ValidationSchema,
  Violation,
  Vocabulary,
} from './grammar-protocol.ts';
import { GrammarSession } from './grammar-session.ts';
import type { GrammarSource } from './grammar-source.ts';
import { GrammarThread, STALL_THRESHOLD_MS, type ThreadListener } from './grammar-thread.ts';
import type { Operation } from './operation-status.ts';

const WATCHDOG_INTERVAL_MS = 25;
/** The maximum wait behind a slow operation before sessions migrate, regardless of the cost of migrating. */
const MAX_MIGRATION_DELAY_MS = 1000;
const REJECTION_TTL_MS = 60_000;

export interface GrammarRequest {
  readonly tenant: string;
  readonly source: GrammarSource;
  /** The schemas for `GrammarHandle.validate`. */
  readonly schemas?: readonly ValidationSchema[];
  readonly outputPrefix: string;
  readonly choiceCount: number;
  /** The request field that an error names. */
  readonly field: string;
}

export interface GrammarHandle {
  readonly constraint: GrammarConstraint;
  /** Resolves to the first violation, if any. Rejects with a RequestError on a timeout. */
  validate(documents: readonly OutputDocument[]): Promise<Violation | undefined>;
  /** Another request may reuse the masks' memory, so tokens that are sampled after this must be discarded. */
  close(): void;
}

const CLOSED_ERROR = new RequestError('engine_failed', 'The grammar was closed before generation finished.');

/**
 * Compiles grammars, serves their masks and validates output, on threads that start on first use. None of these
 * operations can be preempted, so a watchdog moves the other sessions away from a slow one, and terminates a thread
 * whose operation has timed out or lost its last client.
 */
export class GrammarPool {
  private readonly threads = new Set<GrammarThread>();
  private readonly workerConfig: Omit<GrammarWorkerConfig, 'status'>;
  private readonly allocator: ChannelAllocator;
  private readonly limits: GrammarLimits;
  /** The compile error of each recently rejected grammar, so that a client's retries are not compiled again. */
  private readonly rejections = new LRUCache<string, string>({ max: 1024, ttl: REJECTION_TTL_MS });
  private watchdog: NodeJS.Timeout | undefined;
  private lastSessionId = 0;
  private readonly listener: ThreadListener = {
    onRejected: (session, error) => this.closeSession(session, error),
    onCrash: (thread, isOutOfMemory) => this.handleCrash(thread, isOutOfMemory),
    onIdleTimeout: (thread) => this.stopThread(thread),
  };

  constructor(vocabulary: Vocabulary, limits: Partial<GrammarLimits> = {}, compilerUrl?: string) {
    this.limits = { ...DEFAULT_LIMITS, ...limits };
    this.allocator = new ChannelAllocator(vocabulary.size);
    const { signals } = this.allocator;
    this.workerConfig = {
      vocabulary,
      maxHeapBytes: this.limits.maxHeapBytes,
      compilerUrl,
      signals,
      maskSalt: randomUUID(),
    };
  }

  get threadCount(): number {
    return this.threads.size;
  }

  /** Resolves once the first mask is ready. `signal` has no effect after that. */
  async open(request: GrammarRequest, signal?: AbortSignal): Promise<GrammarHandle> {
    const { tenant, source, schemas = [], outputPrefix, choiceCount, field } = request;
    signal?.throwIfAborted();
    // The key includes `tenant`, so that cache hits are not a timing side channel between tenants.
    const digest = hash('sha256', JSON.stringify([tenant, source, schemas]), 'buffer');
    const key = digest.toString('base64');
    const rejection = this.rejections.get(key);
    if (rejection) throw createSchemaError(field, rejection);
    const channels = this.allocator.allocateChannels(choiceCount);
    this.lastSessionId = (this.lastSessionId + 1) | 0;
    const ids = { sessionId: this.lastSessionId, tenant, key, grammarId: digest.readInt32LE() };
    const session = new GrammarSession({ kind: 'open', ...ids, source, schemas, field, outputPrefix, channels });
    this.selectThread(session).addSession(session);
    while (this.limits.prestartsThreads && this.threads.size < this.limits.spreadThreadCount) this.startThread();
    this.watchdog ??= setInterval(() => this.runWatchdog(), WATCHDOG_INTERVAL_MS);
    const abort = () => this.closeSession(session, signal!.reason);
    signal?.addEventListener('abort', abort);
    try {
      await session.opening.promise;
    } catch (error) {
      this.releaseSession(session);
      throw error;
    } finally {
      signal?.removeEventListener('abort', abort);
    }
    return {
      constraint: { channels, stopTokenIds: this.workerConfig.vocabulary.stopTokenIds },
      validate: (documents) => this.validate(session, documents),
      close: () => this.releaseSession(session),
    };
  }

  async close(): Promise<void> {
    const threads = [...this.threads];
    this.threads.clear();
    for (const session of threads.flatMap(({ sessions }) => [...sessions.values()])) session.close(CLOSED_ERROR);
    this.stopWatchdog();
    await Promise.all(threads.map((thread) => thread.stop()));
  }

  private validate(session: GrammarSession, documents: readonly OutputDocument[]): Promise<Violation | undefined> {
    const thread = this.findThread(session);
    if (!thread) return Promise.reject(session.error);
    const { message, promise } = session.addValidation(documents);
    thread.send(message);
    return promise;
  }

  private closeSession(session: GrammarSession, error: unknown): void {
    session.close(error);
    this.findThread(session)?.removeSession(session);
  }

  private releaseSession(session: GrammarSession): void {
    if (session.isReleased) return;
    session.isReleased = true;
    this.closeSession(session, CLOSED_ERROR);
    if (session.channels.every((channel) => channel.releaseRows()))
      this.allocator.freeChannels(session.message.channels);
  }

  private findThread({ message }: GrammarSession): GrammarThread | undefined {
    return this.threads.values().find(({ sessions }) => sessions.has(message.sessionId));
  }

  private getTenantThreads(tenant: string): GrammarThread[] {
    return [...this.threads].filter((thread) => thread.servesTenant(tenant));
  }

  private findSharedThread(tenant: string): GrammarThread | undefined {
    return findLeastLoaded(this.getTenantThreads(tenant).filter(canCompile));
  }

  /** Never waits. Tenants share a thread only when there are more of them than threads. */
  private selectThread({ tenant, message: { key } }: GrammarSession): GrammarThread {
    const threads = [...this.threads];
    const tenantThreads = this.getTenantThreads(tenant);
    const usedCount = threads.filter(({ sessions }) => sessions.size > 0).length;
    const { limits } = this;
    const canAcquire =
      tenantThreads.length < limits.maxThreadsPerTenant && usedCount < limits.maxThreads - limits.reservedThreadCount;
    const cached = [...tenantThreads, ...(canAcquire ? threads.filter(isIdle) : [])].filter((thread) =>
      thread.hasGrammar(key),
    );
    if (cached.length > 0) {
      const thread = findLeastLoaded(cached.filter((thread) => !thread.isStalled())) ?? cached[0]!;
      const canSpread = canAcquire && usedCount < limits.spreadThreadCount && !thread.isStalled();
      return (canSpread && thread.choiceCount >= limits.spreadChoiceCount && this.acquireThread()) || thread;
    }
    const sharedThread = this.findSharedThread(tenant);
    const acquired =
      canAcquire && !(sharedThread && usedCount >= limits.threadSharingThreshold) && this.acquireThread();
    if (acquired) return acquired;
    const otherThreads = threads.filter((thread) => thread.sessions.size > 0 && canCompile(thread));
    return (
      sharedThread ??
      findLeastLoaded(tenantThreads) ??
      findLeastLoaded(otherThreads) ??
      this.acquireThread() ??
      findLeastLoaded(threads)!
    );
  }

  /** Returns an idle or a new thread, or undefined if none is idle and the pool has `maxThreads`. */
  private acquireThread(): GrammarThread | undefined {
    const idle = this.threads.values().find((thread) => isIdle(thread) && !thread.isNearHeapLimit());
    return idle || this.threads.size >= this.limits.maxThreads ? idle : this.startThread();
  }

  private startThread(): GrammarThread {
    const thread = new GrammarThread(this.workerConfig, this.listener);
    this.threads.add(thread);
    return thread;
  }

  private runWatchdog(): void {
    for (const thread of [...this.threads]) this.checkThread(thread);
    const isActive = this.threads.values().some((thread) => thread.sessions.size > 0 || thread.sampleOperation());
    if (!isActive) this.stopWatchdog();
  }

  private stopWatchdog(): void {
    clearInterval(this.watchdog);
    this.watchdog = undefined;
  }

  private checkThread(thread: GrammarThread): void {
    const operation = thread.sampleOperation();
    const timeoutMs = operation?.kind === 'compile' ? this.limits.compileTimeoutMs : this.limits.operationTimeoutMs;
    if (thread.sessions.size === 0 && thread.isNearHeapLimit()) this.stopThread(thread);
    else if (!operation) return;
    else if (operation.elapsedMs > timeoutMs) this.failOperation(thread, operation, `took over ${timeoutMs} ms`);
    else this.unblockSessions(thread, operation, operation.elapsedMs);
  }

  private unblockSessions(thread: GrammarThread, operation: Operation, elapsedMs: number): void {
    const owners = thread.getOwners(operation);
    const excessMs = Math.max(elapsedMs, ...owners.map((owner) => owner.updateExcessMs(WATCHDOG_INTERVAL_MS)));
    if (excessMs <= STALL_THRESHOLD_MS) return;
    // A session that is nearly as slow would only block the others again, wherever they move.
    const blocked = [...thread.sessions.values()].filter(
      (session) => !owners.includes(session) && session.updateExcessMs() <= Math.max(STALL_THRESHOLD_MS, excessMs / 4),
    );
    // Sessions migrate only once they have waited as long as recompiling their grammars would take.
    if (excessMs <= Math.min(STALL_THRESHOLD_MS + thread.sumCompileMs(blocked), MAX_MIGRATION_DELAY_MS)) return;
    if (owners.length === 0) this.stopThread(thread);
    else this.migrateSessions(thread, blocked, owners[0]!.tenant, excessMs);
  }

  /** Open sessions migrate only to an unused thread, because recompiling on a shared one would block its sessions. */
  private migrateSessions(
    source: GrammarThread,
    sessions: readonly GrammarSession[],
    slowTenant: string,
    blockedMs: number,
  ): void {
    const otherTenantSessions = sessions.filter(({ tenant }) => tenant !== slowTenant);
    const candidates = otherTenantSessions.length > 0 ? otherTenantSessions : sessions;
    const canAcquire =
      otherTenantSessions.length > 0 || this.getTenantThreads(slowTenant).length < this.limits.maxThreadsPerTenant;
    const unusedThread = candidates.length > 0 && canAcquire ? this.acquireThread() : undefined;
    // The slow operation usually ends first: it is a thread's first scan of the vocabulary, which a new one would repeat.
    if (unusedThread?.isStarting && blockedMs <= MAX_MIGRATION_DELAY_MS) return;
    for (const session of candidates) {
      const target = unusedThread ?? (session.isOpen ? undefined : this.findSharedThread(session.tenant));
      if (!target || target === source) continue;
      source.removeSession(session);
      target.addSession(session);
    }
  }

  private handleCrash(thread: GrammarThread, isOutOfMemory: boolean): void {
    const operation = thread.sampleOperation();
    const cause = isOutOfMemory ? `needed over ${this.limits.maxHeapBytes / 2 ** 20} MiB` : undefined;
    if (operation) {
      this.failOperation(thread, operation, cause);
      return;
    }
    const error = new RequestError('engine_failed', 'A grammar thread exited outside any operation.');
    for (const session of [...thread.sessions.values()]) this.closeSession(session, error);
    this.stopThread(thread);
  }

  /** `exceededLimit` is undefined if the operation threw. */
  private failOperation(thread: GrammarThread, operation: Operation, exceededLimit?: string): void {
    const reason = describeFailure(operation, exceededLimit);
    for (const session of thread.getOwners(operation)) {
      if (operation.kind === 'compile') this.rejections.set(session.message.key, reason);
      this.closeSession(session, createSchemaError(session.message.field, reason));
    }
    this.stopThread(thread);
  }

  /** The remaining sessions of `thread` migrate to other threads. */
  private stopThread(thread: GrammarThread): void {
    this.threads.delete(thread);
    void thread.stop();
    for (const session of thread.sessions.values()) this.selectThread(session).addSession(session);
  }
}

function isIdle(thread: GrammarThread): boolean {
  return thread.sessions.size === 0 && !thread.sampleOperation();
}

function canCompile(thread: GrammarThread): boolean {
  return !thread.isStalled() && !thread.isNearHeapLimit();
}

function findLeastLoaded(threads: readonly GrammarThread[]): GrammarThread | undefined {
  return threads.toSorted((first, second) => first.choiceCount - second.choiceCount)[0];
}

function describeFailure({ kind }: Operation, exceededLimit?: string): string {
  const action = { compile: 'compile', mask: 'compute a token mask', validate: 'validate the output' }[kind];
  if (exceededLimit) return `${exceededLimit} to ${action}. Simplify its patterns or length bounds`;
  return kind === 'compile'
    ? 'could not be compiled. Check that its bounds and patterns can be met'
    : `failed to ${action}`;
}

function createSchemaError(field: string, reason: string): RequestError {
  return new RequestError('invalid_request', `The schema in '${field}' ${reason}.`, field);
}
