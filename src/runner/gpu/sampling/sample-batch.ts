import { isGreedy, type TokenLogprobs } from '../../../common/sampling-options.ts';
import type { SamplerOutput, SamplingParams, SamplingRequest } from '../../runner.ts';
import { createStreamKey, getKeyedUniform } from '../../sampling/keyed-random.ts';
import { hasPenalties, masksStopTokens } from '../../sampling/logits-processor.ts';
import type { KernelScalars } from '../cuda/kernel-module.ts';
import {
  BINS_PER_OCTAVE,
  JOB_WORD_COUNT,
  MAX_TOP_LOGPROBS,
  type SamplingFeatures,
  TILE_SIZE,
} from '../cuda/sampling-module.ts';
import { MaskCache } from './mask-cache.ts';

/** The fields of `SampleJob` in native/cuda/sampling-params.cuh, as indices in units of each field's size. */
const DOUBLES = { repetition: 2, inverseRepetition: 3, presence: 4, frequency: 5, topP: 6, uniform: 7 };
const FLOATS = { binScale: 16, minPDistance: 17 };
const INTS = { row: 18, topK: 19, scoredToken: 20, masksStopTokens: 21, draftCount: 25, topLogprobCount: 27 };
const OFFSETS = { state: 22, mask: 23, draft: 24, logprobs: 26 };

export const ABSENT = -1;
/** The average number of draft tokens per job that a batch has room for. */
const DRAFT_WORDS_PER_JOB = 16;
/** An f32 that is not 0, which would mean greedy sampling. */
const MIN_BIN_SCALE = 1e-30;

export interface BatchLimits {
  readonly vocabularySize: number;
  readonly maxJobCount: number;
  readonly maxUpdateCount: number;
  /** Of all the batches of a step. */
  readonly maxSampleCount: number;
}

/** A copy to word `offset` of the kernels' input buffer. */
export interface Upload {
  readonly offset: number;
  readonly words: Int32Array;
}

/** Encodes the inputs of one launch of the sampling kernels, and decodes their results. */
export class SampleBatch implements SamplingFeatures {
  /** The size of the kernels' input buffer, which has `upload` and then `masks`. */
  readonly inputWordCount: number;
  readonly masks: MaskCache;
  readonly results: Int32Array;
  readonly limits: BatchLimits;
  jobCount = 0;
  hasHistograms = false;
  hasLogprobs = false;
  /** The jobs, then their draft tokens, then the updates of the token states. */
  private readonly upload: Int32Array;
  private readonly floats: Float32Array;
  private readonly doubles: Float64Array;
  private readonly updates: Int32Array;
  private reservedJobCount = 0;
  private uploadLength = 0;
  private resultLength = 0;
  private updateCount = 0;

  constructor(limits: BatchLimits, allocate: (bytes: number) => ArrayBuffer) {
    const { vocabularySize, maxJobCount, maxUpdateCount } = limits;
    this.limits = limits;
    this.masks = new MaskCache(vocabularySize, maxJobCount, allocate);
    this.updates = new Int32Array(2 * maxUpdateCount);
    const jobWordCount = JOB_WORD_COUNT + DRAFT_WORDS_PER_JOB;
    const memory = allocate(8 * (Math.ceil((maxJobCount * jobWordCount) / 2) + maxUpdateCount));
    this.upload = new Int32Array(memory);
    // The last tile of a row reads past the end of its mask.
    this.inputWordCount = this.upload.length + this.masks.deviceWordCount + TILE_SIZE / 32;
    this.floats = new Float32Array(memory);
    this.doubles = new Float64Array(memory);
    this.results = new Int32Array(allocate(4 * maxJobCount * (2 + 2 * MAX_TOP_LOGPROBS)));
  }

  get hasUpdates(): boolean {
    return this.updateCount > 0;
  }

  /** Starts an empty batch, which will get at most `sampleCount` jobs. */
  reset(sampleCount: number): void {
    this.reservedJobCount = Math.min(sampleCount, this.limits.maxJobCount);
    this.uploadLength = this.reservedJobCount * JOB_WORD_COUNT;
    this.upload.fill(0, 0, this.uploadLength);
    this.resultLength = this.reservedJobCount;
    this.jobCount = this.updateCount = 0;
    this.hasHistograms = this.hasLogprobs = false;
    this.masks.startBatch();
  }

  hasRoomForJob(draftCount: number): boolean {
    const freeWordCount = this.upload.length - this.updates.length - this.uploadLength;
    return this.jobCount < this.reservedJobCount && draftCount <= freeWordCount;
  }

  hasRoomForUpdate(): boolean {
    return this.updateCount < this.limits.maxUpdateCount;
  }

  /** See `updateTokenStates` in native/cuda/sampling-tile.cuh. */
  addUpdate(index: number, value: number): void {
    this.updates[2 * this.updateCount] = index;
    this.updates[2 * this.updateCount++ + 1] = value;
  }

