import type { EngineOutputs } from './protocol.ts';

const MAX_MESSAGES_IN_FLIGHT = 16;
/** Deserializing logprobs is slow, so this many count as one additional message. */
const LOGPROBS_PER_MESSAGE = 1024;

/**
 * Limits the number of `EngineOutputs` that the HTTP thread has not processed. A `MessagePort` delivers up to a
 * thousand messages in one iteration of the event loop, during which no socket is served.
 */
export class OutputBackpressure {
  readonly sharedBuffer: SharedArrayBuffer;
  private readonly inFlightWeight: Int32Array;
  /** Received in the current iteration of the event loop. */
  private receivedWeight = 0;

  constructor(sharedBuffer = new SharedArrayBuffer(Int32Array.BYTES_PER_ELEMENT)) {
    this.sharedBuffer = sharedBuffer;
    this.inFlightWeight = new Int32Array(sharedBuffer);
  }

  /** Called on the engine thread. Blocks while `MAX_MESSAGES_IN_FLIGHT` is reached. */
  onSent(outputs: Pick<EngineOutputs, 'events'>): void {
    const weight = getMessageWeight(outputs);
    let total = Atomics.add(this.inFlightWeight, 0, weight) + weight;
    for (; total >= MAX_MESSAGES_IN_FLIGHT; total = Atomics.load(this.inFlightWeight, 0)) {
      Atomics.wait(this.inFlightWeight, 0, total);
    }
  }

  /** Called on the HTTP thread. The weight is released at the end of the current iteration of the event loop. */
  onReceived(outputs: Pick<EngineOutputs, 'events'>): void {
    const isReleaseScheduled = this.receivedWeight > 0;
    this.receivedWeight += getMessageWeight(outputs);
    if (isReleaseScheduled) return;
    setImmediate(() => {
      Atomics.sub(this.inFlightWeight, 0, this.receivedWeight);
      this.receivedWeight = 0;
      Atomics.notify(this.inFlightWeight, 0);
    });
  }
}

function getMessageWeight({ events }: Pick<EngineOutputs, 'events'>): number {
  let logprobCount = 0;
  for (const event of events) {
    if (typeof event === 'number') continue;
    if (event.type === 'token') logprobCount += event.logprobs?.top.length ?? 0;
  }
  return 1 + Math.floor(logprobCount / LOGPROBS_PER_MESSAGE);
}
