import { describe, expect, test } from 'vitest';
import { computeMaxAbsDifference } from '../../../bench/support/drive-runner.ts';
import { loadAddon } from '../../../src/native/addon.ts';
import {
  createInputRows,
  createMixer,
  openOperator,
  STATE_COUNT,
} from '../../support/native/gated-delta-net-harness.ts';
import { computeInFloat64, computeWithOrt } from '../../support/native/gated-delta-net-oracles.ts';

const { kernelSets } = loadAddon();
const SMALL_SHAPE = { keyHeadCount: 2, valueHeadCount: 4, keyHeadSize: 16, valueHeadSize: 48 };
const toHex = (...arrays) =>
  arrays.map((array) => Buffer.from(array.buffer, array.byteOffset, array.byteLength).toString('hex')).join('');

test.each([
  SMALL_SHAPE,
  { keyHeadCount: 1, valueHeadCount: 1, keyHeadSize: 128, valueHeadSize: 128 },
  { keyHeadCount: 1, valueHeadCount: 3, keyHeadSize: 64, valueHeadSize: 16, convolutionSize: 2 },
  { keyHeadCount: 2, valueHeadCount: 2, keyHeadSize: 5, valueHeadSize: 37, convolutionSize: 7 },
])('every kernel set matches f64 and ONNX Runtime with heads of $keyHeadSize by $valueHeadSize', (shape) => {
  const mixer = createMixer(shape);
  const rows = createInputRows(mixer, 70, 1);
  const expectedOutputs = [computeInFloat64(mixer, rows).flat(), computeWithOrt(mixer, rows).flat()];
  for (const kernels of kernelSets) {
    using operator = openOperator(mixer, kernels, 2);
    const [output] = operator.run([{ rows }]);
    for (const expected of expectedOutputs) {
      expect(output).toHaveLength(expected.length);
      expect(computeMaxAbsDifference(output, expected), kernels.name).toBeLessThan(2e-5);
    }
  }
});

