import { getRawPointer, toArrayBuffer } from 'node:ffi';
import { requireAddon } from '../../src/native/addon.ts';

/** A view of host data, or of a device buffer from a `SimulatedStream`. */
export const toBytes = (memory) =>
  ArrayBuffer.isView(memory)
    ? new Uint8Array(memory.buffer, memory.byteOffset, memory.byteLength)
    : new Uint8Array(toArrayBuffer(BigInt(memory.address), memory.byteLength, false));

/** A `CudaStream` whose device is host memory. Its operations run as late as CUDA allows, unless a test advances it. */
export class SimulatedStream {
  address = 0;
  #allocations = [];
  #operations = [];
  #completedCount = 0;

  /** Queues `operation`, which stands for a kernel or a copy. */
  queueOperation(operation) {
    this.#operations.push(operation);
  }

  /** Runs up to `count` queued operations, and those of other streams that they wait for. */
  advance(count) {
    for (const operation of this.#operations.splice(0, count)) {
      operation();
      this.#completedCount++;
    }
  }

  allocate(byteLength) {
    return this.mapHostMemory(new Uint8Array(requireAddon().allocate(byteLength)));
  }

  mapHostMemory(bytes) {
    this.#allocations.push(bytes);
    return { address: Number(getRawPointer(bytes)), byteLength: bytes.length };
  }

  copy(to, from) {
    this.queueOperation(() => toBytes(to).set(toBytes(from)));
  }

  copyRows(to, from, rowBytes, rowCount, toPitch, fromPitch) {
    this.queueOperation(() => {
      for (let row = 0; row < rowCount; row++) {
        toBytes(to).set(toBytes(from).subarray(row * fromPitch, row * fromPitch + rowBytes), row * toPitch);
      }
    });
  }

  synchronize() {
    this.advance(Infinity);
  }

  createEvent() {
    return { stream: this, position: 0 };
  }

  recordEvent(event) {
    Object.assign(event, { stream: this, position: this.#completedCount + this.#operations.length });
  }

  waitForEvent({ stream, position }) {
    this.queueOperation(() => this.synchronizeEvent({ stream, position }));
  }

  isEventComplete({ stream, position }) {
    return stream.#completedCount >= position;
  }

  synchronizeEvent({ stream, position }) {
    stream.advance(position - stream.#completedCount);
  }

  pinHostMemory() {}
  close() {}
}
