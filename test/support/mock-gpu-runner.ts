import { expect, vi } from 'vitest';
import { loadAddon } from '../../src/native/addon.ts';
import { ATTENTION_METADATA, OrtAttentionBackend } from '../../src/runner/attention/ort-attention-backend.ts';
import { CudaDevice } from '../../src/runner/gpu/cuda-device.ts';
import { GpuForwardPass } from '../../src/runner/gpu/gpu-forward-pass.ts';
import { GpuRunner } from '../../src/runner/gpu/gpu-runner.ts';
import { TopKSampler } from '../../src/runner/gpu/sampling/top-k-sampler.ts';
import { createCpuBackend } from '../../src/runner/graph/cpu-backend.ts';
import { buildDecoderGraph } from '../../src/runner/graph/decoder-graph.ts';
import { getDraftLimits } from '../../src/runner/mtp-head.ts';
import { CPU_COST_MODEL } from '../../src/runner/step-cost.ts';
import { SimulatedStream, toBytes } from './simulated-stream.ts';

/** The attention operator does not validate its bounds, so they must hold for the lengths in device memory. */
function checkBounds(bindings, bounds) {
  const readIntegers = (name) => {
    const { data, shape } = bindings.get(name);
    return [...new Int32Array(data.buffer, 0, shape[0])];
  };
  const starts = readIntegers('cuSeqlensQ');
  const queryLengths = starts.slice(1).map((end, index) => end - starts[index]);
  const maxKvLength = Math.max(...readIntegers('pastLengths').map((past, index) => past + queryLengths[index]));
  expect(Math.min(...queryLengths)).toBeGreaterThan(0);
  expect(Math.max(...queryLengths)).toBeLessThanOrEqual(bounds[0]);
  expect(maxKvLength).toBeLessThanOrEqual(bounds[1]);
  expect(maxKvLength).toBeGreaterThanOrEqual(bounds[2]);
}

/** A CPU session that, like a CUDA graph, keeps the addresses, shapes and host values of a graph id's first run. */
function createCapturingSession(session, stream, runs) {
  const live = { bindings: new Map() };
  const graphs = new Map();
  let graphId;
  const createBinder = (method) => (name, data, type, shape) => {
    if (name === ATTENTION_METADATA) live.bounds = [...data];
    else live.bindings.set(name, { method, data: toBytes(data), type, shape });
  };
  return {
    bindInput: createBinder('bindInput'),
    bindOutput: createBinder('bindOutput'),
    setRunConfigEntry(key, value) {
      if (key === 'gpu_graph_id') graphId = Number(value);
    },
    run() {
      const kind = graphId < 0 ? 'eager' : graphs.has(graphId) ? 'replay' : 'capture';
      const launch = graphs.get(graphId) ?? { ...live, bindings: new Map(live.bindings) };
      if (kind === 'capture') graphs.set(graphId, launch);
      const { bindings, bounds } = launch;
      runs.push({ kind, graphId, sequences: bindings.get('pastLengths').shape[0] });
      stream.queueOperation(() => {
        checkBounds(bindings, bounds);
        for (const [name, { method, data, type, shape }] of bindings) session[method](name, data, type, shape);
        session.run();
      });
    },
    close: () => session.close(),
  };
}

/** A sampler whose samples stay on the simulated device. Its kernels are operations that run `TopKSampler`. */
function createDeviceSampler(device, logits, limits, candidateCount) {
  const { stream } = device;
  const download = (to, from, row) =>
    toBytes(to).set(
      toBytes(from)
        .subarray(row * to.byteLength)
        .subarray(0, to.byteLength),
    );
  const kernelDevice = Object.assign(Object.create(device), { download, synchronize() {} });
  const kernelLogits = Object.assign(Object.create(logits), { device: kernelDevice });
  const sampler = new TopKSampler(kernelDevice, kernelLogits, limits, candidateCount);
  const toWords = (buffer) => new Int32Array(toBytes(buffer).buffer);
  return {
    bindOutputs: (stepShape) => sampler.bindOutputs(stepShape),
    sample(requests) {
      const uploaded = requests.map((request) => ({ ...request, tokens: request.tokens.slice() }));
      stream.queueOperation(() => sampler.sample(uploaded));
    },
    readOutput: () => sampler.readOutput(),
    resolveTokens: (tokens, sources, tokenCount) =>
      stream.queueOperation(() => {
        const resolveToken = (source) => (source < 0 ? Math.max(0, sampler.readOutput().tokens[-1 - source]) : source);
        toWords(tokens).set(toWords(sources).subarray(0, tokenCount).map(resolveToken));
      }),
  };
}

/** A GpuRunner on the CPU's kernels. Its work runs as late as a stream allows. `runner.runs` lists passes. */
export function createMockGpuRunner(spec, { pageCount, isAsynchronous = false, ...stepLimits }) {
  const addon = loadAddon();
  const settings = { addon, kernels: addon.kernelSets[0], threads: 1, weightFormat: 'f32', kvFormat: 'f32' };
  const backend = createCpuBackend(settings);
  const decoderGraph = buildDecoderGraph(spec, backend);
  const cpuSession = new addon.Session(decoderGraph.graph.encode(), { threads: 1, config: {} });
  const runs = [];
  const stream = new SimulatedStream();
  const streams = [stream, new SimulatedStream()];
  const cudaAddon = {
    allocate: (bytes) => new ArrayBuffer(bytes),
    CudaStream: vi.fn(function createStream() {
      return streams.shift();
    }),
    Session: vi.fn(function createSession() {
      return createCapturingSession(cpuSession, stream, runs);
    }),
  };
  const device = new CudaDevice(cudaAddon, '', undefined, true);
  const { vocabularySize, maxModelLength } = spec;
  const limits = {
    vocabularySize,
    maxModelLength,
    pageSize: addon.pageSize,
    cacheGroups: decoderGraph.cacheLayout.cacheGroups,
    ...stepLimits,
  };
  const attention = new OrtAttentionBackend({ pageSize: limits.pageSize, hasFlashAttention: true });
  const createSampler = (...args) =>
    isAsynchronous
      ? createDeviceSampler(...args, addon.candidateCount)
      : new TopKSampler(...args, addon.candidateCount);
  const model = { ...decoderGraph, createSampler, attention, draftLimits: getDraftLimits(spec, CPU_COST_MODEL) };
  // The CPU's keys and values have different rows, so this pool cannot copy slots.
  const allocatePool = device.allocatePool.bind(device);
  device.allocatePool = (shape) => allocatePool({ ...shape, rowSlotBytes: undefined });
  const pass = new GpuForwardPass(device, { ...model, pageSegments: [] }, limits);
  return Object.assign(new GpuRunner(pass, pageCount, true), { runs });
}
