import { getTensorBytes } from '../../model/weights/tensor-bytes.ts';
import type { DeviceBuffer, Session } from '../../native/addon.ts';
import { type AttentionBackend, type AttentionMetadataBuilder, packStep } from '../attention/attention-backend.ts';
import { DraftPlan, getDraftPassLimits } from '../draft-passes.ts';
import { DRAFT_HIDDEN_STATES, type DraftGraph, PREVIOUS_HIDDEN_STATES, STEP_TOKENS } from '../graph/mtp-graph.ts';
import { ONNX_DATA_TYPES } from '../graph/onnx/data-types.ts';
import { MAX_MODEL_DRAFT_LENGTH } from '../mtp-head.ts';
import type { ScheduledSequence } from '../runner.ts';
import { type StepLimits, StepTensors } from '../step-tensors.ts';
import { countTokens, getCaptureSizes, NO_CUDA_GRAPH_ID } from './cuda-graph-buckets.ts';
import type { GpuDevice, GpuEvent } from './gpu-device.ts';
import { listStepInputs, StepInputBuffers } from './step-input-buffers.ts';

const NO_DRAFTS = new DraftPlan([], []);

export interface GpuDrafterOptions {
  /** The draft graph's session. The caller binds its constants and the pool. */
  readonly session: Session;
  readonly graph: DraftGraph;
  readonly attention: AttentionBackend;
  readonly limits: StepLimits;
  /** The decoder graph's `tokens` input. */
  readonly stepTokens: DeviceBuffer;
}

/** Queues the MTP head's draft passes. Tokens and hidden states pass from one to the next on the device. */
export class GpuDrafter {
  private readonly device: GpuDevice;
  private readonly options: GpuDrafterOptions;
  private readonly limits: StepLimits;
  private readonly tensors: StepTensors;
  private readonly metadataBuilder: AttentionMetadataBuilder;
  private readonly inputs: StepInputBuffers;
  private readonly hiddenStates: DeviceBuffer;
  private readonly hostTokens: Int32Array;
  private readonly downloadEvent: GpuEvent;
  /** The row counts that have a CUDA graph, in ascending order. Each is also its graph's id. */
  private readonly capturedSizes: number[] = [];
  private padding: ScheduledSequence | undefined;
  private plan = NO_DRAFTS;

  constructor(device: GpuDevice, options: GpuDrafterOptions) {
    const { session, graph, attention, stepTokens } = options;
    const { maxBatchTokens } = options.limits;
    this.device = device;
    this.options = options;
    this.limits = getDraftPassLimits(options.limits);
    this.tensors = new StepTensors(this.limits);
    this.metadataBuilder = attention.createMetadataBuilder(this.limits);
    const inputs = listStepInputs(graph.stepInputs, this.tensors, this.metadataBuilder);
    this.inputs = new StepInputBuffers(device, inputs, { session, stagingSlotCount: MAX_MODEL_DRAFT_LENGTH });
    const shape = [this.limits.maxBatchTokens, graph.hiddenStateSize];
    this.hiddenStates = device.allocate(getTensorBytes(graph.hiddenStateType, shape));
    session.bindInput(PREVIOUS_HIDDEN_STATES, this.hiddenStates, ONNX_DATA_TYPES[graph.hiddenStateType], shape);
    session.bindInput(STEP_TOKENS, stepTokens, ONNX_DATA_TYPES.i32, [maxBatchTokens]);
    this.hostTokens = new Int32Array(device.allocateStaging(getTensorBytes('i32', [maxBatchTokens])));
    this.downloadEvent = device.createEvent();
  }

  /** Runs the largest pass, so that the provider's arena peaks. `padding` has one token. */
  profileMemory(padding: ScheduledSequence): void {
    this.launchPass(new Array(this.limits.maxBatchTokens).fill(padding), NO_CUDA_GRAPH_ID);
  }

  /** Later passes are filled up with `padding`, and replay a graph. */
  captureGraphs(padding: ScheduledSequence): void {
    this.padding = padding;
    for (const size of getCaptureSizes(this.limits).toReversed()) {
      this.launchPass(new Array(size).fill(padding), size);
      this.capturedSizes.unshift(size);
    }
  }

  /** Replaces the placeholders in `stepTokens`, which holds `batch`. Returns whether there were any. */
  launch(sequences: readonly ScheduledSequence[], batch: readonly ScheduledSequence[]): boolean {
    this.plan = new DraftPlan(sequences, batch);
    if (this.plan.passes.length === 0) return false;
    for (const rows of this.plan.passes) {
      const size = this.capturedSizes.find((capturedSize) => capturedSize >= rows.length);
      if (size) this.launchPass([...rows, ...new Array(size - rows.length).fill(this.padding)], size);
      else this.launchPass(rows, NO_CUDA_GRAPH_ID);
    }
    this.device.download(this.hostTokens.subarray(0, countTokens(batch)), this.options.stepTokens, 0);
    this.downloadEvent.record();
    return true;
  }

  /** Waits for the last step's draft passes, and not for its forward pass. */
  readDraftTokens(): Int32Array {
    this.downloadEvent.synchronize();
    return this.plan.selectDraftTokens(this.hostTokens);
  }

  private launchPass(rows: readonly ScheduledSequence[], graphId: number): void {
    const { session, graph } = this.options;
    const { sequences: batch, shape: stepShape } = packStep(rows, this.tensors, this.metadataBuilder);
    this.plan.fill(batch, this.tensors.arrays);
    this.inputs.upload(stepShape);
    if (!this.capturedSizes.includes(graphId)) {
      this.inputs.bind(stepShape);
      const shape = [rows.length, graph.hiddenStateSize];
      session.bindOutput(DRAFT_HIDDEN_STATES, this.hiddenStates, ONNX_DATA_TYPES[graph.hiddenStateType], shape);
    }
    session.setRunConfigEntry('gpu_graph_id', String(graphId));
    session.run();
  }
}
