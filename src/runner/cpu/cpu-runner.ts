import type { PageCopy, PageSegment, PageTransfer } from '../../common/page-layout.ts';
import type { Addon, Session } from '../../native/addon.ts';
import { type DecoderGraph, describeTopKOutputs, LOGITS } from '../graph/decoder-graph.ts';
import { ONNX_DATA_TYPES } from '../graph/onnx/data-types.ts';
import { createHostPoolMemory, createPageLayout, createPageTransfer } from '../page-transfer.ts';
import type { ModelRunnerInput, RunnerLimits } from '../runner.ts';
import type { HostLogits } from '../sampling/host-logits.ts';
import { orderBySharedPages, resolveShape, type StepShape, StepTensors } from '../step-tensors.ts';
import type { SynchronousModel } from '../synchronous-runner.ts';
import { CpuDrafter } from './cpu-drafter.ts';
import { bindStepInputs } from './cpu-session.ts';
import { createPageCopier } from './page-copier.ts';

/** The page faults of a first write can take longer than loading a KV page, so this much of the pool is prefaulted. */
const PREFAULT_BYTES = 2 ** 28;

export class CpuRunner implements SynchronousModel {
  /** The decoder graph's, then the draft graph's if there is one. */
  private readonly sessions: readonly Session[];
  private readonly session: Session;
  private readonly drafter: CpuDrafter | undefined;
  private draftTokens: Int32Array = new Int32Array();
  private readonly graph: DecoderGraph;
  readonly limits: RunnerLimits;
  readonly transfer: PageTransfer;
  private readonly tensors: StepTensors;
  private readonly caches: Uint8Array[];
  private readonly copyPage: (pageCopy: PageCopy) => void;
  private readonly logits: Float32Array;
  private readonly output: HostLogits;
  private boundShapeKey = '';

  constructor(
    addon: Addon,
    sessions: readonly Session[],
    graph: DecoderGraph,
    limits: RunnerLimits,
    segments: readonly PageSegment[],
  ) {
    this.sessions = sessions;
    this.session = sessions[0]!;
    this.graph = graph;
    this.limits = limits;
    const pageBytes = graph.cacheLayout.pool.pageStride;
    const { pageCount, maxLogitsRows, vocabularySize } = limits;
    this.tensors = new StepTensors(limits);
    this.caches = graph.caches.map((name) => {
      // The last page is the scratch page.
      const cache = new Uint8Array(addon.allocate((pageCount + 1) * pageBytes));
      const pages = cache.subarray(0, pageCount * pageBytes);
      for (const session of sessions) session.bindInput(name, pages, ONNX_DATA_TYPES.u8, [pageCount, pageBytes]);
      return cache;
    });
    this.copyPage = createPageCopier(addon, this.caches, pageBytes, { pageSize: limits.pageSize, segments });
    this.drafter =
      graph.draftGraph && new CpuDrafter(sessions[1]!, graph.draftGraph, limits, this.tensors.arrays.tokens);
    this.transfer = createPageTransfer(graph.cacheLayout, createPageLayout(graph.cacheLayout, segments), {
      ...createHostPoolMemory(this.caches, pageBytes),
      prepare: () => {
        for (const cache of this.caches) cache.fill(0, 0, PREFAULT_BYTES / this.caches.length);
      },
    });
    this.logits = new Float32Array(addon.allocate(maxLogitsRows * vocabularySize * Float32Array.BYTES_PER_ELEMENT));
    const rowCopy = new Float32Array(vocabularySize);
    this.output = {
      candidateCount: addon.candidateCount,
      candidateIds: new Int32Array(maxLogitsRows * addon.candidateCount),
      candidateLogits: new Float32Array(maxLogitsRows * addon.candidateCount),
      sumExp: new Float32Array(maxLogitsRows),
      temperatureScaledSumExp: new Float32Array(maxLogitsRows),
      readLogits: (row) => {
        rowCopy.set(this.logits.subarray(row * vocabularySize, (row + 1) * vocabularySize));
        return rowCopy;
      },
    };
  }

  run({ pageCopies, sequences }: ModelRunnerInput): HostLogits {
    for (const pageCopy of pageCopies) this.copyPage(pageCopy);
    if (sequences.length > 0) {
      const order = orderBySharedPages(sequences);
      this.bindStepTensors(this.tensors.fill(sequences, order));
      if (this.drafter) {
        const batch = order.map((index) => sequences[index]!);
        this.draftTokens = this.drafter.fillDrafts(sequences, batch);
      }
      this.session.run();
    }
    return this.output;
  }

  readDraftTokens(): Int32Array {
    return this.draftTokens;
  }

  close(): void {
    for (const session of this.sessions) session.close();
  }

  private bindStepTensors(stepShape: StepShape): void {
    const { session, output } = this;
    const key = JSON.stringify(stepShape);
    if (key === this.boundShapeKey) return;
    this.boundShapeKey = '';
    bindStepInputs(session, this.graph.stepInputs, this.tensors, stepShape);
    session.bindOutput(LOGITS, this.logits, ONNX_DATA_TYPES.f32, [
      stepShape.logitsRowCount,
      this.limits.vocabularySize,
    ]);
    for (const { name, type, shape } of describeTopKOutputs(output.candidateCount)) {
      session.bindOutput(name, output[name], ONNX_DATA_TYPES[type], resolveShape(shape, stepShape));
    }
    this.boundShapeKey = key;
  }
}
