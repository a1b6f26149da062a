// Runs the CPU's `GatedDeltaNet` operator alone, on seeded weights and a small pool.
import { loadAddon } from '../../../src/native/addon.ts';
import { openCpuSession } from '../../../src/runner/cpu/cpu-session.ts';
import { describeCpuGatedDeltaNet } from '../../../src/runner/graph/cpu-gated-delta-net.ts';
import { ONNX_DATA_TYPES } from '../../../src/runner/graph/onnx/data-types.ts';
import { Graph } from '../../../src/runner/graph/onnx/graph.ts';

const addon = loadAddon();
export const STATE_COUNT = 6;
/** The layer's units start in the middle of a page, and follow those of another layer. */
const [FIRST_UNIT, UNITS_PER_PAGE] = [4, 3];

const createNoise = (length, seed) => Float32Array.from({ length }, (_, i) => Math.sin(seed + i * i * 0.37));

function createStoredTensor(shape, seed, transform = (value) => value) {
  const values = createNoise(
    shape.reduce((a, b) => a * b),
    seed,
  ).map(transform);
  return { type: 'f32', shape, read: () => new Uint8Array(values.buffer) };
}

export function createMixer({ keyHeadCount, valueHeadCount, keyHeadSize, valueHeadSize, convolutionSize = 4 }) {
  const channelCount = 2 * keyHeadCount * keyHeadSize + valueHeadCount * valueHeadSize;
  return {
    ...{ keyHeadCount, valueHeadCount, keyHeadSize, valueHeadSize, convolutionSize },
    convolution: createStoredTensor([channelCount, 1, convolutionSize], 1),
    // The decay is slow enough for the first token to affect the last.
    logDecayRate: createStoredTensor([valueHeadCount], 2, (value) => value - 4),
    timeStepBias: createStoredTensor([valueHeadCount], 3),
    headNorm: { kind: 'rms', epsilon: 1e-5, weight: createStoredTensor([valueHeadSize], 4) },
  };
}

const getInputSize = (mixer) => mixer.convolution.shape[0] + mixer.valueHeadCount * (mixer.valueHeadSize + 2);

export function createInputRows(mixer, tokenCount, seed) {
  return Array.from({ length: tokenCount }, (_, token) => createNoise(getInputSize(mixer), seed * 1000 + token));
}

/** The pool starts as NaNs. Each of the `STATE_COUNT` states has non-contiguous pages in descending order. */
export function openOperator(mixer, kernels, threads) {
  const { valueHeadCount, keyHeadSize, valueHeadSize, convolutionSize } = mixer;
  const unitBytes = addon.getDeltaNetUnitBytes(keyHeadSize, valueHeadSize, convolutionSize);
  const pageBytes = UNITS_PER_PAGE * unitBytes + 64;
  const pagesPerState = Math.ceil((FIRST_UNIT + valueHeadCount) / UNITS_PER_PAGE);
  const pageCount = STATE_COUNT * pagesPerState;
  const pool = new Uint8Array(pageCount * pageBytes).fill(0xff);
  const getPage = (state, index) => pageCount - 1 - state - index * STATE_COUNT;
  const stateTable = Array.from({ length: pageCount }, (_, i) =>
    getPage(Math.floor(i / pagesPerState), i % pagesPerState),
  );

  const graph = new Graph();
  const addInput = (name, type, rank) =>
    graph.addInput({ name, type, shape: [`${name}.rows`, `${name}.columns`].slice(0, rank) });
  const { inputs, attributes } = describeCpuGatedDeltaNet(graph, {
    mixer,
    input: addInput('input', 'f32', 2),
    pool: addInput('pool', 'u8', 2),
    placement: { firstUnit: FIRST_UNIT, unitsPerPage: UNITS_PER_PAGE },
    getStepInput: (name) => addInput(name, 'i32', name === 'stateTable' ? 2 : 1),
  });
  const outputSize = valueHeadCount * valueHeadSize;
  graph.addNode('GatedDeltaNet', inputs, {
    domain: 'ai.reprise',
    attributes: { ...attributes, kernel_set: kernels.index, thread_count: threads },
    outputs: [graph.addOutput({ name: 'output', type: 'f32', shape: ['input.rows', outputSize] })],
  });
  const session = openCpuSession(addon, graph, threads);
  session.bindInput('pool', pool, ONNX_DATA_TYPES.u8, [pageCount, pageBytes]);

  return {
    pool,
    stateBytes: valueHeadCount * unitBytes,
    readState: (state) =>
      Buffer.concat(
        Array.from({ length: valueHeadCount }, (_, head) => {
          const unit = FIRST_UNIT + head;
          const start =
            getPage(state, Math.floor(unit / UNITS_PER_PAGE)) * pageBytes + (unit % UNITS_PER_PAGE) * unitBytes;
          return pool.subarray(start, start + unitBytes);
        }),
      ),
    /**
     * A sequence is `{ rows, source, targets }`, where `targets` maps a count of its rows to the state to write after
     * them. `overrides` replaces step inputs. Returns each sequence's flattened output.
     */
    run(sequences, overrides = {}) {
      const rows = sequences.flatMap((sequence) => sequence.rows);
      const offsets = [0];
      for (const sequence of sequences) offsets.push(offsets.at(-1) + sequence.rows.length);
      const stepInputs = {
        cuSeqlensQ: offsets,
        stateSources: sequences.map(({ source = -1 }) => source),
        stateTargets: sequences.flatMap(({ rows, targets }) => rows.map((_, index) => targets?.[index + 1] ?? -1)),
        stateTable,
        ...overrides,
      };
      for (const [name, values] of Object.entries(stepInputs)) {
        const shape = name === 'stateTable' ? [STATE_COUNT, values.length / STATE_COUNT] : [values.length];
        session.bindInput(name, Int32Array.from(values), ONNX_DATA_TYPES.i32, shape);
      }
      const input = new Float32Array(rows.length * rows[0].length);
      for (const [index, row] of rows.entries()) input.set(row, index * row.length);
      session.bindInput('input', input, ONNX_DATA_TYPES.f32, [rows.length, rows[0].length]);
      const output = new Float32Array(rows.length * outputSize);
      session.bindOutput('output', output, ONNX_DATA_TYPES.f32, [rows.length, outputSize]);
      session.run();
      return sequences.map((_, index) => output.subarray(offsets[index] * outputSize, offsets[index + 1] * outputSize));
    },
    [Symbol.dispose]: () => session.close(),
  };
}
