import { DeviceLostError } from '../../../src/runner/runner.ts';
import { createFakeRunner } from '../fake-runner.ts';

/** The engine handles any other error as a failed step. */
function checkContract(condition, message) {
  if (!condition) throw new DeviceLostError(`The engine violated the runner's contract: ${message}`);
}

function snapshotSequence({ tokens, pages, window, recurrent, ...rest }) {
  return {
    ...rest,
    tokens: tokens.slice(),
    pages: [...pages],
    window: window && { firstBlockIndex: window.firstBlockIndex, blocks: [...window.blocks] },
    recurrent: structuredClone(recurrent),
  };
}

function snapshotRequest({ tokens, masks, ...rest }) {
  return { ...rest, tokens: tokens.slice(), masks: masks?.map((mask) => mask.slice()) };
}

/**
 * `createFakeRunner` behind a device queue on a simulated clock, `clock.nowMs`. Calls only copy their input and enqueue it.
 * - `getStepMs(batch)` is the device's time for a step, and `getHostMs(method)` the host's time for a call;
 * - `onStep(batch)` is called on submission, and returns the method in which that step fails, if any: `submit`, `sample`,
 *   `collect` or `nextSubmit`. It and the step after it then corrupt every slot that they would write.
 * `calls` lists the calls of `submit` and `collect`, and `idleMs` is the device's idle time between steps.
 */
export function createAsynchronousRunner({ clock, getStepMs, getHostMs = () => 0.05, onStep, ...options }) {
  let isCorrupting = false;
  const device = createFakeRunner({
    ...options,
    isAsynchronous: true,
    onStep() {
      if (isCorrupting) throw new Error('corrupted step');
    },
  });
  const queue = [];
  /** Uncollected, oldest first. */
  const steps = [];
  let queueEndMs;
  let lastSamples;

  function runUntil(timeMs) {
    while (queue[0]?.endMs <= timeMs) queue.shift().run();
  }

  function spendHostTime(method) {
    clock.nowMs += getHostMs(method);
    runUntil(clock.nowMs);
  }

  function waitUntil(timeMs) {
    clock.nowMs = Math.max(clock.nowMs, timeMs);
    runUntil(clock.nowMs);
  }

  function throwIf(isFailing) {
    if (!isFailing) return;
    steps.length = 0;
    throw new Error('out of memory');
  }

  function runForward(step) {
    isCorrupting = step.isCorrupt;
    for (const { tokens, sampledInputs } of step.input.sequences) {
      if (!sampledInputs || step.isCorrupt) continue;
      const { firstSample, count } = sampledInputs;
      checkContract(firstSample + count <= lastSamples.length, `sampledInputs ends at ${firstSample + count}`);
      tokens.set(lastSamples.slice(firstSample, firstSample + count).map((token) => Math.max(0, token)));
    }
    try {
      device.submit(step.input);
    } catch (error) {
      if (!step.isCorrupt) throw new DeviceLostError('The fake model threw.', { cause: error });
    }
    isCorrupting = false;
    step.draftTokens = device.readDraftTokens();
  }

  /** A transfer is ordered after the submitted steps, and does not block the host. */
  function orderAfterSteps(methods) {
    const wrap =
      (method) =>
      (...args) => {
        runUntil(Infinity);
        return method(...args);
      };
    const entries = Object.entries(methods);
    return Object.fromEntries(
      entries.map(([name, value]) => [name, /^(read|write|save|load)/.test(name) ? wrap(value) : value]),
    );
  }

  function createHostPool(capacityBytes) {
    const hostPool = device.transfer.createHostPool(capacityBytes);
    return Object.assign(hostPool, orderAfterSteps(hostPool));
  }

  const { groups } = device.transfer;
  const runner = {
    limits: device.limits,
    memory: device.memory,
    transfer: { ...orderAfterSteps(device.transfer), groups: groups && orderAfterSteps(groups), createHostPool },
    calls: [],
    idleMs: 0,
    submit({ pageCopies, sequences }) {
      spendHostTime('submit');
      const previous = steps.at(-1);
      checkContract(steps.length < 2 && previous?.isSampled !== false, 'submit before sample or collect');
      checkContract(previous || !sequences.some(({ sampledInputs }) => sampledInputs), 'stale sampledInputs');
      checkContract(!previous?.input.sequences.some((sequence) => sequence.modelDraftLength), 'overlapped MTP drafts');
      runner.calls.push('submit');
      const input = { pageCopies: [...pageCopies], sequences: sequences.map(snapshotSequence) };
      const failingMethod = onStep?.(input);
      const startMs = Math.max(clock.nowMs, queueEndMs ?? 0);
      runner.idleMs += startMs - (queueEndMs ?? startMs);
      queueEndMs = startMs + getStepMs(input);
      const isCorrupt = Boolean(failingMethod || previous?.isCorrupt);
      const step = { input, failingMethod, isCorrupt, isSampled: false, endMs: queueEndMs };
      steps.push(step);
      queue.push({ endMs: step.endMs, pageCopies: input.pageCopies, run: () => runForward(step) });
      throwIf(failingMethod === 'submit' || previous?.failingMethod === 'nextSubmit');
    },
    isBusy() {
      spendHostTime('isBusy');
      return clock.nowMs < queueEndMs;
    },
    readDraftTokens() {
      const step = steps.at(-1);
      runUntil(step.endMs);
      throwIf(step.isCorrupt);
      return step.draftTokens;
    },
    sample(requests) {
      spendHostTime('sample');
      const [step] = steps;
      checkContract(steps.length === 1 && !step.isSampled, 'sample before submit or collect');
      throwIf(step.failingMethod === 'sample');
      step.isSampled = true;
      const snapshots = requests.map(snapshotRequest);
      const run = () => {
        if (step.isCorrupt) return;
        device.sample(snapshots);
        step.output = device.collect();
        lastSamples = step.output.tokens;
      };
      queue.push({ endMs: step.endMs, run });
    },
    collect() {
      checkContract(steps[0]?.isSampled, 'collect before sample');
      runner.calls.push('collect');
      const step = steps.shift();
      waitUntil(step.endMs);
      throwIf(step.isCorrupt);
      spendHostTime('collect');
      return step.output;
    },
    copyPages(pageCopies) {
      runUntil(Infinity);
      device.copyPages(pageCopies);
    },
    readToken: device.readToken,
    /** The copies that are submitted but not yet applied. */
    listQueuedCopies: () => queue.flatMap(({ pageCopies = [] }) => pageCopies),
    close() {},
  };
  return runner;
}
