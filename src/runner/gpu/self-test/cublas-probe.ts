// Runs cuBLASLt's algorithms on one GEMM shape, with operands that expose the order of the additions.
//
// Rounding to 16 bits hides nearly every difference between two orders of an f32 sum. So in most input rows the second
// half of the products cancels the first, and the result is nothing but the sum's rounding error.
import { fromFloat32, toFloat32 } from '../../../model/weights/float-types.ts';
import type { Addon, CudaStream, DeviceBuffer } from '../../../native/addon.ts';
import {
  CUBLAS_WORKSPACE_BYTES,
  type CublasAlgorithm,
  type CublasPlan,
  type DenseGemmShape,
  encodeCublasShape,
} from '../cuda/cublas-gemm.ts';
import { packKernelParameter } from '../cuda/kernel-module.ts';
import { getMaxGemmError } from './gemm-check.ts';
import { createRandomTensor, roundTo } from './tensors.ts';

export type GemmCandidate = CublasAlgorithm | Pick<CublasPlan, 'skinnyLaunches'>;

/** The input rows repeat with this period, and the weights with `OUTPUT_PERIOD`. Neither divides a tile's size. */
const ROW_PERIOD = 7;
const OUTPUT_PERIOD = 61;
/** The one input row whose products do not cancel. */
const PLAIN_ROW = ROW_PERIOD - 1;
/** A large batch is read back at intervals, which are shorter than the tiles that it runs on. */
const [MIN_SAMPLED_ROW_COUNT, MAX_SAMPLE_INTERVAL] = [16, 61];
const TIMED_LAUNCH_COUNT = 4;

/** Rows of seeded values, whose second half mirrors the first, times `mirrorSign`. */
function createMirroredRows({ type, inputSize }: DenseGemmShape, rowCount: number, mirrorSign: number): Float32Array {
  const values = toFloat32(type, createRandomTensor(`rows${rowCount}`, type, rowCount * inputSize, 1));
  for (let start = 0; start < values.length; start += inputSize) {
    for (let i = 0; i < inputSize / 2; i++) {
      // Varied exponents make even a short sum inexact.
      values[start + i]! /= 1 << (i % 5);
      values[start + inputSize - 1 - i] = mirrorSign * values[start + i]!;
    }
  }
  return roundTo(type, values);
}

export class CublasProbe implements Disposable {
  private readonly addon: Addon;
  private readonly stream: CudaStream;
  private readonly shape: DenseGemmShape;
  private readonly rows: Float32Array;
  private readonly weights: Float32Array;
  private readonly biases: Float32Array;
  private readonly buffers: Record<'rows' | 'input' | 'weights' | 'bias' | 'output' | 'workspace', DeviceBuffer>;
  private readonly sampledBytes: Uint8Array;
  /** The output for each of `rows`, from the reference algorithm. */
  private expectedRows: Uint8Array[] = [];
  /** Changes with each run, so that a row visits many positions, and an output that is not written differs. */
  private firstRow = 0;
  private events?: readonly [start: number, end: number];

  constructor(addon: Addon, runtimeLibrary: string, shape: DenseGemmShape) {
    const { type, inputSize, outputSize, isTransposed, hasBias, maxRowCount } = shape;
    this.addon = addon;
    this.shape = shape;
    this.rows = createMirroredRows(shape, ROW_PERIOD, 1);
    this.rows.fill(0, PLAIN_ROW * inputSize + Math.ceil(inputSize / 2));
    this.weights = createMirroredRows(shape, OUTPUT_PERIOD, -1);
    // A bias would round the cancelled sum away, so most are zero.
    this.biases = new Float32Array(outputSize).map((_, i) => (hasBias && i % 4 === 3 ? 1 + (i % 5) : 0));
    const storedWeights = isTransposed
      ? new Float32Array(inputSize * outputSize).map(
          (_, i) => this.weights[((i % outputSize) % OUTPUT_PERIOD) * inputSize + Math.floor(i / outputSize)]!,
        )
      : this.weights;
    const maxSampledRowCount = Math.max(MIN_SAMPLED_ROW_COUNT, Math.ceil(maxRowCount / MAX_SAMPLE_INTERVAL));
    this.sampledBytes = new Uint8Array(2 * outputSize * maxSampledRowCount);
    this.stream = new addon.CudaStream(runtimeLibrary);
    try {
      this.buffers = {
        rows: this.uploadRepeated(fromFloat32(type, this.rows), 2 * inputSize * (maxRowCount + ROW_PERIOD)),
        input: this.stream.allocate(2 * inputSize * maxRowCount),
        weights: this.uploadRepeated(fromFloat32(type, storedWeights), 2 * inputSize * outputSize),
        bias: this.uploadRepeated(fromFloat32(type, this.biases), 2 * outputSize),
        output: this.stream.allocate(2 * outputSize * maxRowCount),
        workspace: this.stream.allocate(CUBLAS_WORKSPACE_BYTES),
      };
    } catch (error) {
      this.stream.close();
      throw error;
    }
  }

