import { SingleBar } from 'cli-progress';
import { SetupError } from '../../common/errors.ts';
import { formatMs } from '../../common/format.ts';
import { alignColumns } from '../report/align-columns.ts';
import { renderRatioChart } from '../report/charts.ts';
import { createParentDirectories, writeReportFile } from '../report/files.ts';
import { renderHtml } from '../report/html.ts';
import { formatRowLabel, renderTable } from '../report/table.ts';
import { type BenchResults, computeSpeedup, getMeasurements, METRIC_NAMES, mergeResultFiles } from './results.ts';
import { type BenchOptions, type BenchProgress, runBench } from './run-bench.ts';
import { SUITES } from './suites.ts';
import { AGENT_SESSIONS_TITLE, selectWorkloads } from './workloads.ts';

interface BenchFlags extends Omit<BenchOptions, 'server' | 'baseline'> {
  readonly url: string;
  readonly name: string;
  readonly model?: string;
  readonly apiKey?: string;
  readonly peer?: string;
  readonly peerName: string;
  readonly peerModel?: string;
  readonly peerApiKey?: string;
  readonly timeout?: number;
  readonly list?: boolean;
  readonly merge?: readonly string[];
  readonly json?: string;
  readonly html?: string;
  readonly svg?: string;
}

export async function runBenchCommand(flags: BenchFlags): Promise<void> {
  if (flags.list) return printWorkloads();
  if (flags.svg && !flags.peer && !flags.merge)
    throw new SetupError('--svg plots the speedup over a baseline server: add --peer.');
  await createParentDirectories([flags.json, flags.html, flags.svg]);

  const results: BenchResults = flags.merge ? await mergeResultFiles(flags.merge) : { version: 1, rows: [] };
  try {
    if (!flags.merge) await runAndCollectRows(results, flags);
  } finally {
    if (results.rows.length > 0) await writeReports(results, flags);
  }
  if (results.rows.flatMap(getMeasurements).some(({ faults }) => faults.length > 0)) {
    throw new SetupError('Some rows are not valid: see the faults under the tables.');
  }
}

async function runAndCollectRows(results: BenchResults, flags: BenchFlags): Promise<void> {
  const bar = new SingleBar({ format: '{label} [{bar}] {value}/{total}', barsize: 20, fps: 2, clearOnComplete: true });
  try {
    await runBench({
      ...flags,
      server: { url: flags.url, name: flags.name, model: flags.model, apiKey: flags.apiKey },
      baseline: flags.peer
        ? { url: flags.peer, name: flags.peerName, model: flags.peerModel, apiKey: flags.peerApiKey }
        : undefined,
      timeoutMs: flags.timeout && Math.ceil(flags.timeout * 1000),
      onProgress: (progress) => showProgress(bar, progress),
      onRow: (row) => results.rows.push(row),
    });
  } finally {
    bar.stop();
  }
}

/** The bar is drawn only on a TTY. The line after each round is always printed. */
function showProgress(bar: SingleBar, progress: BenchProgress): void {
  const { info, server, round, roundCount } = progress;
  const label = `[${round}/${roundCount}] ${formatRowLabel(info)} on ${server}`;
  if (progress.phase === 'finished') {
    bar.stop();
    console.error(`${label}: ${formatMs(progress.metricMs)} ${METRIC_NAMES[info.metric]}`);
  } else if (progress.completedCount === 0) {
    bar.stop();
    bar.start(progress.totalCount, 0, { label: `${label}, ${progress.phase}` });
  } else {
    bar.update(progress.completedCount);
  }
}

async function writeReports(results: BenchResults, { json, html, svg }: BenchFlags): Promise<void> {
  console.log(renderTable(results));
  if (json) await writeReportFile(json, JSON.stringify(results, null, 2));
  if (html) await writeReportFile(html, renderHtml(results));
  if (svg) {
    if (results.rows.some(computeSpeedup)) await writeReportFile(svg, renderRatioChart(results.rows));
    else console.error(`Did not write ${svg}: no row has a speedup over a baseline.`);
  }
}

async function printWorkloads(): Promise<void> {
  const lines = [['Suite', 'Workload', 'Measures', 'Size']];
  for (const suite of Object.keys(SUITES) as (keyof typeof SUITES)[]) {
    for (const { info } of await selectWorkloads({ suite })) {
      lines.push([suite, info.workload, info.title, info.description]);
    }
  }
  lines.push(['', 'agent-sessions', AGENT_SESSIONS_TITLE, 'sessions with think time, twice --pool-tokens in all']);
  console.log(alignColumns(lines, 4));
}
