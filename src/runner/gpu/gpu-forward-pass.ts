import type { PageLayout, PageSegment } from '../../common/page-layout.ts';
import { getTensorBytes } from '../../model/weights/tensor-bytes.ts';
import type { DeviceBuffer, Session } from '../../native/addon.ts';
import { type AttentionBackend, type AttentionMetadataBuilder, packStep } from '../attention/attention-backend.ts';
import { type DecoderGraph, LOGITS, listConstants } from '../graph/decoder-graph.ts';
import { type DataType, ONNX_DATA_TYPES } from '../graph/onnx/data-types.ts';
import type { Constant, Graph } from '../graph/onnx/graph.ts';
import { iterateWithProgress, type LoadObservers } from '../load-progress.ts';
import type { DraftLimits } from '../mtp-head.ts';
import { createPageLayout } from '../page-transfer.ts';
import type { ScheduledSequence } from '../runner.ts';
import { type StepLimits, type StepShape, StepTensors } from '../step-tensors.ts';
import {
  type AttentionBounds,
  type CudaGraphBucket,
  getAttentionBounds,
  NO_CUDA_GRAPH_ID,
} from './cuda-graph-buckets.ts';
import type { GpuDevice, GpuKvPool } from './gpu-device.ts';
import { GpuDrafter } from './gpu-drafter.ts';
import { DeviceLogits, type GpuSampler } from './gpu-sampler.ts';
import { listRowSlotBytes } from './kv-format.ts';
import { listStepInputs, StepInputBuffers } from './step-input-buffers.ts';

const WORD_BYTES = 4;

export interface GpuModel extends DecoderGraph, LoadObservers {
  readonly attention: AttentionBackend;
  readonly draftLimits: DraftLimits;
  readonly pageSegments: readonly PageSegment[];
  createSampler(device: GpuDevice, logits: DeviceLogits, limits: StepLimits): GpuSampler;
}

const getUploadBytes = ({ type, shape }: Constant) => Math.ceil(getTensorBytes(type, shape) / WORD_BYTES) * WORD_BYTES;

/** The size of the host buffer through which every constant is uploaded. */
export function getLoadBufferBytes(constants: readonly Constant[]): number {
  return Math.max(...constants.filter(({ isHostResident }) => !isHostResident).map(getUploadBytes));
}

/** Runs the graph. Its inputs and outputs have fixed device addresses, as CUDA graph replay requires. */
export class GpuForwardPass {
  readonly device: GpuDevice;
  readonly model: GpuModel;
  readonly limits: StepLimits;
  readonly logits: DeviceLogits;
  readonly sampler: GpuSampler;
  /** Present if the model has an MTP head. */
  readonly drafter: GpuDrafter | undefined;
  private readonly sessions = new Map<Graph, Session>();
  private readonly metadataBuilder: AttentionMetadataBuilder;
  private readonly tensors: StepTensors;
  private readonly inputs: StepInputBuffers;
  /** The graph's `tokens` input, if `sampler` derives it from the uploaded one. */
  private readonly resolvedTokens: DeviceBuffer | undefined;
  private readonly capturedBuckets = new Set<CudaGraphBucket>();

  constructor(device: GpuDevice, model: GpuModel, limits: StepLimits) {
    this.device = device;
    this.model = model;
    this.limits = limits;
    const { graph, draftGraph, attention } = model;
    this.sessions.set(graph, device.session);
    if (draftGraph) this.sessions.set(draftGraph.graph, device.openSession!(draftGraph.graph.encode()));
    this.loadConstants();
    this.metadataBuilder = model.attention.createMetadataBuilder(limits);
    this.tensors = new StepTensors(limits);
    this.inputs = new StepInputBuffers(device, listStepInputs(model.stepInputs, this.tensors, this.metadataBuilder));
    this.logits = new DeviceLogits(device, limits.maxLogitsRows, limits.vocabularySize);
    this.sampler = model.createSampler(device, this.logits, limits);
    this.resolvedTokens = this.sampler.resolveTokens && device.allocate(limits.maxBatchTokens * WORD_BYTES);
    if (draftGraph) {
      const session = this.sessions.get(draftGraph.graph)!;
      const stepTokens = this.resolvedTokens ?? this.inputs.getBuffer('tokens');
      this.drafter = new GpuDrafter(device, { session, graph: draftGraph, attention, limits, stepTokens });
    }
  }

