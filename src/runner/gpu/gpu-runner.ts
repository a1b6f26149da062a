import type { PageCopy, PageTransfer } from '../../common/page-layout.ts';
import { splitDraftSequences } from '../attention/split-sequences.ts';
import { createPageTransfer } from '../page-transfer.ts';
import type {
  ModelRunnerInput,
  Runner,
  RunnerLimits,
  SamplerOutput,
  SamplingRequest,
  ScheduledSequence,
  StepCostModel,
} from '../runner.ts';
import { measureCostModel } from '../step-cost.ts';
import { type CudaGraphBucket, countTokens, findBucket } from './cuda-graph-buckets.ts';
import { type GpuEvent, type GpuKvPool, withFaultCheck } from './gpu-device.ts';
import type { GpuForwardPass } from './gpu-forward-pass.ts';

/** The page that padding sequences write, which is also the scratch page. `RunnerLimits.pageCount` excludes it. */
export const PADDING_PAGE_COUNT = 1;

/** A dummy sequence of KV length `end`, whose page table maps every position to `page`. */
export function createPaddingSequence(
  page: number,
  pageSize: number,
  tokenCount: number,
  end: number,
): ScheduledSequence {
  const pages = new Array<number>(Math.ceil(end / pageSize)).fill(page);
  return { tokens: new Int32Array(tokenCount), position: end - tokenCount, pages, logitsRowCount: 1, temperature: 1 };
}

/** Queues all of a step's work on the device's stream. With a device sampler, only `collect` waits, for one event. */
export class GpuRunner implements Runner {
  private readonly forwardPass: GpuForwardPass;
  readonly limits: RunnerLimits;
  readonly buckets: readonly CudaGraphBucket[];
  readonly transfer: PageTransfer;
  private readonly pool: GpuKvPool;
  private readonly forwardEvent: GpuEvent;
  private readonly samplingEvent: GpuEvent;
  private readonly padding: ScheduledSequence;

  constructor(forwardPass: GpuForwardPass, pageCount: number, capturesCudaGraphs: boolean) {
    this.forwardPass = forwardPass;
    this.forwardEvent = forwardPass.device.createEvent();
    this.samplingEvent = forwardPass.device.createEvent();
    this.pool = forwardPass.attachPool(pageCount + PADDING_PAGE_COUNT);
    this.limits = {
      ...forwardPass.limits,
      pageCount,
      canCopySlots: this.pool.canCopySlots,
      isAsynchronous: forwardPass.sampler.resolveTokens !== undefined,
      ...forwardPass.model.draftLimits,
    };
    this.transfer = createPageTransfer(forwardPass.model.cacheLayout, forwardPass.pageLayout, this.pool);
    const createPadding = (end: number) => ({
      ...createPaddingSequence(pageCount, forwardPass.limits.pageSize, 1, end),
      logitsRowCount: 0,
    });
    this.padding = createPadding(1);
    this.buckets = capturesCudaGraphs ? forwardPass.attention.getCudaGraphBuckets(this.limits) : [];
    // Capture now, so that no request waits for it. The largest bucket goes first, and the rest reuse its memory.
    for (const bucket of this.buckets.toReversed()) this.launchBucket([createPadding(bucket.minKvLength)], bucket);
    if (capturesCudaGraphs) forwardPass.drafter?.captureGraphs(this.padding);
    forwardPass.device.synchronize();
  }

  submit(input: ModelRunnerInput): void {
    withFaultCheck(this.forwardPass.device, () =>
      this.pool.queueStep(input, () => {
        if (input.sequences.length === 0) return;
        this.launchStep(input.sequences);
        this.forwardEvent.record();
      }),
    );
  }

  isBusy(): boolean {
    return withFaultCheck(this.forwardPass.device, () => !this.forwardEvent.isComplete());
  }

  readDraftTokens(): Int32Array {
    return withFaultCheck(this.forwardPass.device, () => this.forwardPass.drafter!.readDraftTokens());
  }

  sample(requests: readonly SamplingRequest[]): void {
    withFaultCheck(this.forwardPass.device, () => {
      this.forwardPass.sampler.sample(requests);
      this.samplingEvent.record();
    });
  }

  collect(): SamplerOutput {
    withFaultCheck(this.forwardPass.device, () => this.samplingEvent.synchronize());
    return this.forwardPass.sampler.readOutput();
  }

  copyPages(pageCopies: readonly PageCopy[]): void {
    this.submit({ pageCopies, sequences: [] });
  }

  readLogits(row: number): Float32Array {
    return withFaultCheck(this.forwardPass.device, () => this.forwardPass.logits.readRow(row));
  }

  measureCostModel(): StepCostModel {
    return measureCostModel(this);
  }

  close(): void {
    this.forwardPass.device.close();
  }

  private launchStep(sequences: readonly ScheduledSequence[]): void {
    const { buckets, forwardPass } = this;
    const replayedSequences = buckets.at(-1)?.maxQueryLength === 1 ? splitDraftSequences(sequences) : sequences;
    const bucket = findBucket(buckets, replayedSequences);
    if (bucket) this.launchBucket(replayedSequences, bucket);
    else forwardPass.launch(forwardPass.attention.prepareEagerBatch(sequences, this.limits));
  }

  private launchBucket(sequences: readonly ScheduledSequence[], bucket: CudaGraphBucket): void {
    const padding = new Array<ScheduledSequence>(bucket.tokenCount - countTokens(sequences)).fill(this.padding);
    this.forwardPass.launch(sequences.concat(padding), bucket);
  }
}
