// Preloaded into a worker. Its engine thread blocks forever at step STALL_AT_STEP, so a longer request stays in flight.
import { CpuRunner } from '../../../src/runner/cpu/cpu-runner.ts';

const { run } = CpuRunner.prototype;
let stepCount = 0;

CpuRunner.prototype.run = function (...args) {
  if (++stepCount === Number(process.env.STALL_AT_STEP)) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);
  return run.apply(this, args);
};
