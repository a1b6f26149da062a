// Times every kernel of a step with CUPTI's activity API, which also sees the kernels inside a CUDA graph.
import { type CudaActivity, requireAddon } from '../../src/native/addon.ts';
import type { Runner } from '../../src/runner/runner.ts';
import type { KernelProfile, StageJob } from './job.ts';
import { FUSED } from './kernel-sets.ts';
import { createStepCases, TIMED_STEP_COUNT, timeStep } from './steps.ts';
import { withRunner } from './with-runner.ts';

const CUPTI_LIBRARY = 'libcupti.so.13';

/** Drops the return type, namespaces and parameters of a demangled name. */
function shortenKernelName(name: string): string {
  return name.replace(/^void |\(anonymous namespace\)::|\b\w+::/g, '').replace(/\(.*/, '');
}

/** Returns per-step averages, with the slowest kernel first. The grid distinguishes the shapes that one kernel runs. */
export function summarizeActivities(activities: readonly CudaActivity[], stepCount: number): KernelProfile[] {
  const groups = Map.groupBy(activities, ({ name, grid }) => shortenKernelName(name) + (grid ? ` [${grid}]` : ''));
  return Array.from(groups, ([name, launches]) => ({
    name,
    launchCount: launches.length / stepCount,
    microseconds: launches.reduce((sum, { nanoseconds }) => sum + nanoseconds, 0) / 1000 / stepCount,
  })).sort((a, b) => b.microseconds - a.microseconds);
}

function profileCases(job: StageJob, runner: Runner, batchInvariance: boolean): void {
  for (const [name, stepCase] of Object.entries(createStepCases(job.sizes))) {
    let activities: CudaActivity[] = [];
    const ms = timeStep(runner, stepCase, (measure) => {
      let medianMs = 0;
      activities = requireAddon().traceCuda(CUPTI_LIBRARY, () => {
        medianMs = measure();
      });
      return medianMs;
    });
    job.record({ profile: { name, batchInvariance, ms, kernels: summarizeActivities(activities, TIMED_STEP_COUNT) } });
  }
}

export async function profileSteps(job: StageJob): Promise<void> {
  if (job.device !== 'cuda') return job.record({ skipped: 'Requires --device cuda.' });
  try {
    // CUPTI must be attached before the graphs are instantiated.
    requireAddon().traceCuda(CUPTI_LIBRARY, () => {});
  } catch (error) {
    return job.record({ skipped: `Requires CUPTI: ${(error as Error).message}` });
  }
  for (const batchInvariance of [true, false]) {
    const options = { kvTokens: job.sizes.kvTokens, batchInvariance };
    await job.captureErrors(`batch invariance ${batchInvariance ? 'on' : 'off'}`, () =>
      withRunner(job, job.large, FUSED, options, (runner) => profileCases(job, runner, batchInvariance)),
    );
  }
}
