import { getRawPointer } from 'node:ffi';
import { createNanTensor } from '../../../src/runner/gpu/self-test/tensors.ts';

const getKey = (bytes) => `${getRawPointer(bytes)}+${bytes.byteLength}`;

/**
 * The worst case of programmatic dependent launch, for the kernels of one stream. Until `waitForGridDependencies`, a
 * kernel sees nothing that a predecessor that may still be running has written, and its own writes are lost.
 */
export class LaunchOverlap {
  /** By `getKey`, the bytes of a tensor before the oldest kernel that may still be running. */
  #staleTensors = new Map();

  /** A library's kernel may let its successor start at any time. */
  addLibraryOutput(bytes) {
    this.#staleTensors.set(getKey(bytes), createNanTensor(bytes.length));
  }

  runKernel({ name, setOverlap, runGrid }, tensors) {
    const copies = tensors
      .filter((bytes) => bytes?.byteLength > 0)
      .map((bytes) => {
        const previous = Buffer.copyBytesFrom(bytes);
        const stale = this.#staleTensors.get(getKey(bytes)) ?? previous;
        return { bytes, previous, stale, saved: Buffer.allocUnsafeSlow(previous.length) };
      });
    // `Overlap` in emulator-runtime.cc.
    const fields = BigUint64Array.of(
      ...[0n, 0n, BigInt(copies.length)],
      ...copies.flatMap(({ bytes, stale, saved }) => [
        ...[bytes, stale, saved].map((tensor) => getRawPointer(tensor)),
        BigInt(saved.length),
      ]),
    );
    setOverlap(getRawPointer(fields));
    runGrid();
    const [hasWaited, hasTriggeredEarly] = fields;
    // The next kernel's wait would then not cover this one's predecessors.
    if (!hasWaited) throw new Error(`No thread of ${name} called waitForGridDependencies.`);
    if (!hasTriggeredEarly) this.#staleTensors.clear();
    for (const { bytes, previous } of copies) this.#staleTensors.getOrInsert(getKey(bytes), previous);
  }
}
