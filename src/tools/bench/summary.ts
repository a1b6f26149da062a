import { hash } from 'node:crypto';
import { formatCount } from '../../common/format.ts';
import { computeQuantile } from '../../common/quantile.ts';
import type { Measurement, Percentiles, Row } from './results.ts';
import type { RequestSample, RoundResult } from './rounds.ts';
import type { PromptWorkload, Workload } from './workloads.ts';

/** `values` must not be empty. */
export function computePercentiles(values: readonly number[]): Percentiles {
  const sorted = Float64Array.from(values).sort();
  return { p50: computeQuantile(sorted, 0.5), p90: computeQuantile(sorted, 0.9), p99: computeQuantile(sorted, 0.99) };
}

function sumBy<Item>(items: readonly Item[], getValue: (item: Item) => number): number {
  return items.reduce((total, item) => total + getValue(item), 0);
}

export function getRoundMetricMs(round: RoundResult, metric: Row['metric']): number {
  if (metric === 'total') return round.totalMs;
  return computePercentiles(metric === 'ttft' ? round.samples.map((sample) => sample.ttftMs) : round.latenciesMs).p50;
}

export function summarizeRounds(
  workload: Workload,
  rounds: readonly RoundResult[],
): Omit<Measurement, 'name' | 'url' | 'model'> {
  const roundsMs = rounds.map((round) => getRoundMetricMs(round, workload.info.metric));
  const latenciesMs = rounds.flatMap((round) => round.latenciesMs);
  const samples = rounds.flatMap((round) => round.samples);
  const totalMs = sumBy(rounds, (round) => round.totalMs);
  return {
    roundsMs,
    medianMs: computePercentiles(roundsMs).p50,
    requests: latenciesMs.length,
    requestsPerSecond: (latenciesMs.length * 1000) / totalMs,
    latencyMs: computePercentiles(latenciesMs),
    clientCpuShare: sumBy(rounds, (round) => round.clientCpuMs) / totalMs,
    ...(workload.kind === 'prompts'
      ? {
          ...computeTokenMetrics(samples, totalMs / 1000),
          ...summarizeOutputs(workload, rounds),
          ...validateRounds(workload, rounds),
        }
      : { faults: [], notes: [] }),
  };
}

const reportsCachedTokens = (sample: RequestSample) =>
  sample.cachedTokens !== undefined && Boolean(sample.promptTokens);

function computeTokenMetrics(samples: readonly RequestSample[], seconds: number) {
  const multiTokenSamples = samples.filter((sample) => sample.outputTokens > 1);
  const interTokenMs = multiTokenSamples.map(
    (sample) => (sample.latencyMs - sample.ttftMs) / (sample.outputTokens - 1),
  );
  const promptTokens = sumBy(samples, (sample) => sample.promptTokens ?? 0);
  return {
    ttftMs: computePercentiles(samples.map((sample) => sample.ttftMs)),
    maxTtftMs: samples.reduce((maxTtftMs, sample) => Math.max(maxTtftMs, sample.ttftMs), 0),
    ...(multiTokenSamples.length > 0 && {
      interTokenMs: computePercentiles(interTokenMs),
      longestGapMs: multiTokenSamples.reduce((maxGapMs, sample) => Math.max(maxGapMs, sample.maxGapMs), 0),
    }),
    outputTokensPerSecond: sumBy(samples, (sample) => sample.outputTokens) / seconds,
    ...(promptTokens > 0 && { promptTokensPerSecond: promptTokens / seconds }),
    // Some servers omit `cached_tokens` when it is 0.
    ...(samples.some(reportsCachedTokens) && {
      hitRate: sumBy(samples, (sample) => sample.cachedTokens ?? 0) / promptTokens,
    }),
  };
}

function countChangedResponses({ samples, warmUpSamples = [] }: RoundResult): number {
  const firstTexts = new Map(warmUpSamples.map(({ key, text }) => [key, text]));
  return samples.filter(({ key, text }) => text !== firstTexts.get(key)).length;
}

function summarizeOutputs({ isRepeated, samplingFields }: PromptWorkload, rounds: readonly RoundResult[]) {
  const samples = rounds.flatMap((round) => round.samples);
  const outputTokens = sumBy(samples, (sample) => sample.outputTokens);
  return {
    ...(outputTokens > 0 &&
      rounds.every((round) => round.acceptedDraftCount !== undefined) && {
        draftedFraction: sumBy(rounds, (round) => round.acceptedDraftCount!) / outputTokens,
      }),
    ...(isRepeated && { changedResponses: sumBy(rounds, countChangedResponses) }),
    // Sorted, because responses finish in any order.
    ...(!samplingFields && {
      outputHash: hash('sha256', String(samples.map(({ key, text }) => hash('sha256', key + text)).sort())).slice(
        0,
        16,
      ),
    }),
  };
}

/** Checks that the server did the work that the row describes. */
function validateRounds(
  workload: PromptWorkload,
  rounds: readonly RoundResult[],
): Pick<Measurement, 'faults' | 'notes'> {
  const samples = rounds.flatMap((round) => round.samples);
  const formatSampleCount = (subset: readonly RequestSample[]) =>
    `${formatCount(subset.length)} of ${formatCount(samples.length)}`;
  const faults: string[] = [];
  const notes: string[] = [];

  const wrongLengthSamples = samples.filter((sample) => sample.outputTokens !== sample.requestedTokens);
  if (wrongLengthSamples[0]) {
    faults.push(
      `${formatSampleCount(wrongLengthSamples)} responses had the wrong length ` +
        `(expected ${wrongLengthSamples[0].requestedTokens} tokens, got ${wrongLengthSamples[0].outputTokens}). ` +
        'The server must support ignore_eos and have a sufficient context length.',
    );
  }
  const nonJsonSamples = workload.samplingFields?.response_format
    ? samples.filter(({ text }) => /^\s*[^\s{]/.test(text))
    : [];
  if (nonJsonSamples.length > 0)
    faults.push(
      `${formatSampleCount(nonJsonSamples)} responses were not JSON. The server must support response_format.`,
    );
  if (samples.some((sample) => sample.promptTokens === undefined)) {
    notes.push('The server reports no usage, so output lengths are chunk counts.');
  } else {
    // The margins allow for a chance match, a word that is not one token, and caches that store only full blocks.
    const countComputedTokens = (round: RoundResult) =>
      sumBy(round.samples, (sample) => sample.promptTokens! - (sample.cachedTokens ?? 0));
    if (rounds.some((round) => countComputedTokens(round) < workload.uncachedTokens / 2)) {
      faults.push(
        'The server computed under half of the new prompt tokens: the prompts were already cached or were truncated.',
      );
    }
    const cacheMisses = samples.filter(
      (sample) => reportsCachedTokens(sample) && sample.cachedTokens! < workload.warmedTokens * 0.75,
    );
    if (cacheMisses.length > 0)
      notes.push(`${formatSampleCount(cacheMisses)} requests missed the prefix that the warm-up had sent.`);
  }
  return { faults, notes };
}
