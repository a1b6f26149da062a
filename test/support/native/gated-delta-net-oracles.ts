// Two independent implementations of `GatedDeltaNet` for one sequence from a zero state. Each takes the rows
// `[q | k | v | z | b | a]`, and returns the output rows.
import { loadAddon } from '../../../src/native/addon.ts';
import { openCpuSession } from '../../../src/runner/cpu/cpu-session.ts';
import { ONNX_DATA_TYPES } from '../../../src/runner/graph/onnx/data-types.ts';
import { Graph } from '../../../src/runner/graph/onnx/graph.ts';
import { readFloats } from '../../../src/runner/graph/weight-constants.ts';

const sigmoid = (x) => 1 / (1 + Math.exp(-x));
const silu = (x) => x * sigmoid(x);
const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
const createRange = (length) => [...Array(length).keys()];
const sliceHead = (row, start, head, size) => row.slice(start + head * size, start + (head + 1) * size);
const normalizeL2 = (vector) => vector.map((value) => value / Math.sqrt(dot(vector, vector) + 1e-6));

/** `convolve` maps the tokens' channels to their activations, and `recur` the tokens' heads to their outputs. */
function computeLayer(mixer, rows, convolve, recur) {
  const { keyHeadCount, valueHeadCount, keyHeadSize, valueHeadSize, headNorm } = mixer;
  const [logDecayRate, timeStepBias, gains] = [mixer.logDecayRate, mixer.timeStepBias, headNorm.weight].map(readFloats);
  const channelCount = mixer.convolution.shape[0];
  const tokens = convolve(rows.map((row) => [...row.subarray(0, channelCount)])).map((channels, token) =>
    createRange(valueHeadCount).map((head) => {
      const keyHead = Math.floor((head * keyHeadCount) / valueHeadCount);
      const softplus = Math.log1p(Math.exp(rows[token].at(head - valueHeadCount) + timeStepBias[head]));
      return {
        query: normalizeL2(sliceHead(channels, 0, keyHead, keyHeadSize)),
        key: normalizeL2(sliceHead(channels, keyHeadCount * keyHeadSize, keyHead, keyHeadSize)),
        value: sliceHead(channels, 2 * keyHeadCount * keyHeadSize, head, valueHeadSize),
        logDecay: -Math.exp(logDecayRate[head]) * softplus,
        beta: sigmoid(rows[token].at(head - 2 * valueHeadCount)),
      };
    }),
  );
  return recur(tokens).map((heads, token) =>
    heads.flatMap((output, head) => {
      const rms = Math.sqrt(dot(output, output) / valueHeadSize + headNorm.epsilon);
      const gate = sliceHead(rows[token], channelCount, head, valueHeadSize);
      return output.map((value, index) => (value / rms) * gains[index] * silu(gate[index]));
    }),
  );
}

export function computeInFloat64(mixer, rows) {
  const { valueHeadCount, keyHeadSize, valueHeadSize, convolutionSize } = mixer;
  const weights = readFloats(mixer.convolution);
  const convolve = (inputs) =>
    inputs.map((channels, token) =>
      channels.map((_, channel) => {
        const window = createRange(convolutionSize).map(
          (tap) => inputs[token + 1 - convolutionSize + tap]?.[channel] ?? 0,
        );
        return silu(dot(window, sliceHead(weights, 0, channel, convolutionSize)));
      }),
    );
  const states = createRange(valueHeadCount).map(() =>
    createRange(valueHeadSize).map(() => new Float64Array(keyHeadSize)),
  );
  const updateHead = ({ query, key, value, logDecay, beta }, head) =>
    states[head].map((column, index) => {
      const decay = Math.exp(logDecay);
      const delta = (value[index] - decay * dot(key, column)) * beta;
      for (let row = 0; row < keyHeadSize; row++) column[row] = column[row] * decay + key[row] * delta;
      return dot(query, column) / Math.sqrt(keyHeadSize);
    });
  return computeLayer(mixer, rows, convolve, (tokens) => tokens.map((heads) => heads.map(updateHead)));
}

/** Runs one contrib operator. `inputs` are `[shape, values]` or undefined. Returns the rows of its first output. */
function runOrtOperator(operator, attributes, inputs, outputShapes) {
  const graph = new Graph();
  const names = inputs.map(
    (input) =>
      input && graph.addConstant('f32', input[0], (to) => to.set(new Uint8Array(Float32Array.from(input[1]).buffer))),
  );
  const outputs = outputShapes.map((shape, index) => graph.addOutput({ name: `output.${index}`, type: 'f32', shape }));
  graph.addNode(operator, names, { domain: 'com.microsoft', attributes, outputs });
  const session = openCpuSession(loadAddon(), graph, 1);
  const [result] = outputShapes.map((shape, index) => {
    const data = new Float32Array(shape.reduce((a, b) => a * b));
    session.bindOutput(outputs[index], data, ONNX_DATA_TYPES.f32, shape);
    return data;
  });
  session.run();
  session.close();
  const [, rowCount, rowSize] = outputShapes[0];
  return createRange(rowCount).map((row) => [...sliceHead(result, 0, row, rowSize)]);
}

export function computeWithOrt(mixer, rows) {
  const { valueHeadCount, keyHeadSize, valueHeadSize, convolution, convolutionSize } = mixer;
  const describeRows = (values) => [[1, rows.length, values.length / rows.length], values];
  const convolve = (inputs) =>
    runOrtOperator(
      'CausalConvWithState',
      { activation: 'silu', channels_last: 1 },
      [describeRows(inputs.flat()), [convolution.shape, readFloats(convolution)]],
      [rows.length, convolutionSize - 1].map((length) => [1, length, convolution.shape[0]]),
    );
  const recur = (tokens) =>
    runOrtOperator(
      'LinearAttention',
      { update_rule: 'gated_delta', q_num_heads: valueHeadCount, kv_num_heads: valueHeadCount },
      ['query', 'key', 'value', undefined, 'logDecay', 'beta'].map(
        (field) => field && describeRows(tokens.flat().flatMap((head) => head[field])),
      ),
      [
        [1, rows.length, valueHeadCount * valueHeadSize],
        [1, valueHeadCount, keyHeadSize, valueHeadSize],
      ],
    ).map((row) => createRange(valueHeadCount).map((head) => sliceHead(row, 0, head, valueHeadSize)));
  return computeLayer(mixer, rows, convolve, recur);
}
