// An asynchronous runner that computes nothing, and whose steps take as long as a GPU's. Pass it as `runnerModule`.

import type { PageTransfer } from '../../src/common/page-layout.ts';
import { MaskCache } from '../../src/runner/gpu/sampling/mask-cache.ts';
import type { Runner, RunnerLimits, SamplingRequest } from '../../src/runner/runner.ts';
import type { LoadedRunner } from '../../src/runner/runner-options.ts';
import { createNullHostPool } from '../../src/tools/simulate/simulated-tiers.ts';
import { NULL_RUNNER_DESCRIPTION, NULL_RUNNER_LIMITS, type NullRunnerOptions } from './null-runner.ts';

export interface NullDeviceOptions extends NullRunnerOptions {
  readonly directory: string;
  readonly forwardPassMs: number;
  /** The tokens that a request generates, by its seed. A token that its grammar forbids fails the request. */
  readonly outputsBySeed: readonly Int32Array[];
}

/** The shape of a GPU's cost: memory-bound up to about a hundred tokens, and compute-bound after that. */
const DEVICE_COST_MODEL = {
  points: [
    { tokenCount: 1, cost: 1 },
    { tokenCount: 128, cost: 1.2 },
    { tokenCount: 512, cost: 3 },
  ],
  minAcceptanceProbability: 0.1,
};

export function loadRunner({ forwardPassMs, outputsBySeed, ...overrides }: NullDeviceOptions): LoadedRunner {
  const limits: RunnerLimits = {
    ...NULL_RUNNER_LIMITS,
    isAsynchronous: true,
    costModel: DEVICE_COST_MODEL,
    ...overrides,
  };
  const maskCache = new MaskCache(limits.vocabularySize, limits.maxLogitsRows, (bytes) => new ArrayBuffer(bytes));
  const samples = new Int32Array(limits.maxLogitsRows);
  const sleepCell = new Int32Array(new SharedArrayBuffer(4));
  let [forwardEndMs, samplingEndMs, sampleCount] = [0, 0, 0];

  function addSamples(request: SamplingRequest): void {
    const { rowCount, position, params, masks } = request;
    for (let row = 0; row < rowCount; row++) {
      if (masks) maskCache.acquireMask(request, row);
      samples[sampleCount++] = outputsBySeed[params!.seed]![position + row - params!.promptLength]!;
    }
  }

  const throwUnsupported = () => {
    throw new Error('The null device runner has no logits.');
  };
  const runner: Runner = {
    limits,
    // Without a disk or remote tier, the engine calls only this method.
    transfer: { createHostPool: createNullHostPool } as PageTransfer,
    submit() {
      forwardEndMs = Math.max(forwardEndMs, performance.now()) + forwardPassMs;
    },
    isBusy: () => performance.now() < forwardEndMs,
    sample(requests) {
      sampleCount = 0;
      maskCache.startBatch();
      for (const request of requests) addSamples(request);
      samplingEndMs = forwardEndMs;
    },
    collect() {
      const remainingMs = samplingEndMs - performance.now();
      if (remainingMs > 0) Atomics.wait(sleepCell, 0, 0, remainingMs);
      return { tokens: samples.subarray(0, sampleCount), getLogprobs: throwUnsupported };
    },
    copyPages() {},
    readLogits: throwUnsupported,
    close() {},
  };
  // As on a GPU, the host tier is on by default. A null page has one byte.
  const hostCache = { capacityBytes: overrides.hostCacheBytes ?? limits.pageCount };
  return { runner, description: NULL_RUNNER_DESCRIPTION, hostCache };
}
