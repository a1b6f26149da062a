// The provider's operators that a graph with fused kernels uses, on the host. A tensor is `{ shape, values }`.

const getRowLength = ({ shape }) => shape.at(-1);
const mapValues = ({ shape, values }, callback) => ({ shape, values: values.map(callback) });
/** `other` has the same shape as `tensor`, or is one row or one column that is broadcast. */
function combine(tensor, other, callback) {
  const repeatCount = getRowLength(other) === 1 ? getRowLength(tensor) : 1;
  return mapValues(tensor, (value, i) =>
    callback(value, other.values[Math.floor(i / repeatCount) % other.values.length]),
  );
}
const add = (tensor, other) => combine(tensor, other, (a, b) => a + b);
const multiply = (tensor, other) => combine(tensor, other, (a, b) => a * b);

/** Builds a matrix from `getRow(index)`. */
function createMatrix(rowCount, columnCount, getRow) {
  const values = new Float32Array(rowCount * columnCount);
  for (let row = 0; row < rowCount; row++) values.set(getRow(row), row * columnCount);
  return { shape: [rowCount, columnCount], values };
}

const getRow = (tensor, row) => tensor.values.subarray(row * getRowLength(tensor), (row + 1) * getRowLength(tensor));

function multiplyMatrices([input, weights], { transB, alpha }) {
  const [rowCount, inputSize] = input.shape;
  const outputSize = weights.shape[transB ? 0 : 1];
  const [inputStride, outputStride] = transB ? [1, inputSize] : [outputSize, 1];
  const [a, b, values] = [input.values, weights.values, new Float32Array(rowCount * outputSize)];
  for (let row = 0; row < rowCount; row++) {
    for (let column = 0; column < outputSize; column++) {
      let sum = 0;
      for (let k = 0; k < inputSize; k++) sum += a[row * inputSize + k] * b[k * inputStride + column * outputStride];
      values[row * outputSize + column] = sum * (alpha?.float ?? 1);
    }
  }
  return { shape: [rowCount, outputSize], values };
}

function gather([table, { values: indices }], { axis }) {
  if (table.shape.length === 1)
    return { shape: [indices.length], values: indices.map((index) => table.values.at(index)) };
  return axis === 1
    ? createMatrix(table.shape[0], indices.length, (row) => Array.from(indices, (index) => getRow(table, row)[index]))
    : createMatrix(indices.length, getRowLength(table), (row) => getRow(table, indices[row]));
}

/** Each takes a node's inputs and attributes, and returns its output or a list of them. */
export const HOST_OPERATORS = {
  Constant: (_, { value_ints: values }) => ({ type: 'i32', shape: [values.length], values: Int32Array.from(values) }),
  Cast: ([input]) => ({ ...input, type: 'f32' }),
  Add: ([a, b]) => add(a, b),
  Mul: ([a, b]) => multiply(a, b),
  FastGelu: ([input]) =>
    mapValues(input, (x) => (x / 2) * (1 + Math.tanh(Math.sqrt(2 / Math.PI) * (x + 0.044715 * x ** 3)))),
  QuickGelu: ([input], { alpha }) => mapValues(input, (x) => x / (1 + Math.exp(-alpha.float * x))),
  Sigmoid: ([input]) => mapValues(input, (x) => 1 / (1 + Math.exp(-x))),
  Gemm: multiplyMatrices,
  Gather: gather,
  Concat: (inputs) =>
    createMatrix(
      inputs[0].shape[0],
      inputs.reduce((sum, input) => sum + getRowLength(input), 0),
      (row) => inputs.flatMap((input) => [...getRow(input, row)]),
    ),
  Slice: ([input, { values: starts }, { values: ends }]) =>
    createMatrix(input.shape[0], ends[0] - starts[0], (row) => getRow(input, row).subarray(starts[0], ends[0])),
  Reshape: ([{ values }, { values: shape }]) => ({ shape: [values.length / shape[1], shape[1]], values }),
};
