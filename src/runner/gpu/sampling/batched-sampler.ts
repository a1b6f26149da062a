import type { SamplerOutput, SamplingRequest } from '../../runner.ts';
import { ABSENT, type SampleBatch } from './sample-batch.ts';
import { needsTokenStates, TokenStateSlots, type TokenStateWriter } from './token-state-slots.ts';

/** Runs the sampling kernels. Operations run in order, and may be incomplete until `synchronize` returns. */
export interface SamplingQueue {
  /** Zeroes the token-state slot at word `offset`. */
  clearSlot(offset: number): void;
  /** Uploads the batch, runs its kernels and downloads its results. `firstSample` is its index in the step. */
  launch(firstSample: number): void;
  synchronize(): void;
}

/**
 * Turns a step's requests into batches for the sampling kernels. A step is normally one batch. If it exceeds a batch's
 * limits or the slot count, each batch but the last is waited for, because the next one reuses its host memory.
 */
export class BatchedSampler implements TokenStateWriter {
  batchIndex = 0;
  private readonly batch: SampleBatch;
  private readonly queue: SamplingQueue;
  private readonly slots: TokenStateSlots;
  /** The outputs of the step's earlier batches. */
  private outputs: SamplerOutput[] = [];
  private sampleCount = 0;
  private firstSample = 0;

  constructor(batch: SampleBatch, slotCount: number, queue: SamplingQueue) {
    this.batch = batch;
    this.queue = queue;
    this.slots = new TokenStateSlots(batch.limits.vocabularySize, slotCount, this);
  }

  /** The previous step's last batch must be complete. */
  sample(requests: readonly SamplingRequest[]): void {
    const { batch } = this;
    this.sampleCount = requests.reduce((sum, { rowCount }) => sum + rowCount, 0);
    if (this.sampleCount > batch.limits.maxSampleCount) {
      throw new RangeError(`A step can have at most ${batch.limits.maxSampleCount} samples, got ${this.sampleCount}`);
    }
    this.outputs = [];
    this.firstSample = 0;
    this.resetBatch();
    try {
      for (const request of requests) {
        for (let index = 0; index < request.rowCount; index++) this.addSample(request, index);
      }
      if (batch.jobCount > 0) this.queue.launch(this.firstSample);
    } catch (error) {
      this.slots.invalidate();
      batch.masks.clear();
      throw error;
    }
  }

  /** The step's last batch must be complete. */
  readOutput(): SamplerOutput {
    const lastOutput = this.batch.readOutput();
    if (this.outputs.length === 0) return lastOutput;
    const samples = [...this.outputs, lastOutput].flatMap((output) =>
      Array.from(output.tokens, (token, index) => ({ token, getLogprobs: () => output.getLogprobs(index) })),
    );
    return {
      tokens: Int32Array.from(samples, ({ token }) => token),
      getLogprobs: (sampleIndex) => samples[sampleIndex]!.getLogprobs(),
    };
  }

  startNextBatch(): void {
    this.queue.launch(this.firstSample);
    this.queue.synchronize();
    this.outputs.push(this.batch.readOutput());
    this.firstSample += this.batch.jobCount;
    this.resetBatch();
  }

  clearSlot(offset: number): void {
    this.queue.clearSlot(offset);
  }

  addUpdate(index: number, value: number): void {
    if (!this.batch.hasRoomForUpdate()) this.startNextBatch();
    this.batch.addUpdate(index, value);
  }

  private resetBatch(): void {
    this.batchIndex++;
    this.batch.reset(this.sampleCount - this.firstSample);
  }

  private addSample(request: SamplingRequest, index: number): void {
    const { params } = request;
    if (!this.batch.hasRoomForJob(index)) this.startNextBatch();
    const hasSlot = params && needsTokenStates(params, request.position + index);
    this.batch.addJob(request, index, hasSlot ? this.slots.acquireSlot(params, request) : ABSENT);
  }
}
