import type { CudaStream } from '../../native/addon.ts';
import type { PageAccesses } from '../step-accesses.ts';
import { CudaEvent } from './cuda-event.ts';

/**
 * Tracks which of a stream's operations last accessed each page of the KV pool. An operation waits, on the device, for
 * the earlier operations of another stream that conflict with it, and runs concurrently with the rest.
 */
export class PageAccessTracker {
  private readonly stream: CudaStream;
  /** By page. Operations are numbered from 1. Placeholder pages are out of range, and so never conflict. */
  private readonly lastAccesses: Float64Array;
  private readonly lastWrites: Float64Array;
  /** The events of the operations after the first `completedCount`. */
  private readonly pendingEvents: CudaEvent[] = [];
  private readonly freeEvents: CudaEvent[] = [];
  private completedCount = 0;

  constructor(stream: CudaStream, pageCount: number) {
    this.stream = stream;
    this.lastAccesses = new Float64Array(pageCount);
    this.lastWrites = new Float64Array(pageCount);
  }

  get operationCount(): number {
    return this.completedCount + this.pendingEvents.length;
  }

  /** Never blocks. */
  isComplete(operation: number): boolean {
    while (this.completedCount < operation && this.pendingEvents[0]!.isComplete()) {
      this.freeEvents.push(this.pendingEvents.shift()!);
      this.completedCount++;
    }
    return operation <= this.completedCount;
  }

  /** `queueWork` queues one operation on this tracker's stream, which makes only `accesses`. */
  queueOperation({ reads, writes }: PageAccesses, other: PageAccessTracker, queueWork: () => void): void {
    const operation = this.operationCount + 1;
    // Recycles the events of completed operations.
    this.isComplete(operation - 1);
    const dependency =
      other.pendingEvents.length === 0
        ? 0
        : Math.max(findLatest(other.lastWrites, reads), findLatest(other.lastAccesses, writes));
    if (!other.isComplete(dependency)) {
      this.stream.waitForEvent(other.pendingEvents[dependency - other.completedCount - 1]!.handle);
    }
    const event = this.freeEvents.pop() ?? new CudaEvent(this.stream);
    this.pendingEvents.push(event);
    markPages(this.lastAccesses, reads, operation);
    markPages(this.lastAccesses, writes, operation);
    markPages(this.lastWrites, writes, operation);
    try {
      queueWork();
    } finally {
      // Part of a failed operation may have been queued.
      event.record();
    }
  }
}

function findLatest(operations: Float64Array, pageLists: PageAccesses['reads']): number {
  let latest = 0;
  for (const pages of pageLists) {
    for (let index = 0; index < pages.length; index++) latest = Math.max(latest, operations[pages[index]!] ?? 0);
  }
  return latest;
}

function markPages(operations: Float64Array, pageLists: PageAccesses['reads'], operation: number): void {
  for (const pages of pageLists) {
    for (let index = 0; index < pages.length; index++) operations[pages[index]!] = operation;
  }
}
