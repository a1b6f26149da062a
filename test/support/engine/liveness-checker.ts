import assert from 'node:assert/strict';

/** A step may admit one loading prompt per tenant, and the next may retry a sequence whose allocation failed. */
const MAX_IDLE_STEPS = 8;

/**
 * Returns a function that runs one step, and fails on a livelock: if the engine has work but computes nothing, or keeps
 * preempting a sequence that has computed nothing since its previous preemption. It also fails if a stalled engine
 * has no event that would wake it.
 */
export function createLivenessChecker({ core, kvCache }, maxPreemptionsWithoutProgress = 4) {
  const { scheduler, outputs } = core;
  const preemptionCounts = new WeakMap();
  const initialLengths = new WeakMap();
  let idleSteps = 0;
  const preempt = scheduler.preempt.bind(scheduler);
  scheduler.preempt = (sequence) => {
    const hasProgressed = sequence.allocation.length > (initialLengths.get(sequence.allocation) ?? Infinity);
    const count = hasProgressed ? 0 : (preemptionCounts.get(sequence) ?? 0) + 1;
    preemptionCounts.set(sequence, count);
    assert(count <= maxPreemptionsWithoutProgress, `a sequence was preempted ${count} times without progress`);
    preempt(sequence);
  };
  const allocate = kvCache.allocate.bind(kvCache);
  kvCache.allocate = (...args) => {
    const allocation = allocate(...args);
    if (allocation) initialLengths.set(allocation, allocation.length);
    return allocation;
  };
  return (runStep) => {
    const { steps } = outputs.totals;
    runStep();
    idleSteps = core.hasWork && outputs.totals.steps === steps ? idleSteps + 1 : 0;
    assert(idleSteps <= MAX_IDLE_STEPS, `the engine had work for ${idleSteps} steps without computing`);
    const hasSequences = scheduler.running.length + scheduler.waiting.size > 0;
    assert(
      core.hasWork || !hasSequences || scheduler.isAwaitingEvent,
      'the engine is stalled without a load or a hold',
    );
  };
}
