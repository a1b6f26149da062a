import { getTensorBytes } from '../../model/weights/tensor-bytes.ts';
import type { Addon, Session } from '../../native/addon.ts';
import { ONNX_DATA_TYPES } from '../graph/onnx/data-types.ts';
import type { Graph } from '../graph/onnx/graph.ts';
import { STEP_INPUTS, type StepInputName } from '../graph/step-inputs.ts';
import { iterateWithProgress, type LoadObservers } from '../load-progress.ts';
import { resolveShape, type StepShape, type StepTensors } from '../step-tensors.ts';

const CACHE_LINE_BYTES = 64;
const SLAB_BYTES = 2 ** 30;

export function getConstantBytes({ constants }: Pick<Graph, 'constants'>): number {
  return constants.reduce((sum, { type, shape }) => sum + getTensorBytes(type, shape), 0);
}

/**
 * Pins each thread to a disjoint set of processors. Linux may otherwise wake two threads on one core after an idle
 * period, which halves the speed of short steps, such as the one after a cache hit.
 */
function openPinnedSession(addon: Addon, model: Uint8Array, threads: number): Session {
  // Threads that spin between steps would take the processor from the HTTP thread.
  const config = { 'session.force_spinning_stop': '1' };
  const processors = Int32Array.from(addon.getThreadAffinity());
  if (threads === 1 || threads > processors.length) return new addon.Session(model, { threads, config });

  const [callerProcessors, ...poolProcessors] = Array.from({ length: threads }, (_, thread) =>
    processors.filter((_, index) => index % threads === thread),
  );
  // ONNX Runtime counts processors from 1.
  const affinities = poolProcessors.map((partition) => partition.map((processor) => processor + 1).join(',')).join(';');
  const session = new addon.Session(model, {
    threads,
    config: { ...config, 'session.intra_op_thread_affinities': affinities },
  });
  const run = session.run.bind(session);
  // The calling thread is pinned only during `run`, because threads and processes that it starts inherit its affinity.
  const runPinned = () => {
    addon.setThreadAffinity(callerProcessors!);
    try {
      run();
    } finally {
      addon.setThreadAffinity(processors);
    }
  };
  return Object.defineProperty(session, 'run', { value: runPinned });
}

/**
 * Opens a session for each graph and binds the constants, which later graphs may share. They are packed into slabs, so
 * that small ones get huge pages too.
 */
export function openCpuSessions(
  addon: Addon,
  graphs: readonly Graph[],
  threads: number,
  { fingerprint, onLoadProgress }: LoadObservers = {},
): Session[] {
  const sessions = graphs.map((graph) => openPinnedSession(addon, graph.encode(), threads));
  const constants = graphs.flatMap((graph) => graph.constants);
  let remainingBytes = getConstantBytes({ constants }) + constants.length * CACHE_LINE_BYTES;
  let slab = new Uint8Array();
  for (const { name, type, shape, write } of iterateWithProgress(constants, onLoadProgress)) {
    const byteCount = getTensorBytes(type, shape);
    if (byteCount > slab.length)
      slab = new Uint8Array(addon.allocate(Math.max(byteCount, Math.min(remainingBytes, SLAB_BYTES))));
    const memory = slab.subarray(0, byteCount);
    write(memory);
    fingerprint?.addConstant(memory);
    for (const [index, graph] of graphs.entries())
      if (graph.hasInput(name)) sessions[index]!.bindInput(name, memory, ONNX_DATA_TYPES[type], shape);
    slab = slab.subarray(Math.ceil(byteCount / CACHE_LINE_BYTES) * CACHE_LINE_BYTES);
    remainingBytes -= byteCount;
  }
  return sessions;
}

export function openCpuSession(addon: Addon, graph: Graph, threads: number): Session {
  return openCpuSessions(addon, [graph], threads)[0]!;
}

export function bindStepInputs(
  session: Session,
  names: readonly StepInputName[],
  { arrays }: StepTensors,
  stepShape: StepShape,
): void {
  for (const name of names) {
    const { type, shape } = STEP_INPUTS[name];
    session.bindInput(name, arrays[name]!, ONNX_DATA_TYPES[type], resolveShape(shape, stepShape));
  }
}