  /** Records the bits that `matchesReference` requires. Returns their error. */
  setReference(algorithm: CublasAlgorithm): number {
    const { type, inputSize, maxRowCount } = this.shape;
    for (const [row, bytes] of this.runAllRows(algorithm, Math.min(ROW_PERIOD, maxRowCount)))
      this.expectedRows[row] = bytes.slice();
    const sums = Array.from({ length: OUTPUT_PERIOD }, (_, output) =>
      this.rows
        .subarray(PLAIN_ROW * inputSize)
        .reduce((sum, value, i) => sum + value * this.weights[output * inputSize + i]!, 0),
    );
    const expected = this.biases.map((bias, output) => sums[output % OUTPUT_PERIOD]! + bias);
    return getMaxGemmError(toFloat32(type, this.expectedRows[PLAIN_ROW]!), expected);
  }

  matchesReference(candidate: GemmCandidate, rowCount: number): boolean {
    return this.runAllRows(candidate, rowCount).every(
      ([row, bytes]) => Buffer.compare(bytes, this.expectedRows[row]!) === 0,
    );
  }

  /** Queues the largest batch, so that the GPU is still busy while the next `measureMs` queues its launches. */
  fillQueue(algorithm: CublasAlgorithm): void {
    this.launch(algorithm, this.shape.maxRowCount);
  }

  /** The GPU's time for `TIMED_LAUNCH_COUNT` launches, which follow an untimed one so that the queue is not empty. */
  measureMs(candidate: GemmCandidate, rowCount: number): number {
    const { stream } = this;
    this.events ??= [stream.createEvent(true), stream.createEvent(true)];
    const [start, end] = this.events;
    this.launch(candidate, rowCount);
    stream.recordEvent(start);
    for (let i = 0; i < TIMED_LAUNCH_COUNT; i++) this.launch(candidate, rowCount);
    stream.recordEvent(end);
    stream.synchronize();
    return stream.getElapsedMs(start, end);
  }

  [Symbol.dispose](): void {
    this.stream.close();
  }

  private launch(candidate: GemmCandidate, rowCount: number): void {
    const { input, weights, bias, output, workspace } = this.buffers;
    if ('skinnyLaunches' in candidate) {
      const { hasBias, inputSize, outputSize } = this.shape;
      const addresses = [input.address, weights.address, hasBias ? bias.address : 0, output.address].map(BigInt);
      const parameter = packKernelParameter(addresses, { rowCount, columnCount: inputSize, intArgument: outputSize });
      this.stream.launch(candidate.skinnyLaunches, rowCount, parameter);
      return;
    }
    const tensors = [input, weights, bias, output, workspace] as const;
    this.addon.runCublasGemm(encodeCublasShape(this.shape), candidate, rowCount, this.stream.address, ...tensors);
  }

  /** Runs batches of `rowCount` until each of `rows` was in one. Yields an index in `rows`, and an output for it. */
  private *runAllRows(candidate: GemmCandidate, rowCount: number): Generator<[number, Uint8Array]> {
    const { stream, shape, sampledBytes } = this;
    const { rows, input, output } = this.buffers;
    const [inputBytes, outputBytes] = [2 * shape.inputSize, 2 * shape.outputSize];
    const interval = Math.min(Math.ceil(rowCount / MIN_SAMPLED_ROW_COUNT), MAX_SAMPLE_INTERVAL);
    // The sample ends at the last row, which may be in a partial tile.
    const [firstSample, sampleCount] = [(rowCount - 1) % interval, Math.ceil(rowCount / interval)];
    const sampled = {
      address: output.address + firstSample * outputBytes,
      byteLength: (rowCount - firstSample) * outputBytes,
    };
    for (let doneCount = 0; doneCount < ROW_PERIOD; doneCount += rowCount) {
      this.firstRow = (this.firstRow + (rowCount < ROW_PERIOD ? rowCount : 1)) % ROW_PERIOD;
      stream.copy(input, { address: rows.address + this.firstRow * inputBytes, byteLength: rowCount * inputBytes });
      this.launch(candidate, rowCount);
      stream.copyRows(sampledBytes, sampled, outputBytes, sampleCount, outputBytes, interval * outputBytes);
      stream.synchronize();
      for (let i = 0; i < sampleCount; i++) {
        const row = (this.firstRow + firstSample + i * interval) % ROW_PERIOD;
        yield [row, sampledBytes.subarray(i * outputBytes, (i + 1) * outputBytes)];
      }
    }
  }

  /** A device buffer of `byteLength` in which `bytes` repeats. */
  private uploadRepeated(bytes: Uint8Array, byteLength: number): DeviceBuffer {
    const buffer = this.stream.allocate(byteLength);
    const { address } = buffer;
    this.stream.copy(buffer, bytes.subarray(0, byteLength));
    for (let filledBytes = bytes.length; filledBytes < byteLength; filledBytes *= 2) {
      const source = { address, byteLength: Math.min(filledBytes, byteLength - filledBytes) };
      this.stream.copy({ ...source, address: address + filledBytes }, source);
    }
    this.stream.synchronize();
    return buffer;
  }
}
