// Preloaded into each thread of the server under test. Garbage and V8's reserved heap space vary RSS by about 10%, so
// each sample follows a full garbage collection.
import { appendFileSync } from 'node:fs';
import { threadId } from 'node:worker_threads';

export interface MemorySample {
  readonly timeMs: number;
  readonly threadId: number;
  /** Of the process. */
  readonly residentBytes: number;
  /** Of this thread's heap and external buffers. */
  readonly liveBytes: number;
}

const SAMPLE_INTERVAL_MS = 10_000;

setInterval(() => {
  globalThis.gc!({ type: 'major', flavor: 'last-resort' });
  const { rss, heapUsed, external } = process.memoryUsage();
  const sample: MemorySample = { timeMs: Date.now(), threadId, residentBytes: rss, liveBytes: heapUsed + external };
  appendFileSync(process.env.SOAK_MEMORY_LOG!, `${JSON.stringify(sample)}\n`);
}, SAMPLE_INTERVAL_MS).unref();
