import { SimulatedStream } from '../simulated-stream.ts';
import { launchEncoded } from './emulator.ts';

/** A `SimulatedStream` whose operations run at once. */
export class HostStream extends SimulatedStream {
  queueOperation(operation) {
    operation();
  }

  launch = launchEncoded;
  getMemoryInfo = () => ({ freeBytes: 2 ** 30 });
  getElapsedMs = () => 1;
}
