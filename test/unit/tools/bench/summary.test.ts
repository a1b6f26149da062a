import { expect, it } from 'vitest';
import { createPoissonArrivalsMs } from '../../../../src/tools/bench/seeded-random.ts';
import { computePercentiles, summarizeRounds } from '../../../../src/tools/bench/summary.ts';

it('interpolates percentiles in numeric order', () => {
  expect(computePercentiles(Array.from({ length: 101 }, (_, index) => 100 - index))).toEqual({
    p50: 50,
    p90: 90,
    p99: 99,
  });
  expect(computePercentiles([100, 20]).p50).toBe(60);
  expect(computePercentiles([7])).toEqual({ p50: 7, p90: 7, p99: 7 });
});

it('spaces Poisson arrivals exponentially', () => {
  const arrivalsMs = createPoissonArrivalsMs('key', 20_000, 4);
  const gapsMs = arrivalsMs.slice(1).map((arrivalMs, index) => arrivalMs - arrivalsMs[index]);
  expect(arrivalsMs.at(-1) / gapsMs.length / 250).toBeCloseTo(1, 1);
  expect(gapsMs.filter((gapMs) => gapMs > 250).length / gapsMs.length).toBeCloseTo(Math.exp(-1), 1);
});

it('aggregates the metrics of a row over its rounds', () => {
  const sample = {
    key: 'a',
    text: 'b',
    ttftMs: 100,
    latencyMs: 300,
    maxGapMs: 45,
    outputTokens: 11,
    requestedTokens: 11,
  };
  const createRound = (totalMs, cachedTokens) => ({
    totalMs,
    clientCpuMs: 10,
    latenciesMs: [300],
    samples: [{ ...sample, promptTokens: 200, cachedTokens }],
  });
  const workload = { kind: 'prompts', info: { metric: 'total' }, uncachedTokens: 50, warmedTokens: 0 };
  expect(summarizeRounds(workload, [createRound(300, 0), createRound(2300, 150), createRound(400, 150)])).toMatchObject(
    {
      medianMs: 400,
      requestsPerSecond: 1,
      outputTokensPerSecond: 11,
      promptTokensPerSecond: 200,
      ttftMs: { p50: 100 },
      interTokenMs: { p50: 20 },
      longestGapMs: 45,
      hitRate: 0.5,
      clientCpuShare: 0.01,
      faults: [],
    },
  );
});
