import { readFile } from 'node:fs/promises';
import Type, { type Static } from 'typebox';
import Value from 'typebox/value';
import { SetupError } from '../../common/errors.ts';

// These schemas are the format of `reprise bench --json`, so field names are fixed. `peer` is the baseline server.

const Percentiles = Type.Object({ p50: Type.Number(), p90: Type.Number(), p99: Type.Number() });

/** One workload on one server, over all its rounds. */
const Measurement = Type.Object({
  name: Type.String(),
  url: Type.String(),
  model: Type.String(),
  /** The row's metric in each round, and the median of those. */
  roundsMs: Type.Array(Type.Number(), { minItems: 1 }),
  medianMs: Type.Number(),
  requests: Type.Number(),
  requestsPerSecond: Type.Number(),
  latencyMs: Percentiles,
  ttftMs: Type.Optional(Percentiles),
  maxTtftMs: Type.Optional(Type.Number()),
  /** Percentiles of each response's mean inter-token latency. */
  interTokenMs: Type.Optional(Percentiles),
  longestGapMs: Type.Optional(Type.Number()),
  outputTokensPerSecond: Type.Optional(Type.Number()),
  promptTokensPerSecond: Type.Optional(Type.Number()),
  /** Cached tokens divided by prompt tokens. Absent if the server does not report cached tokens. */
  hitRate: Type.Optional(Type.Number()),
  /** The fraction of output tokens that were accepted draft tokens. Absent if the server does not report them. */
  draftedFraction: Type.Optional(Type.Number()),
  /** In a workload that repeats its requests, the responses that differed the second time. */
  changedResponses: Type.Optional(Type.Number()),
  /** A hash of all responses of a greedy workload, for comparing runs with the same prompts. */
  outputHash: Type.Optional(Type.String()),
  /** The fraction of one CPU core that the load generator used. */
  clientCpuShare: Type.Number(),
  /** Validation errors that make the timings incomparable. */
  faults: Type.Array(Type.String()),
  notes: Type.Array(Type.String()),
});

/** Rows are self-contained, so that rows from different runs can be merged into one report. */
const Row = Type.Object({
  workload: Type.String(),
  /** Distinguishes the rows of one workload, as in "warm 4096". */
  variant: Type.Optional(Type.String()),
  title: Type.String(),
  description: Type.String(),
  metric: Type.Enum(['total', 'ttft', 'latency']),
  ttftPoint: Type.Optional(Type.Object({ prefixTokens: Type.Number({ minimum: 1 }), warm: Type.Boolean() })),
  api: Type.Optional(Type.String()),
  seed: Type.Number(),
  runId: Type.String(),
  startedAt: Type.String(),
  clientMachine: Type.String(),
  server: Measurement,
  peer: Type.Optional(Measurement),
});

const BenchResults = Type.Object({ version: Type.Literal(1), rows: Type.Array(Row, { minItems: 1 }) });

export type Percentiles = Static<typeof Percentiles>;
export type Measurement = Static<typeof Measurement>;
export type Row = Static<typeof Row>;
export type BenchResults = Static<typeof BenchResults>;

export const METRIC_NAMES = { total: 'total time', ttft: 'median TTFT', latency: 'median latency' } as const;

export const getMeasurements = ({ server, peer: baseline }: Row): Measurement[] =>
  baseline ? [server, baseline] : [server];

/** Baseline time divided by server time, with its per-round range. Undefined without a baseline or after a fault. */
export function computeSpeedup({
  server,
  peer: baseline,
}: Row): { ratio: number; minRatio: number; maxRatio: number } | undefined {
  if (!baseline || server.faults.length + baseline.faults.length > 0) return undefined;
  const ratios = baseline.roundsMs.map((baselineMs, round) => baselineMs / server.roundsMs[round]!);
  return { ratio: baseline.medianMs / server.medianMs, minRatio: Math.min(...ratios), maxRatio: Math.max(...ratios) };
}

/** Concatenates the rows of earlier runs, in the order given. */
export async function mergeResultFiles(paths: readonly string[]): Promise<BenchResults> {
  const rows = await Promise.all(paths.map(readRows));
  return { version: 1, rows: rows.flat() };
}

async function readRows(path: string): Promise<Row[]> {
  try {
    const results: unknown = JSON.parse(new TextDecoder().decode(await readFile(path)));
    if (Value.Check(BenchResults, results)) return results.rows;
    const [firstError] = Value.Errors(BenchResults, results);
    throw new Error(`${firstError?.instancePath || 'the root value'} ${firstError?.message}`);
  } catch (error) {
    throw new SetupError(`Cannot read ${path} as the output of reprise bench --json: ${(error as Error).message}`);
  }
}