describe.each(kernelSets)('the $name kernel', (kernels) => {
  const mixer = createMixer(SMALL_SHAPE);
  const [rows, otherRows] = [createInputRows(mixer, 75, 1), createInputRows(mixer, 40, 2)];

  /** The output and the final state of `inputRows` as one step of one sequence on one thread. */
  function runAlone(inputRows) {
    using operator = openOperator(mixer, kernels, 1);
    const [output] = operator.run([{ rows: inputRows, targets: { [inputRows.length]: 0 } }]);
    return { output: toHex(output), state: toHex(operator.readState(0)) };
  }

  test.each([1, 2, 31, 33])(
    'gives the same bits in place, in batched steps of %d tokens on two threads',
    (stepSize) => {
      using operator = openOperator(mixer, kernels, 2);
      const outputs = [];
      for (let start = 0; start < rows.length; start += stepSize) {
        const chunk = rows.slice(start, start + stepSize);
        const sequence = { rows: chunk, source: start === 0 ? -1 : 3, targets: { [chunk.length]: 3 } };
        outputs.push(operator.run([{ rows: otherRows.slice(0, 3), targets: { 3: 2 } }, sequence])[1]);
      }
      expect({ output: toHex(...outputs), state: toHex(operator.readState(3)) }).toEqual(runAlone(rows));
    },
  );

  test('saves snapshots within a step, each equal to the final state of a step that ends there', () => {
    using operator = openOperator(mixer, kernels, 2);
    const targets = { 1: 0, 2: 1, 34: 2, 35: 3, 74: 4, 75: 5 };
    expect(toHex(operator.run([{ rows, targets }])[0])).toBe(runAlone(rows).output);
    for (const [tokenCount, state] of Object.entries(targets)) {
      expect(toHex(operator.readState(state))).toBe(runAlone(rows.slice(0, Number(tokenCount))).state);
    }
  });

  test('resumes two sequences from one snapshot, and leaves it unchanged', () => {
    using operator = openOperator(mixer, kernels, 2);
    const prefix = rows.slice(0, 20);
    operator.run([{ rows, targets: { 20: 1, 75: 0 } }]);
    operator.run([
      { rows: otherRows, source: 1, targets: { 40: 2 } },
      { rows: rows.slice(20, 21), source: 1, targets: { 1: 4 } },
    ]);
    expect(toHex(operator.readState(1))).toBe(runAlone(prefix).state);
    expect(toHex(operator.readState(2))).toBe(runAlone([...prefix, ...otherRows]).state);
    expect(toHex(operator.readState(4))).toBe(runAlone(rows.slice(0, 21)).state);
  });

  test('writes only the units of its targets', () => {
    using operator = openOperator(mixer, kernels, 2);
    operator.run([{ rows: otherRows }, { rows: [] }, { rows, targets: { 9: 4 } }]);
    const writtenFloats = new Float32Array(operator.pool.buffer).filter((value) => !Number.isNaN(value));
    expect(writtenFloats.byteLength).toBe(operator.stateBytes);
    expect(toHex(operator.readState(4))).toBe(runAlone(rows.slice(0, 9)).state);
  });

  test('flushes a decaying state to zero, and restores the floating-point mode', () => {
    using operator = openOperator(mixer, kernels, 1);
    // Zero channels add nothing, and `a` multiplies the state by 0.05 to 0.7 for each token.
    const decayRow = new Float32Array(rows[0].length).fill(55, -mixer.valueHeadCount);
    operator.run([{ rows, targets: { 75: 0 } }]);
    const isDenormal = (value) => value !== 0 && Math.abs(value) < 2 ** -126;
    let state;
    for (let step = 0; step < 30; step++) {
      operator.run([{ rows: Array(10).fill(decayRow), source: 0, targets: { 10: 0 } }]);
      state = new Float32Array(Uint8Array.from(operator.readState(0)).buffer);
      expect(state.some(isDenormal)).toBe(false);
    }
    expect(state.every((value) => value === 0)).toBe(true);
    expect(Float32Array.of(1e-40)[0]).toBeGreaterThan(0);
  });
});

test.each([
  [{ cuSeqlensQ: [0, 2] }, 'cuSeqlensQ has 2 entries, but stateSources has 2'],
  [{ cuSeqlensQ: [0, 1, 3] }, 'cuSeqlensQ must run from 0 to the token count (2), got 0 to 3'],
  [{ cuSeqlensQ: [0, 3, 2] }, 'cuSeqlensQ decreases from 3 to 2 at sequence 1'],
  [{ stateSources: [-1, STATE_COUNT] }, 'stateSources[1] is 6, expected -1 or a row of stateTable, which has 6'],
  [{ stateTargets: [-2, 0] }, 'stateTargets[0] is -2'],
  [{ stateTargets: [0] }, 'stateTargets has 1 entries, but the token count is 2'],
  [{ stateTable: Array(STATE_COUNT * 2).fill(0) }, 'stateTable has 2 columns, expected at least 3'],
  [{ stateTable: Array(STATE_COUNT * 3).fill(18) }, 'stateTable row 0 has page 18 at index 1, outside the pool of 18'],
])('the operator rejects %j', (overrides, message) => {
  const mixer = createMixer(SMALL_SHAPE);
  using operator = openOperator(mixer, kernelSets[0], 1);
  const sequences = [0, 1].map((state) => ({ rows: createInputRows(mixer, 1, 1), targets: { 1: state } }));
  expect(() => operator.run(sequences, overrides)).toThrow(message);
});

test('the operator rejects a value head count that is not a multiple of the key head count', () => {
  expect(() => openOperator(createMixer({ ...SMALL_SHAPE, valueHeadCount: 3 }), kernelSets[0], 1)).toThrow(
    'value_head_count (3) must be a multiple of key_head_count (2)',
  );
});
