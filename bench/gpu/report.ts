// Builds report.json. Its field names and verdict values are fixed.
import { availableParallelism, cpus } from 'node:os';
import { computeSpeedup } from '../../src/tools/bench/results.ts';
import type { LogitsComparison, StageRecord, StageResult, ValidationSettings, WorkloadResult } from './job.ts';

export type ValidationReport = ReturnType<typeof buildReport>;

/** The maximum KL divergence of any row, in nats. On these models, transformers' bf16 is up to 0.0006 from its f32. */
export const KL_BOUND = 0.003;

function collectField<Key extends keyof StageRecord>(records: readonly StageRecord[], key: Key) {
  return records.map((record) => record[key]).filter((value) => value !== undefined);
}

function formatHeadline({ device, gpu, isSmokeTest }: ValidationSettings): string {
  if (device === 'cpu') return 'Not a GPU run: Reprise ran on the CPU. No result here describes a GPU.';
  if (!gpu) return 'Not a GPU run: nvidia-smi found no GPU. No result here describes one.';
  if (isSmokeTest) return `A smoke test with tiny shapes on ${gpu}. Its timings are not meaningful.`;
  return `Measured on ${gpu}.`;
}

function getKlVerdict({ worstKl, percentileKl = worstKl }: LogitsComparison) {
  return worstKl !== null && percentileKl !== null && percentileKl <= KL_BOUND ? 'met' : 'missed';
}

/** Compares each server's result with the default server's on the same checkpoint. */
function buildSpeedRows(results: readonly WorkloadResult[]) {
  const groups = Map.groupBy(results, ({ size, row }) => `${size} ${row.workload}`);
  return [...groups.values()].flatMap((group) =>
    group.map(({ row, ...result }) => {
      const reference = group.find(
        (other) => other.row !== row && other.row.server.name === `speed-${result.size}`,
      )?.row;
      const { name, medianMs, outputTokensPerSecond, draftedFraction, changedResponses, outputHash } = row.server;
      return {
        ...result,
        workload: row.workload,
        server: name,
        ttftMs: row.metric === 'ttft' ? medianMs : undefined,
        tokensPerSecond: row.metric === 'ttft' ? undefined : outputTokensPerSecond,
        defaultSpeedup: reference && computeSpeedup({ ...reference, peer: row.server })?.ratio,
        hasDefaultOutput: reference && outputHash ? outputHash === reference.server.outputHash : undefined,
        draftedFraction,
        changedResponses,
      };
    }),
  );
}

/** With batch invariance, neither the cache nor speculation may change a response. */
function isOutputStable({ server, changedResponses, hasDefaultOutput }: ReturnType<typeof buildSpeedRows>[number]) {
  const isInvariantServer = ['speed-small', 'speed-large', 'no-speculation'].includes(server);
  return !isInvariantServer || (!changedResponses && hasDefaultOutput !== false);
}

/** A roofline is the longer of two times: the bytes at a copy's bandwidth, and the FLOPs at `matrix-peak`'s rate. */
function buildKernelRows(records: readonly StageRecord[]) {
  const [bytesPerSecond = Number.NaN] = collectField(records, 'copyBytesPerSecond');
  const [teraflops = Infinity] = collectField(records, 'peakTeraflops');
  return collectField(records, 'kernel').map((timing) => ({
    ...timing,
    rooflineMicroseconds: Math.max((1e6 * timing.bytes) / bytesPerSecond, (timing.flops ?? 0) / teraflops / 1e6),
  }));
}

/** `passed` is true if every stage finished or was skipped, no KL exceeds `KL_BOUND`, and no response changed. */
export function buildReport(settings: ValidationSettings & { startedAt: string }, results: readonly StageResult[]) {
  const { device, gpu, sizes, startedAt, modelDirectory, timedKernels, runId } = settings;
  // Without a GPU, `--device cuda` can only have run on stub libraries, which compute nothing.
  const hasRealLogits = device === 'cpu' || Boolean(gpu);
  const comparisons = results.flatMap(({ name, records }) =>
    collectField(records, 'comparison').map((comparison) => ({
      stage: name,
      ...comparison,
      verdict: hasRealLogits ? getKlVerdict(comparison) : 'not judged',
    })),
  );
  const allRecords = results.flatMap((result) => result.records);
  const stages = results.map(({ records, ...stage }) => ({
    ...stage,
    notes: (['note', 'skipped', 'error'] as const).flatMap((key) => collectField(records, key)),
  }));
  const workloads = collectField(allRecords, 'workload');
  const speed = buildSpeedRows(workloads);
  return {
    headline: formatHeadline(settings),
    gpuRun: Boolean(gpu),
    passed:
      stages.every(({ status }) => status === 'finished' || status === 'skipped') &&
      comparisons.every(({ verdict }) => verdict !== 'missed') &&
      (!settings.isBatchInvariant || speed.every(isOutputStable)),
    startedAt,
    host: `${cpus()[0]?.model.trim()}, ${availableParallelism()} cores`,
    libraryPath: process.env.LD_LIBRARY_PATH,
    modelDirectory,
    timedDirectory: settings.hasTimedModel ? settings.large.directory : undefined,
    timedKernels,
    runId,
    sizes,
    comparisons,
    speed,
    peakTeraflops: collectField(allRecords, 'peakTeraflops')[0],
    profiles: collectField(allRecords, 'profile'),
    steps: collectField(allRecords, 'step'),
    attention: collectField(allRecords, 'attention'),
    formats: collectField(allRecords, 'format'),
    kernels: buildKernelRows(allRecords),
    stages,
    rows: workloads.map(({ row }) => row),
  };
}
