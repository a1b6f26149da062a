import { COMPLETED_FENCE } from '../../common/page-layout.ts';
import type { Addon, DeviceBuffer, HostData, Session } from '../../native/addon.ts';
import { ONNX_DATA_TYPES } from '../graph/onnx/data-types.ts';
import { Graph } from '../graph/onnx/graph.ts';
import { iterateTensorSpans } from '../page-transfer.ts';
import {
  createGpuSessionOptions,
  type GpuDevice,
  type GpuEvent,
  type GpuKvPool,
  type KvPoolShape,
} from './gpu-device.ts';

const SESSION_OPTIONS = createGpuSessionOptions({
  name: 'WebGPU',
  memoryName: 'WebGPU_Buf',
  options: { enableInt64: '1', enableMatmulFp32Accumulation: '1' },
});
const WORD_TYPE = ONNX_DATA_TYPES.i32;
const WORD_BYTES = Int32Array.BYTES_PER_ELEMENT;
/** ScatterND uses one thread per row, so pages are copied in short rows. Every page's size is a multiple of this. */
const SCATTER_ROW_WORDS = 256;

/** A model with the i32 matrix input `words` and the output `result`. */
function createWordMatrixModel(addNodes: (graph: Graph, words: string, outputs: string[]) => void): Uint8Array {
  const graph = new Graph();
  const words = graph.addInput({ name: 'words', type: 'i32', shape: ['rows', 'columns'] });
  addNodes(graph, words, [graph.addOutput({ name: 'result', type: 'i32', shape: ['resultRows', 'columns'] })]);
  return graph.encode();
}

/** A model that writes the rows from `addSource` to the rows `to` of `words`. */
function createScatterModel(addSource: (graph: Graph, words: string) => string): Uint8Array {
  return createWordMatrixModel((graph, words, outputs) => {
    const to = graph.addInput({ name: 'to', type: 'i64', shape: ['count', 1] });
    graph.addNode('ScatterND', [words, to, addSource(graph, words)], { outputs });
  });
}

const addRowIndicesInput = (graph: Graph) => graph.addInput({ name: 'from', type: 'i32', shape: ['count'] });

/** The provider has no events, and every download waits for the earlier operations, so this one uses the host's clock. */
class HostEvent implements GpuEvent {
  private recordedMs = 0;

  record(): void {
    this.recordedMs = performance.now();
  }

  isComplete(): boolean {
    return true;
  }

  synchronize(): void {}

  getElapsedMs(start: this): number {
    return this.recordedMs - start.recordedMs;
  }
}

/** WebGPU buffers are accessible only through operators, so each kind of copy has its own small session. */
export class WebGpuDevice implements GpuDevice {
  readonly session: Session;
  private readonly uploadSession: Session;
  private readonly downloadSession: Session;
  private readonly copySession: Session;
  private readonly insertSession: Session;

  constructor(addon: Addon, model: Uint8Array) {
    const openSession = (bytes: Uint8Array) => new addon.Session(bytes, SESSION_OPTIONS);
    this.session = openSession(model);
    this.uploadSession = openSession(
      createWordMatrixModel((graph, words, outputs) => graph.addNode('Identity', [words], { outputs })),
    );
    this.downloadSession = openSession(
      createWordMatrixModel((graph, words, outputs) =>
        graph.addNode('Gather', [words, addRowIndicesInput(graph)], { outputs }),
      ),
    );
    this.copySession = openSession(
      createScatterModel((graph, words) => graph.addNode('Gather', [words, addRowIndicesInput(graph)])),
    );
    this.insertSession = openSession(
      createScatterModel((graph) => graph.addInput({ name: 'inserted', type: 'i32', shape: ['count', 'columns'] })),
    );
  }

  allocate(bytes: number): DeviceBuffer {
    return this.session.allocate(bytes);
  }

  allocateStaging(bytes: number): ArrayBuffer {
    return new ArrayBuffer(bytes);
  }

  allocatePool({ cacheCount, pageCount, pageBytes }: KvPoolShape): GpuKvPool {
    const { copySession, insertSession } = this;
    const caches = Array.from({ length: cacheCount }, () => this.allocate(pageCount * pageBytes));
    const pageRows = pageBytes / WORD_BYTES / SCATTER_ROW_WORDS;
    const getPageRows = (page: number) => Int32Array.from({ length: pageRows }, (_, row) => page * pageRows + row);
    const shape = [pageCount * pageRows, SCATTER_ROW_WORDS];
    const scatterPage = (session: Session, cache: DeviceBuffer, page: number) => {
      const int64Rows = new Uint8Array(BigInt64Array.from(getPageRows(page), BigInt).buffer);
      session.bindInput('to', int64Rows, ONNX_DATA_TYPES.i64, [pageRows, 1]);
      session.bindInput('words', cache, WORD_TYPE, shape);
      session.bindOutput('result', cache, WORD_TYPE, shape);
      session.run();
    };
    return {
      caches,
      queueStep({ pageCopies }, launchForwardPass) {
        for (const { from, to } of pageCopies) {
          copySession.bindInput('from', getPageRows(from), WORD_TYPE, [pageRows]);
          for (const cache of caches) scatterPage(copySession, cache, to);
        }
        launchForwardPass();
      },
      prepare() {},
      createFence: () => COMPLETED_FENCE,
      // The pool is never an arena, so each span covers a whole page of its tensors.
      read: (spans, to) => {
        for (const { tensorIndex, page, hostBytes } of iterateTensorSpans(spans, to)) {
          this.download(hostBytes, caches[tensorIndex]!, page);
        }
      },
      write(spans, from) {
        for (const { tensorIndex, page, hostBytes } of iterateTensorSpans(spans, from)) {
          insertSession.bindInput('inserted', hostBytes, WORD_TYPE, [pageRows, SCATTER_ROW_WORDS]);
          scatterPage(insertSession, caches[tensorIndex]!, page);
        }
      },
    };
  }

  upload(to: DeviceBuffer, from: HostData): void {
    const shape = [1, from.byteLength / WORD_BYTES];
    this.uploadSession.bindInput('words', from, WORD_TYPE, shape);
    this.uploadSession.bindOutput('result', to, WORD_TYPE, shape);
    this.uploadSession.run();
  }

  download(to: HostData, from: DeviceBuffer, row: number): void {
    const columns = to.byteLength / WORD_BYTES;
    this.downloadSession.bindInput('words', from, WORD_TYPE, [row + 1, columns]);
    this.downloadSession.bindInput('from', Int32Array.of(row), WORD_TYPE, [1]);
    this.downloadSession.bindOutput('result', to, WORD_TYPE, [1, columns]);
    this.downloadSession.run();
  }

  /** Uploads copy their input immediately, and downloads are synchronous. */
  synchronize(): void {}

  createEvent(): GpuEvent {
    return new HostEvent();
  }

  close(): void {
    for (const session of [
      this.uploadSession,
      this.downloadSession,
      this.copySession,
      this.insertSession,
      this.session,
    ])
      session.close();
  }
}
