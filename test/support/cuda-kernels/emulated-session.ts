// Interprets a decoder graph: fused nodes run in the emulator, and the provider's nodes in host-operators.ts.
import { fromFloat32, toFloat32 } from '../../../src/model/weights/float-types.ts';
import { getTensorBytes } from '../../../src/model/weights/tensor-bytes.ts';
import { createNanTensor } from '../../../src/runner/gpu/self-test/tensors.ts';
import { ONNX_DATA_TYPES } from '../../../src/runner/graph/onnx/data-types.ts';
import { runCublasNode } from './emulated-cublas.ts';
import { launchEncoded, toExecutor } from './emulator.ts';
import { HOST_OPERATORS } from './host-operators.ts';
import { LaunchOverlap } from './launch-overlap.ts';

const FUSED_OUTPUT_TYPES = {
  FusedBf16: ['bf16'],
  FusedF16: ['f16'],
  FusedF32: ['f32'],
  FusedPairBf16: ['bf16', 'bf16'],
  FusedPairF16: ['f16', 'f16'],
  FusedStreamsBf16: ['bf16', 'bf16', 'f32'],
  FusedStreamsF16: ['f16', 'f16', 'f32'],
};
const TYPE_NAMES = Object.fromEntries(Object.entries(ONNX_DATA_TYPES).map(([name, code]) => [code, name]));

function decodeTensor({ type, shape, bytes }) {
  const used = bytes.subarray(0, getTensorBytes(type, shape));
  const values = type === 'i32' ? new Int32Array(used.slice().buffer) : toFloat32(type, used);
  return { type, shape, values };
}

function runHostNode({ operator, attributes }, inputs) {
  const decodedInputs = inputs.map((input) => input && decodeTensor(input));
  return [HOST_OPERATORS[operator](decodedInputs, attributes)].flat().map((output) => {
    if (!output) return undefined;
    const { type = inputs[0].type, shape, values } = output;
    return { type, shape, bytes: type === 'i32' ? new Uint8Array(values.buffer) : fromFloat32(type, values) };
  });
}

/** Mirrors native/binding/cuda-operators.h. */
function runFusedNode({ operator, attributes }, inputs, launchKernels) {
  const [rowCount, columnCount] = inputs[0].shape;
  const outputs = attributes.output_column_counts.map((outputColumnCount, index) => {
    const [type, shape] = [FUSED_OUTPUT_TYPES[operator][index], [rowCount, outputColumnCount]];
    return { type, shape, bytes: createNanTensor(getTensorBytes(type, shape)) };
  });
  const tensors = [...Array.from({ length: attributes.input_count }, (_, index) => inputs[index]), ...outputs];
  const [intArgument, ...longArguments] = attributes.int_arguments;
  const scalars = { rowCount, columnCount, intArgument, floatArgument: attributes.float_argument.float, longArguments };
  launchKernels(
    attributes.launches,
    tensors.map((tensor) => tensor?.bytes),
    scalars,
  );
  return outputs;
}

function runNode(node, inputs, overlap) {
  const launchKernels = toExecutor(launchEncoded, overlap);
  if (node.operator in FUSED_OUTPUT_TYPES) return runFusedNode(node, inputs, launchKernels);
  const isCublas = node.operator.startsWith('CublasGemm');
  const outputs = isCublas ? runCublasNode(node, inputs, launchKernels) : runHostNode(node, inputs);
  for (const output of outputs) if (output) overlap?.addLibraryOutput(output.bytes);
  return outputs;
}

/**
 * Like a CUDA graph, a graph id keeps the addresses and shapes of its first run, which computes nothing here. `toBytes`
 * views a device buffer.
 */
export class EmulatedSession {
  /** The graph id of each step that ran, or -1. */
  graphIds = [];
  #bindings = { inputs: new Map(), outputs: new Map() };
  #captures = new Map();
  #graphId;
  #options;

  constructor(options) {
    this.#options = options;
  }

  bindInput(name, buffer, type, shape) {
    this.#bindings.inputs.set(name, { type: TYPE_NAMES[type], shape, bytes: this.#options.toBytes(buffer) });
  }

  bindOutput(name, buffer) {
    this.#bindings.outputs.set(name, this.#options.toBytes(buffer));
  }

  setRunConfigEntry(key, value) {
    if (key === 'gpu_graph_id') this.#graphId = Number(value);
  }

  run() {
    if (this.#graphId >= 0 && !this.#captures.has(this.#graphId)) {
      const { inputs, outputs } = this.#bindings;
      this.#captures.set(this.#graphId, { inputs: new Map(inputs), outputs: new Map(outputs) });
      return;
    }
    const { graph, overlapsLaunches } = this.#options;
    const overlap = overlapsLaunches ? new LaunchOverlap() : undefined;
    const { inputs, outputs } = this.#captures.get(this.#graphId) ?? this.#bindings;
    const tensors = new Map(inputs);
    for (const node of graph.nodes) {
      const nodeInputs = node.inputs.map((name) => tensors.get(name));
      const results = runNode(node, nodeInputs, overlap);
      for (const [index, name] of node.outputs.entries()) if (name) tensors.set(name, results[index]);
    }
    for (const [name, bytes] of outputs) bytes.set(tensors.get(name).bytes);
    this.graphIds.push(this.#graphId);
  }

  close() {}
}