  /** Adds sample `index` of `request`. `stateOffset` is that of its choice's slot, or `ABSENT`. */
  addJob(request: SamplingRequest, index: number, stateOffset: number): void {
    const { upload } = this;
    const { params, tokens, position, topLogprobs } = request;
    const start = this.jobCount++ * JOB_WORD_COUNT;
    upload[start + INTS.row] = request.firstRow + index;
    upload[start + INTS.scoredToken] = params ? ABSENT : tokens[position + index]!;
    upload[start + OFFSETS.state] = stateOffset;
    upload[start + OFFSETS.mask] = request.masks ? upload.length + this.masks.acquireMask(request, index) : ABSENT;
    upload[start + OFFSETS.logprobs] = topLogprobs === undefined ? ABSENT : this.resultLength;
    if (topLogprobs !== undefined) {
      if (topLogprobs > MAX_TOP_LOGPROBS) {
        throw new RangeError(`topLogprobs must be at most ${MAX_TOP_LOGPROBS}, got ${topLogprobs}`);
      }
      const topCount = Math.min(topLogprobs, this.limits.vocabularySize);
      upload[start + INTS.topLogprobCount] = topCount;
      this.resultLength += 1 + 2 * topCount;
      this.hasLogprobs = true;
    }
    if (!params) return;
    if (stateOffset !== ABSENT) this.writePenalties(start, params, request, index);
    if (!isGreedy(params)) this.writeFilters(start, params, position + index);
  }

  /** Ends the batch. Returns its uploads, the part of `results` that it uses, and the kernels' scalars. */
  finish(firstSample: number): { uploads: Upload[]; results: Int32Array; scalars: KernelScalars } {
    const { uploadLength, updateCount } = this;
    this.upload.set(this.updates.subarray(0, 2 * updateCount), uploadLength);
    const uploads: Upload[] = [{ offset: 0, words: this.upload.subarray(0, uploadLength + 2 * updateCount) }];
    const { offset, words } = this.masks.getUpload();
    if (words.length > 0) uploads.push({ offset: this.upload.length + offset, words });
    return {
      uploads,
      results: this.results.subarray(0, this.resultLength),
      scalars: {
        rowCount: this.jobCount,
        columnCount: this.limits.vocabularySize,
        longArguments: [uploadLength, updateCount, firstSample],
      },
    };
  }

  /** A copy of the results, which must have arrived. */
  readOutput(): SamplerOutput {
    const results = this.results.slice(0, this.resultLength);
    const jobs = this.upload.slice(0, this.hasLogprobs ? this.jobCount * JOB_WORD_COUNT : 0);
    const floats = new Float32Array(results.buffer);
    const getLogprobs = (sampleIndex: number): TokenLogprobs => {
      const offset = jobs[sampleIndex * JOB_WORD_COUNT + OFFSETS.logprobs]!;
      const top = Array.from({ length: jobs[sampleIndex * JOB_WORD_COUNT + INTS.topLogprobCount]! }, (_, rank) => ({
        token: results[offset + 1 + 2 * rank]!,
        logprob: floats[offset + 2 + 2 * rank]!,
      }));
      return { logprob: floats[offset]!, top };
    };
    return { tokens: results.subarray(0, this.jobCount), getLogprobs };
  }

  private append(words: Int32Array): number {
    const offset = this.uploadLength;
    this.upload.set(words, offset);
    this.uploadLength += words.length;
    return offset;
  }

  private writePenalties(start: number, params: SamplingParams, { tokens, position }: SamplingRequest, index: number) {
    const { upload, doubles } = this;
    doubles[start / 2 + DOUBLES.repetition] = params.repetitionPenalty;
    doubles[start / 2 + DOUBLES.inverseRepetition] = 1 / params.repetitionPenalty;
    doubles[start / 2 + DOUBLES.presence] = params.presencePenalty;
    doubles[start / 2 + DOUBLES.frequency] = params.frequencyPenalty;
    upload[start + INTS.masksStopTokens] = Number(masksStopTokens(params, position + index - params.promptLength));
    if (index === 0 || !hasPenalties(params)) return;
    upload[start + OFFSETS.draft] = this.append(tokens.subarray(position, position + index));
    upload[start + INTS.draftCount] = index;
  }

  private writeFilters(start: number, params: SamplingParams, position: number): void {
    const { floats, doubles } = this;
    doubles[start / 2 + DOUBLES.topP] = params.topP;
    doubles[start / 2 + DOUBLES.uniform] = getKeyedUniform(createStreamKey(params.seed, params.choice), position, 0);
    floats[start + FLOATS.binScale] = Math.max(MIN_BIN_SCALE, (BINS_PER_OCTAVE * Math.LOG2E) / params.temperature);
    floats[start + FLOATS.minPDistance] = -BINS_PER_OCTAVE * Math.log2(params.minP);
    this.upload[start + INTS.topK] = Math.min(params.topK, this.limits.vocabularySize);
    this.hasHistograms = true;
  }
}
