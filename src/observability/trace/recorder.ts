import { createHmac, randomBytes } from 'node:crypto';
import { type FileHandle, open } from 'node:fs/promises';
import { setImmediate } from 'node:timers/promises';
import { SetupError } from '../../common/errors.ts';
import type { EngineEvent } from '../../engine/engine.ts';
import type { EngineSubmission, RequestObserver } from '../../generation/request-observer.ts';
import { createScopeKey } from '../../kv-cache/scope.ts';
import { FINE_BLOCK_TOKENS, TRACE_BLOCK_TOKENS } from './mooncake.ts';

const PRIVATE_MODE = 0o600;
/** Prompts are queued in memory until they are written. Beyond this many tokens, new requests are dropped. */
const MAX_PENDING_TOKENS = 2 ** 24;
const BLOCKS_PER_SLICE = 128;

export interface RecordedRequest {
  /** On the clock of `performance.now()`. */
  readonly arrivalMs: number;
  readonly scope: string;
  /** Must not change afterwards. */
  readonly promptTokenIds: Int32Array;
  readonly outputTokens: readonly number[];
  readonly checkpointPositions?: readonly number[];
  /** It may be set until `record`'s caller yields to the event loop. */
  endsInToolCall?: boolean;
}

/**
 * Appends a line in Mooncake's format for each engine submission that starts, once its first choice ends. A line has a
 * timestamp, lengths and keyed hashes, but no text.
 */
export class TraceRecorder implements RequestObserver {
  private readonly file: Pick<FileHandle, 'appendFile' | 'close'>;
  private readonly warn: (message: string) => void;
  /** Never stored, so a guessed prompt cannot be verified against the file. */
  private readonly hmacKey = randomBytes(32);
  /** The output of choice 0, for each submission that has started and has not been recorded. */
  private readonly outputsBySubmission = new WeakMap<EngineSubmission, number[]>();
  /** The output parser finds a tool call just after the event that ends the choice. */
  private readonly recordedRequests = new WeakMap<EngineSubmission, RecordedRequest>();
  private writeQueue: Promise<void> = Promise.resolve();
  private pendingTokens = 0;
  private isStopped = false;
  private hasWarnedOfDrops = false;

  constructor(file: Pick<FileHandle, 'appendFile' | 'close'>, warn: (message: string) => void = console.error) {
    this.file = file;
    this.warn = warn;
  }

  static async open(path: string): Promise<TraceRecorder> {
    let file: FileHandle | undefined;
    try {
      file = await open(path, 'a', PRIVATE_MODE);
      if ((await file.stat()).isFile()) await file.chmod(PRIVATE_MODE);
      return new TraceRecorder(file);
    } catch (error) {
      await file?.close();
      throw new SetupError(`Cannot write the trace file ${path}: ${(error as Error).message}`);
    }
  }

  onEngineEvent(submission: EngineSubmission, event: EngineEvent): void {
    if (event.type === 'started') this.outputsBySubmission.set(submission, []);
    else if (event.type === 'token' && event.choice === 0) this.outputsBySubmission.get(submission)?.push(event.token);
    else if (event.type === 'failed' || (event.type === 'finished' && event.choice === 0))
      this.recordSubmission(submission);
  }

  onEngineCancel(submission: EngineSubmission, choiceIndex = 0): void {
    if (choiceIndex === 0) this.recordSubmission(submission);
  }

  onEngineToolCall(submission: EngineSubmission, choiceIndex: number): void {
    const request = this.recordedRequests.get(submission);
    if (request && choiceIndex === 0) request.endsInToolCall = true;
  }

  /** Returns immediately and never throws. Hashing and writing happen later, in slices. */
  record(request: RecordedRequest): void {
    if (this.isStopped) return;
    if (this.pendingTokens > MAX_PENDING_TOKENS) {
      if (!this.hasWarnedOfDrops)
        this.warn('The trace file is being written too slowly, so requests are dropped from it.');
      this.hasWarnedOfDrops = true;
      return;
    }
    this.pendingTokens += request.promptTokenIds.length;
    this.writeQueue = this.writeQueue.then(() => this.write(request));
  }

  /** Flushes the queued requests first. */
  async close(): Promise<void> {
    await this.writeQueue;
    this.isStopped = true;
    await this.file.close();
  }

  private recordSubmission(submission: EngineSubmission): void {
    const outputTokens = this.outputsBySubmission.get(submission);
    if (!outputTokens) return;
    this.outputsBySubmission.delete(submission);
    const { promptTokenIds, tenant = '', cacheScope, checkpointPositions } = submission.request;
    const request = {
      arrivalMs: submission.submittedMs,
      scope: createScopeKey(tenant, cacheScope),
      promptTokenIds,
      outputTokens,
      checkpointPositions,
    };
    this.recordedRequests.set(submission, request);
    this.record(request);
  }

  private async write({
    arrivalMs,
    scope,
    promptTokenIds,
    outputTokens,
    checkpointPositions,
    endsInToolCall,
  }: RecordedRequest): Promise<void> {
    if (this.isStopped) return;
    try {
      const allTokens = new Int32Array(promptTokenIds.length + outputTokens.length);
      allTokens.set(promptTokenIds);
      allTokens.set(outputTokens, promptTokenIds.length);
      const line = JSON.stringify({
        timestamp: Math.round(performance.timeOrigin + arrivalMs),
        input_length: promptTokenIds.length,
        output_length: outputTokens.length,
        ends_in_tool_call: endsInToolCall,
        hash_ids: await this.computeBlockIds(scope, promptTokenIds, TRACE_BLOCK_TOKENS),
        fine_ids: await this.computeBlockIds(scope, allTokens, FINE_BLOCK_TOKENS),
        checkpoint_positions: checkpointPositions,
      });
      await this.file.appendFile(`${line}\n`);
    } catch (error) {
      this.isStopped = true;
      this.warn(`Stopped writing the trace file: ${(error as Error).message}`);
    }
    this.pendingTokens -= promptTokenIds.length;
  }

  /** Each id is chained over `scope` and all earlier blocks, so equal ids mean a prefix that the cache could share. */
  private async computeBlockIds(scope: string, tokens: Int32Array, blockTokens: number): Promise<number[]> {
    const ids: number[] = [];
    let digest = createHmac('sha256', this.hmacKey).update(scope, 'utf16le').digest();
    for (let start = 0; start < tokens.length; start += blockTokens) {
      if (ids.length % BLOCKS_PER_SLICE === 0) await setImmediate();
      const block = tokens.subarray(start, start + blockTokens);
      digest = createHmac('sha256', digest).update(block).digest();
      ids.push(digest.readUIntBE(0, 6));
    }
    return ids;
  }
}
