// A runner that does no computation, so that a benchmark measures only host overhead. Pass it as `runnerModule`.

import type { ModelRunnerInput, RunnerLimits } from '../../src/runner/runner.ts';
import type { LoadedRunner, RunnerDescription, RunnerOptions } from '../../src/runner/runner-options.ts';
import type { HostLogits } from '../../src/runner/sampling/host-logits.ts';
import { CPU_COST_MODEL } from '../../src/runner/step-cost.ts';
import { createSynchronousRunner } from '../../src/runner/synchronous-runner.ts';

/** The `runner` option of a server or engine that uses the null runner. It can override any limit. */
export type NullRunnerOptions = Partial<RunnerOptions & RunnerLimits>;

const CANDIDATE_COUNT = 64;

export const NULL_RUNNER_LIMITS: RunnerLimits = {
  vocabularySize: 49_152,
  maxModelLength: 8192,
  pageSize: 64,
  pageCount: 8192,
  canCopySlots: true,
  maxBatchTokens: 512,
  maxBatchSequences: 256,
  maxLogitsRows: 256,
  isAsynchronous: false,
  maxModelDraftLength: 0,
  costModel: CPU_COST_MODEL,
};

export const NULL_RUNNER_DESCRIPTION: RunnerDescription = {
  device: 'cpu',
  dtype: 'none',
  kernels: 'none',
  threads: 1,
  kvBytes: 0,
  notes: [],
};

const getLogit = (rank: number) => -0.5 * rank;
/** The sum of a geometric series, because logits decrease linearly with rank. */
const getSumExp = (temperature: number) => 1 / (1 - Math.exp(getLogit(1) / temperature));

export function loadRunner(overrides?: NullRunnerOptions): LoadedRunner {
  const { maxLogitsRows, vocabularySize } = NULL_RUNNER_LIMITS;
  const candidateLogits = Float32Array.from({ length: maxLogitsRows * CANDIDATE_COUNT }, (_, index) =>
    getLogit(index % CANDIDATE_COUNT),
  );
  const logits = new Float32Array(vocabularySize).map((_, token) => getLogit(token));
  // Each step returns a different window of these ids, so that outputs do not repeat.
  const randomIds = new Int32Array(64 * candidateLogits.length).map(() => Math.random() * vocabularySize);
  const sumExp = new Float32Array(maxLogitsRows).fill(getSumExp(1));
  const temperatureScaledSumExp = new Float32Array(maxLogitsRows);
  let offset = 0;

  function run({ sequences }: ModelRunnerInput): HostLogits {
    temperatureScaledSumExp.fill(getSumExp(sequences[0]!.temperature));
    offset = (offset + 7919) % (randomIds.length - candidateLogits.length);
    return {
      candidateCount: CANDIDATE_COUNT,
      candidateIds: randomIds.subarray(offset, offset + candidateLogits.length),
      candidateLogits,
      sumExp,
      temperatureScaledSumExp,
      readLogits: () => logits,
    };
  }

  return {
    runner: createSynchronousRunner({ limits: { ...NULL_RUNNER_LIMITS, ...overrides }, run, close() {} }),
    description: NULL_RUNNER_DESCRIPTION,
  };
}
