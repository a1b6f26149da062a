import pLimit from 'p-limit';
import type { Stage } from './stages.ts';

const CORES_PER_STAGE = 2;
/** A stage holds up to four CUDA contexts, each with a small model. */
const GPU_MIB_PER_STAGE = 10 * 1024;

/** The maximum number of concurrent untimed stages, and of workers per stage. `gpu` is the result of `describeGpu`. */
export function getConcurrency(coreCount: number, gpu = ''): number {
  const gpuMib = Number(/(\d+) MiB/.exec(gpu)?.[1] ?? Infinity);
  return Math.max(1, Math.floor(Math.min(coreCount / CORES_PER_STAGE, gpuMib / GPU_MIB_PER_STAGE)));
}

/** Runs the untimed stages concurrently, then the timed ones sequentially. `stages` must be in dependency order. */
export async function runStages(
  stages: readonly Stage[],
  concurrency: number,
  runStage: (stage: Stage) => Promise<void>,
): Promise<void> {
  // At least 2, so that writing the large checkpoint overlaps with other stages even on a small host.
  const limit = pLimit(Math.max(2, concurrency));
  const completions = new Map<string, Promise<void>>();
  for (const stage of stages.filter(({ isTimed }) => !isTimed)) {
    const predecessors = Promise.all([stage.dependsOn, stage.runsAfter].map((name) => name && completions.get(name)));
    const completion = predecessors.then(() => limit(runStage, stage));
    completions.set(stage.name, completion);
  }
  await Promise.all(completions.values());
  for (const stage of stages.filter(({ isTimed }) => isTimed)) await runStage(stage);
}
