/** `.ci/run --full` sets FULL_SWEEPS. Without it, slow sweeps run a subset, and `test.runIf(IS_FULL_SWEEP)` skips. */
export const IS_FULL_SWEEP = Boolean(process.env.FULL_SWEEPS);

export const selectSweep = (subset, full) => (IS_FULL_SWEEP ? full : subset);

/** Returns every `stride`th case, starting with the first, or all of them in a full sweep. */
export const sampleSweep = (cases, stride) => cases.filter((_, index) => IS_FULL_SWEEP || index % stride === 0);
