// Times single runner steps, without a server.
import { GREEDY_SAMPLING, type SamplingOptions } from '../../src/common/sampling-options.ts';
import type { ModelRunnerInput, Runner, SamplingRequest } from '../../src/runner/runner.ts';
import { createSeededTokens } from '../../src/tools/bench/index.ts';
import { createPageAllocator, runStep, scheduleSequence } from '../support/drive-runner.ts';
import { computeMedian } from '../support/timing.ts';
import type { StageJob } from './job.ts';
import { listKernelSets } from './kernel-sets.ts';
import { forkPageList } from './page-lists.ts';
import type { Sizes } from './sizes.ts';
import { withRunner } from './with-runner.ts';

/** A batch of `groupCount * groupSize` sequences. Those in one group share a prefix. */
export interface StepCase {
  readonly groupCount: number;
  readonly groupSize: number;
  readonly prefixTokens: number;
  /** Cached tokens per sequence after the shared prefix. */
  readonly suffixTokens: number;
  /** Tokens per sequence that the step computes. */
  readonly queryTokens: number;
  /** The default is greedy. */
  readonly sampling?: Partial<SamplingOptions>;
}

export const TIMED_STEP_COUNT = 9;
/** The cases that are timed for each weight format. */
export const FORMAT_STEP_NAMES = ['decode, one short stream', 'decode, many streams', 'cold prefill'] as const;

export function createStepCases(sizes: Sizes): Record<string, StepCase> {
  const { longPrefixTokens, prefillTokens, streams, streamTokens, shared } = sizes;
  const single = { groupCount: 1, groupSize: 1, prefixTokens: 0, queryTokens: 1 };
  const { groupSize, prefixTokens, outputTokens } = shared;
  return {
    'decode, one short stream': { ...single, suffixTokens: 128 },
    'decode, one long stream': { ...single, suffixTokens: longPrefixTokens },
    'decode, many streams': { ...single, groupCount: streams, suffixTokens: streamTokens },
    'decode, many streams, top-p': {
      ...single,
      groupCount: streams,
      suffixTokens: streamTokens,
      sampling: { temperature: 0.7, topP: 0.9 },
    },
    'verify 7 draft tokens, one short stream': { ...single, suffixTokens: 128, queryTokens: 8 },
    'decode, shared prefixes': {
      groupCount: groupSize,
      groupSize,
      prefixTokens,
      suffixTokens: outputTokens,
      queryTokens: 1,
    },
    '32 tokens after a long prefix': { ...single, suffixTokens: longPrefixTokens, queryTokens: 32 },
    'cold prefill': { ...single, suffixTokens: 0, queryTokens: prefillTokens },
    'prefill after a long prefix': {
      ...single,
      suffixTokens: longPrefixTokens - prefillTokens,
      queryTokens: prefillTokens,
    },
  };
}

/**
 * Fills the pages of `stepCase` with real KV, because arithmetic on zeros runs faster, and returns its batch. Only one
 * sequence is computed. The others get copies of its pages, which cost the same to read.
 */
function prepareBatch(runner: Runner, stepCase: StepCase): ModelRunnerInput {
  const { groupCount, groupSize, prefixTokens, suffixTokens, queryTokens } = stepCase;
  const { vocabularySize, pageSize, maxBatchTokens } = runner.limits;
  const allocatePages = createPageAllocator(runner);
  let seed = 0;
  const createSequence = (pages: readonly number[], position: number, tokenCount: number) => {
    const tokens = Int32Array.from(createSeededTokens(String(seed++), tokenCount, vocabularySize));
    return scheduleSequence(runner.limits, pages, tokens, position, 1);
  };
  const sharedTokens = prefixTokens - (prefixTokens % pageSize);
  const cachedTokens = sharedTokens + suffixTokens;
  const sourcePages = allocatePages(cachedTokens);
  for (let position = 0; position < cachedTokens; position += maxBatchTokens) {
    const chunk = createSequence(sourcePages, position, Math.min(maxBatchTokens, cachedTokens - position));
    runStep(runner, { pageCopies: [], sequences: [chunk] });
  }
  const lengths = { cachedTokens, totalTokens: cachedTokens + queryTokens };
  const sequences = Array.from({ length: groupCount }).flatMap(() => {
    const firstPages = forkPageList(runner, allocatePages, sourcePages, { ...lengths, sharedTokens: 0 });
    return Array.from({ length: groupSize }, (_, index) => {
      const pages =
        index === 0 ? firstPages : forkPageList(runner, allocatePages, firstPages, { ...lengths, sharedTokens });
      return createSequence(pages, cachedTokens, queryTokens);
    });
  });
  return { pageCopies: [], sequences };
}

function createSamplingRequests({ sequences }: ModelRunnerInput, { sampling }: StepCase): SamplingRequest[] {
  return sequences.map((sequence, row) => {
    const position = sequence.position + sequence.tokens.length;
    const limits = { promptLength: position, minTokens: 0, stopTokenIds: [] };
    const params = { ...GREEDY_SAMPLING, ...sampling, ...limits, choice: row };
    return { firstRow: row, rowCount: 1, tokens: new Int32Array(position), position, params };
  });
}

/** Returns the median step time in ms. `wrap` is called around the timed steps, to attach a profiler. */
export function timeStep(runner: Runner, stepCase: StepCase, wrap = (measure: () => number) => measure()): number {
  const batch = prepareBatch(runner, stepCase);
  const requests = createSamplingRequests(batch, stepCase);
  const timeOneStep = () => {
    const startMs = performance.now();
    runner.submit(batch);
    runner.sample(requests);
    runner.collect();
    return performance.now() - startMs;
  };
  timeOneStep();
  return wrap(() => computeMedian(Array.from({ length: TIMED_STEP_COUNT }, timeOneStep)));
}

export async function measureSteps(job: StageJob): Promise<void> {
  const { large, sizes, record, captureErrors } = job;
  for (const kernelSet of listKernelSets(large.directory)) {
    const timeCases = (runner: Runner) => {
      for (const [name, stepCase] of Object.entries(createStepCases(sizes))) {
        record({ step: { name, fusedKernels: kernelSet.fusedKernels, ms: timeStep(runner, stepCase) } });
      }
    };
    const options = { kvTokens: sizes.kvTokens };
    await captureErrors(kernelSet.name, () => withRunner(job, large, kernelSet, options, timeCases));
  }
}