  get attention(): AttentionBackend {
    return this.model.attention;
  }

  get pageLayout(): PageLayout {
    return createPageLayout(this.model.cacheLayout, this.model.pageSegments);
  }

  /** Allocates the KV pool and binds it. Must precede capture, because a CUDA graph keeps the old pool's address. */
  attachPool(pageCount: number): GpuKvPool {
    if (this.capturedBuckets.size > 0) {
      throw new Error(`Cannot reallocate the KV pool after capturing ${this.capturedBuckets.size} CUDA graphs`);
    }
    const { caches, cacheLayout } = this.model;
    const { type, pageShape, pageStride: pageBytes } = cacheLayout.pool;
    const { pageSize } = this.limits;
    const rowSlotBytes = listRowSlotBytes(cacheLayout, this.model.pageSegments);
    const pool = this.device.allocatePool({ cacheCount: caches.length, pageCount, pageSize, pageBytes, rowSlotBytes });
    for (const [index, name] of caches.entries()) {
      this.bindSharedInput(name, pool.caches[index]!, type, [pageCount, ...pageShape]);
    }
    return pool;
  }

  /** Queues a step without waiting for it. The first launch of a `bucket` captures it, and later ones replay it. */
  launch(sequences: readonly ScheduledSequence[], bucket?: CudaGraphBucket): void {
    const { device, inputs } = this;
    const { shape: stepShape, sequences: batch } = packStep(sequences, this.tensors, this.metadataBuilder, {
      pageTableWidth: bucket?.pageTableWidth,
      minLogitsRowCount: bucket?.logitsRowCount,
    });
    inputs.upload(stepShape);
    this.sampler.resolveTokens?.(this.resolvedTokens!, inputs.getBuffer('tokens'), stepShape.tokenCount);
    const hasDrafts = this.drafter?.launch(sequences, batch);
    if (hasDrafts && !this.resolvedTokens) inputs.invalidate('tokens');
    if (!bucket || !this.capturedBuckets.has(bucket)) this.bind(stepShape, bucket ?? getAttentionBounds(sequences));
    device.session.setRunConfigEntry('gpu_graph_id', String(bucket?.graphId ?? NO_CUDA_GRAPH_ID));
    device.session.run();
    if (bucket) this.capturedBuckets.add(bucket);
  }

  /** Uploads the constants one at a time, through one host buffer. */
  private loadConstants(): void {
    const { device } = this;
    const constants = listConstants(this.model);
    const hostBuffer = new Uint8Array(getLoadBufferBytes(constants));
    for (const constant of iterateWithProgress(constants, this.model.onLoadProgress)) {
      const { name, type, shape, write } = constant;
      const mapped = constant.isHostResident ? device.allocateMapped!(getUploadBytes(constant)) : undefined;
      const bytes = mapped?.host ?? hostBuffer.subarray(0, getUploadBytes(constant)).fill(0);
      write(bytes.subarray(0, getTensorBytes(type, shape)));
      this.model.fingerprint?.addConstant(bytes);
      const buffer = mapped?.buffer ?? device.allocate(bytes.length);
      if (!mapped) device.upload(buffer, bytes);
      device.synchronize();
      this.bindSharedInput(name, buffer, type, shape);
    }
    // Frees the buffer without waiting for a major garbage collection, because the host tier is sized next.
    hostBuffer.buffer.transfer(0);
  }

  private bindSharedInput(name: string, buffer: DeviceBuffer, type: DataType, shape: readonly number[]): void {
    for (const [graph, session] of this.sessions)
      if (graph.hasInput(name)) session.bindInput(name, buffer, ONNX_DATA_TYPES[type], shape);
  }

  private bind(stepShape: StepShape, bounds: AttentionBounds): void {
    const { session } = this.device;
    const { tokenCount, logitsRowCount } = stepShape;
    this.inputs.bind(stepShape);
    if (this.resolvedTokens) session.bindInput('tokens', this.resolvedTokens, ONNX_DATA_TYPES.i32, [tokenCount]);
    this.attention.bindHostInputs(session, bounds);
    session.bindOutput(LOGITS, this.logits.buffer, ONNX_DATA_TYPES.f32, [logitsRowCount, this.limits.vocabularySize]);
    this.sampler.bindOutputs?.(stepShape);
  }
}
