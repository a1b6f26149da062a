import { formatMs, formatNumber, formatPercent, formatRatio, sanitizeForTerminal } from '../../common/format.ts';
import {
  type BenchResults,
  computeSpeedup,
  getMeasurements,
  METRIC_NAMES,
  type Measurement,
  type Percentiles,
  type Row,
} from '../bench/results.ts';
import { alignColumns } from './align-columns.ts';

/** `lines[0]` is the header. The first `textColumnCount` columns are left-aligned text, and the rest are numeric. */
export interface Table {
  readonly lines: readonly (readonly string[])[];
  readonly textColumnCount: number;
}

function formatCell<Value>(value: Value | undefined, format: (value: Value) => string): string {
  return value === undefined ? '-' : format(value);
}

const formatPercentiles = ({ p50, p90, p99 }: Percentiles) => [p50, p90, p99].map(formatNumber).join(' / ');

export function formatRowLabel({ workload, variant }: Pick<Row, 'workload' | 'variant'>): string {
  return variant ? `${workload} ${variant}` : workload;
}

export function buildSummaryTable(rows: readonly Row[]): Table {
  const hasBaseline = rows.some((row) => row.peer);
  const formatNames = (field: 'server' | 'peer') =>
    [...new Set(rows.flatMap((row) => row[field]?.name ?? []))].join(' or ');
  const headings = [
    'Workload',
    'Size',
    'Compared by',
    formatNames('server'),
    formatNames('peer'),
    'Speedup',
    'By round',
  ];
  const lines = rows.map((row) => [
    formatRowLabel(row),
    row.description,
    METRIC_NAMES[row.metric],
    formatMs(row.server.medianMs),
    formatCell(row.peer?.medianMs, formatMs),
    formatCell(computeSpeedup(row)?.ratio, formatRatio),
    formatCell(
      computeSpeedup(row),
      ({ minRatio, maxRatio }) => `${formatNumber(minRatio)} to ${formatNumber(maxRatio)}`,
    ),
  ]);
  return { lines: [headings, ...lines].map((line) => (hasBaseline ? line : line.slice(0, 4))), textColumnCount: 3 };
}

const DETAIL_COLUMNS: Record<string, (measurement: Measurement) => string> = {
  'TTFT ms': ({ ttftMs }) => formatCell(ttftMs, formatPercentiles),
  'Max TTFT ms': ({ maxTtftMs }) => formatCell(maxTtftMs, formatNumber),
  'Inter-token ms': ({ interTokenMs }) => formatCell(interTokenMs, formatPercentiles),
  'Latency ms': ({ latencyMs }) => formatPercentiles(latencyMs),
  'Req/s': ({ requestsPerSecond }) => formatNumber(requestsPerSecond),
  'Out tok/s': ({ outputTokensPerSecond }) => formatCell(outputTokensPerSecond, formatNumber),
  'Hit rate': ({ hitRate }) => formatCell(hitRate, formatPercent),
  Drafted: ({ draftedFraction }) => formatCell(draftedFraction, formatPercent),
  Changed: ({ changedResponses, requests }) => formatCell(changedResponses, (count) => `${count} of ${requests}`),
};

export const DETAIL_CAPTION = 'Times are p50 / p90 / p99 over the requests of all rounds.';

export function buildDetailTable(rows: readonly Row[]): Table {
  const lines = rows.flatMap((row) =>
    getMeasurements(row).map((measurement) => [
      formatRowLabel(row),
      measurement.name,
      ...Object.values(DETAIL_COLUMNS).map((format) => format(measurement)),
    ]),
  );
  return { lines: [['Workload', 'Server', ...Object.keys(DETAIL_COLUMNS)], ...lines], textColumnCount: 2 };
}

export function formatFaultsAndNotes(rows: readonly Row[]): string[] {
  return rows.flatMap((row) =>
    getMeasurements(row).flatMap(({ name, faults, notes }) => [
      ...faults.map((fault) => `Fault in ${formatRowLabel(row)} on ${name}: ${fault}`),
      ...notes.map((note) => `Note on ${formatRowLabel(row)} on ${name}: ${note}`),
    ]),
  );
}

export function renderTable({ rows }: BenchResults): string {
  const [summary, details] = [buildSummaryTable(rows), buildDetailTable(rows)].map((table) =>
    alignColumns(table.lines, table.textColumnCount),
  );
  return ['', summary, '', details, DETAIL_CAPTION, ...formatFaultsAndNotes(rows).map(sanitizeForTerminal)].join('\n');
}
