import type { RequestError } from '../../common/errors.ts';
import type { RunnerLimits, ScheduledSequence } from '../../runner/runner.ts';
import type { Sequence } from '../sequence.ts';
import { estimateCost } from './cost-model.ts';

/** A chunk holds its window blocks beside the window before it, so its length is limited to this or to one window. */
const MIN_WINDOW_CHUNK_LIMIT = 1024;
/** The input of most overlapped decode entries, which is cheaper to share than to create. */
const PLACEHOLDER_TOKEN = new Int32Array(1);

/** One sequence's part of a step: the positions from `start` to `end`. */
export interface BatchEntry {
  readonly sequence: Sequence;
  readonly start: number;
  /** After the step is submitted, it is lowered to exclude the rows that turn out to follow a wrong token. */
  end: number;
  /** The position of the first logits row. */
  readonly logitsStart: number;
  logitsRowCount: number;
  /** The leading tokens that are the previous step's samples, from index `firstSampledInput` on. */
  readonly sampledInputCount: number;
  readonly firstSampledInput: number;
  /** The number of trailing tokens that are draft tokens. */
  draftLength: number;
  /** `draftLength` if the runner's MTP head produces them, and otherwise 0. */
  modelDraftLength: number;

  // `planSampling` sets the rest. The entry's samples are its scored prompt tokens, then `sampleCount` for each choice.
  firstSample: number;
  promptSampleCount: number;
  sampleCount: number;
  /** If true, the last known token must be computed again once its grammar mask arrives. */
  isMaskLate: boolean;
  error: RequestError | undefined;
}

/** A sequence that `SequenceAdmitter.checkAdmission` rejected. */
export interface Rejection {
  readonly sequence: Sequence;
  readonly error: RequestError;
}

/** The result of `Scheduler.schedule`: the work of one step. */
export class Batch {
  readonly entries: BatchEntry[] = [];
  /** These were removed from the waiting queue, and the caller must finish them. */
  readonly rejections: Rejection[] = [];
  tokenCount = 0;
  /** The sum of `estimateCost` over `entries`. */
  cost = 0;
  /** The maximum `tokenCount`. The scheduler lowers it as it adds prefill chunks. */
  tokenBudget: number;
  /** False if the step must be collected before the next is scheduled, for the sake of draft tokens. */
  allowsOverlap = true;
  /** Whether a sequence with a grammar mask has been added. */
  hasMasks = false;
  private remainingLogitsRows: number;
  private readonly maxChunkLength: number;

  constructor(limits: RunnerLimits) {
    this.tokenBudget = limits.maxBatchTokens;
    this.remainingLogitsRows = limits.maxLogitsRows;
    this.maxChunkLength = Math.max(MIN_WINDOW_CHUNK_LIMIT, limits.cacheGroups?.slidingWindow?.windowSize ?? Infinity);
  }

  get remainingTokens(): number {
    return this.tokenBudget - this.tokenCount;
  }

  get remainingDraftTokens(): number {
    return Math.min(this.remainingTokens, this.remainingLogitsRows);
  }

  /** Adds as many uncomputed tokens as fit, which may be none. Skips a sequence that waits for KV or a grammar mask. */
  addSequence(sequence: Sequence): void {
    const { nextPosition: start, sampledInputCount, inFlightEntry } = sequence;
    const logitsStart = Math.max(start, sequence.firstLogitsPosition);
    const maxLength = Math.min(sequence.uncomputedTokens, this.remainingTokens, this.maxChunkLength);
    const end = Math.min(start + maxLength, logitsStart + this.remainingLogitsRows);
    if (end <= start || sequence.status !== 'running' || sequence.mask?.isBlocked()) return;
    const logitsRowCount = Math.max(0, end - logitsStart);
    sequence.ensureCapacity(end);
    this.hasMasks ||= sequence.mask !== undefined;
    this.entries.push({
      sequence,
      start,
      end,
      logitsStart,
      logitsRowCount,
      sampledInputCount,
      firstSampledInput: inFlightEntry ? inFlightEntry.firstSample + inFlightEntry.promptSampleCount : 0,
      draftLength: 0,
      modelDraftLength: 0,
      firstSample: 0,
      promptSampleCount: 0,
      sampleCount: 0,
      isMaskLate: false,
      error: undefined,
    });
    this.consumeBudget(start, end, logitsRowCount);
  }

  addDraft(entry: BatchEntry, draftTokens: readonly number[]): void {
    entry.sequence.setDraftTokens(draftTokens, entry.end);
    this.consumeBudget(entry.end, entry.end + draftTokens.length, draftTokens.length);
    entry.end += draftTokens.length;
    entry.logitsRowCount += draftTokens.length;
    entry.draftLength = draftTokens.length;
  }

  addModelDraft(entry: BatchEntry, draftLength: number): void {
    this.addDraft(entry, new Array<number>(draftLength).fill(0));
    entry.modelDraftLength = draftLength;
  }

  get hasModelDrafts(): boolean {
    return this.entries.some(({ modelDraftLength }) => modelDraftLength > 0);
  }

  /** Whether the step samples the first token of a request. */
  get hasFirstTokens(): boolean {
    return this.entries.some(({ sequence, sampleCount }) => sampleCount > 0 && !sequence.hasOutputTokens);
  }

  /** Replaces the placeholders of `addModelDraft` with the result of `Runner.readDraftTokens`. */
  setModelDrafts(draftTokens: Int32Array): void {
    let offset = 0;
    for (const { sequence, start, modelDraftLength } of this.entries) {
      sequence.setDraftTokens(draftTokens.subarray(offset, offset + modelDraftLength), start + 1);
      offset += modelDraftLength;
    }
  }

  /** Moves the end of `entry` back to `end`, and removes the entry if no token remains. */
  truncateEntry(entry: BatchEntry, end: number): void {
    this.tokenCount -= entry.end - end;
    this.cost -= estimateCost(end, entry.end);
    entry.logitsRowCount = Math.max(0, entry.logitsRowCount - (entry.end - end));
    entry.draftLength = Math.max(0, entry.draftLength - (entry.end - end));
    entry.modelDraftLength = Math.min(entry.modelDraftLength, entry.draftLength);
    entry.end = end;
    if (end === entry.start) this.entries.splice(this.entries.indexOf(entry), 1);
  }

  markInFlight(): void {
    for (const entry of this.entries) entry.sequence.inFlightEntry = entry;
  }

  toScheduledSequences(): ScheduledSequence[] {
    return this.entries.map(toScheduledSequence);
  }

  private consumeBudget(start: number, end: number, logitsRowCount: number): void {
    this.tokenCount += end - start;
    this.cost += estimateCost(start, end);
    this.remainingLogitsRows -= logitsRowCount;
  }
}

function toScheduledSequence(entry: BatchEntry): ScheduledSequence {
  const { sequence, start: position, end, logitsRowCount, modelDraftLength } = entry;
  const { pages, groups } = sequence.allocation;
  const count = Math.min(entry.sampledInputCount, end - position);
  return {
    tokens: count === 1 && end === position + 1 ? PLACEHOLDER_TOKEN : sequence.tokens.subarray(position, end),
    sampledInputs: count > 0 ? { firstSample: entry.firstSampledInput, count } : undefined,
    modelDraftLength,
    position,
    pages,
    window: groups?.window?.toTable(position),
    recurrent: groups?.state?.toTable(),
    logitsRowCount,
    temperature: sequence.temperature,
  };
}
