import { setImmediate } from 'node:timers/promises';
import { getHeapStatistics } from 'node:v8';
import { parentPort, threadId, workerData } from 'node:worker_threads';
import { RequestError } from '../../common/errors.ts';
import { sendReadyMessage } from '../../common/threads/worker-thread.ts';
import type { CompiledGrammar, GrammarMatcher } from './compile-grammar.ts';
import type {
  FromGrammarWorker,
  GrammarWorkerConfig,
  OpenMessage,
  ToGrammarWorker,
  ValidateMessage,
} from './grammar-protocol.ts';
import { MaskChannel } from './mask-channel.ts';
import { createMaskHasher, MaskProducer } from './mask-producer.ts';
import { MaskSignals } from './mask-signals.ts';
import { type OperationKind, OperationStatus } from './operation-status.ts';
import { SchemaValidator } from './schema-validator.ts';

const {
  vocabulary,
  compilerUrl,
  maskSalt,
  status: statusMemory,
  signals: signalMemory,
} = workerData as GrammarWorkerConfig;
const status = new OperationStatus(statusMemory);
const signals = new MaskSignals(signalMemory);
const compiledGrammars = new Map<string, { grammar: CompiledGrammar; validator: SchemaValidator }>();
const sessions = new Map<number, OpenMessage>();
const producersBySession = new Map<number, readonly MaskProducer[]>();
let queue: Promise<unknown> = Promise.resolve();

const { compileGrammar, createMaskBuilder }: typeof import('./compile-grammar.ts') = await import(
  compilerUrl ?? './compile-grammar.ts'
);
const maskBuilder = createMaskBuilder(vocabulary);

function sendMessage(message: FromGrammarWorker): void {
  parentPort!.postMessage(message);
}

/** Runs tasks serially. After an unexpected error the thread exits, and the pool migrates its sessions. */
function enqueueTask(task: () => unknown): Promise<unknown> {
  queue = queue.then(task).catch(() => process.exit(1));
  return queue;
}

/** After an error `status` stays set, so that the pool can attribute the crash to `ownerId`. */
async function runOperation(kind: OperationKind, ownerId: number, operation: () => unknown): Promise<void> {
  status.begin(kind, ownerId);
  await operation();
  status.end();
}

function isActive(session: OpenMessage): boolean {
  return sessions.get(session.sessionId) === session;
}

function compileSession({ tenant, key, source, schemas }: OpenMessage): void {
  const startMs = performance.now();
  // The grammar is compiled before the validator, because its errors include the JSON path.
  compiledGrammars.set(key, {
    grammar: compileGrammar(maskBuilder, source, tenant),
    validator: new SchemaValidator(schemas),
  });
  const { used_heap_size, external_memory } = getHeapStatistics();
  const heapBytes = used_heap_size + external_memory;
  sendMessage({ kind: 'compiled', key, compileMs: performance.now() - startMs, heapBytes });
}

async function openSession(session: OpenMessage): Promise<void> {
  const { sessionId, key, grammarId } = session;
  try {
    if (!compiledGrammars.has(key)) {
      // Lets a queued `release` message for this session be handled first.
      await setImmediate();
      if (isActive(session)) await runOperation('compile', grammarId, () => compileSession(session));
    }
    if (isActive(session)) await runOperation('mask', sessionId, () => startChoices(session));
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    status.end();
    sendMessage({ kind: 'rejected', sessionId, message: error.message, field: error.field });
  }
}

function createMatcher({ key, outputPrefix, field }: OpenMessage): GrammarMatcher {
  const matcher = compiledGrammars.get(key)!.grammar.createMatcher();
  if (outputPrefix === '' || matcher.acceptText(outputPrefix)) return matcher;
  const message = `The constraint in '${field}' does not allow the text of the last assistant message as a prefix of the output.`;
  throw new RequestError('invalid_request', message, field);
}

/** All choices share their first mask. It is ready before the request reaches the engine, which never waits for it. */
function startChoices(session: OpenMessage): void {
  const matcher = createMatcher(session);
  const mask = matcher.computeMask();
  const getMaskId = createMaskHasher(maskSalt + session.tenant);
  const producers = session.channels.map(
    (memory, choice) =>
      new MaskProducer(new MaskChannel(memory), getMaskId, () => (choice === 0 ? matcher : createMatcher(session))),
  );
  for (const producer of producers) producer.sendFirstMask(mask);
  producersBySession.set(session.sessionId, producers);
  // A migrated choice may have a pending request.
  signals.wakeWorker(threadId);
  sendMessage({ kind: 'opened', sessionId: session.sessionId });
}

/**
 * Computes one row for each pending request, so that draft rows delay no other choice's first row. Returns whether more
 * rows remain.
 */
function computePendingRows(): boolean {
  let [hasResponded, hasMoreRows] = [false, false];
  for (const [sessionId, producers] of producersBySession) {
    for (const producer of producers) {
      const version = producer.channel.getPendingVersion();
      if (version === undefined) continue;
      status.begin('mask', sessionId);
      if (producer.computeRow(version)) hasMoreRows = true;
      else hasResponded = true;
      status.end();
    }
  }
  if (hasResponded) signals.wakeEngine(threadId);
  return hasMoreRows;
}

/** Yields to the event loop between rows, so that messages are handled under any load. */
async function serveChannels(): Promise<never> {
  for (;;) {
    const word = signals.prepareWait(threadId);
    const hasMoreRows = await enqueueTask(computePendingRows);
    await ((!hasMoreRows && signals.waitForWakeUp(threadId, word)) || setImmediate());
  }
}

async function validateOutput({ sessionId, validationId, documents }: ValidateMessage): Promise<void> {
  const validator = compiledGrammars.get(sessions.get(sessionId)?.key ?? '')?.validator;
  if (!validator) return;
  await runOperation('validate', sessionId, () =>
    sendMessage({ kind: 'validated', sessionId, validationId, violation: validator.findViolation(documents) }),
  );
}

parentPort!.on('message', (message: ToGrammarWorker) => {
  switch (message.kind) {
    case 'open':
      sessions.set(message.sessionId, message);
      return enqueueTask(() => openSession(message));
    case 'validate':
      return enqueueTask(() => validateOutput(message));
    case 'release':
      producersBySession.delete(message.sessionId);
      return sessions.delete(message.sessionId);
    case 'evict':
      return enqueueTask(() => compiledGrammars.delete(message.key));
  }
});
sendReadyMessage();
void serveChannels();
