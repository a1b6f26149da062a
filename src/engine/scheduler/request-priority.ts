import type { Sequence } from '../sequence.ts';

/** Negative if `first` is more urgent than `second`. Only the sequences of one tenant are compared. */
export function comparePriority(first: Sequence, second: Sequence): number {
  return first.priority - second.priority;
}

/**
 * Reorders `running`, whose last sequence is preempted first, by priority. A tenant's sequences only exchange indices
 * with each other, so other tenants are unaffected. To prevent starvation, no sequence moves ahead of one that is
 * prefilling, since the order also divides prefill time, or of one in `preempted`.
 */
export function sortPreemptionOrder(running: Sequence[], preempted: WeakSet<Sequence>): void {
  if (running.every(({ priority }) => priority === 0)) return;
  for (const indices of Map.groupBy(running.keys(), (index) => running[index]!.request.tenant).values()) {
    // An insertion sort, because all but the newest sequences are already in order.
    for (let end = 1; end < indices.length; end++) {
      const sequence = running[indices[end]!]!;
      let rank = end;
      for (; rank > 0; rank--) {
        const previous = running[indices[rank - 1]!]!;
        if (comparePriority(sequence, previous) >= 0 || !previous.isDecoding || preempted.has(previous)) break;
        running[indices[rank]!] = previous;
      }
      running[indices[rank]!] = sequence;
    }
  }
}
