import { formatPercent } from '../../common/format.ts';
import { type BenchResults, computeSpeedup, getMeasurements, type Row } from '../bench/results.ts';
import { renderRatioChart, renderTimeChart, renderTtftChart } from './charts.ts';
import { Markup, markup } from './markup.ts';
import {
  buildDetailTable,
  buildSummaryTable,
  DETAIL_CAPTION,
  formatFaultsAndNotes,
  formatRowLabel,
  type Table,
} from './table.ts';

const STYLE = markup`
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 1100px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h2 { margin-top: 2.5rem; }
svg { display: block; min-width: 700px; max-width: 100%; margin: 1rem 0; }
div { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 0.35rem 0.6rem; border-bottom: 1px solid #8884; text-align: left; }
.numeric { text-align: right; white-space: nowrap; }`;

export function renderHtmlTable({ lines: [headings, ...lines], textColumnCount }: Table): Markup {
  const getCellClass = (column: number) => (column < textColumnCount ? 'text' : 'numeric');
  const head = headings!.map((text, column) => markup`<th class="${getCellClass(column)}">${text}</th>`);
  const body = lines.map(
    (line) =>
      markup`<tr>${line.map((text, column) => markup`<td class="${getCellClass(column)}">${text}</td>`)}</tr>\n`,
  );
  return markup`<div><table><thead><tr>${head}</tr></thead><tbody>\n${body}</tbody></table></div>`;
}

function buildRunTable(rows: readonly Row[]): Table {
  const lines = rows.map((row) => [
    formatRowLabel(row),
    row.startedAt,
    row.api ?? '-',
    row.runId,
    String(row.seed),
    String(row.server.roundsMs.length),
    formatPercent(Math.max(...getMeasurements(row).map((measurement) => measurement.clientCpuShare))),
  ]);
  return {
    lines: [['Workload', 'Started', 'API', 'Run id', 'Seed', 'Rounds', 'Client CPU'], ...lines],
    textColumnCount: 4,
  };
}

const renderList = (items: readonly string[]) =>
  markup`<ul>${[...new Set(items)].map((item) => markup`<li>${item}</li>`)}</ul>`;

/** A self-contained page, with no scripts or external resources. */
export function renderHtmlPage(title: string, body: Markup): string {
  return markup`<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>${title}</title>
<style>${STYLE}</style>
<h1>${title}</h1>
${body}
</html>`.source;
}

export function renderHtml({ rows }: BenchResults): string {
  const environment = [
    ...rows.flatMap(getMeasurements).map(({ name, model, url }) => `${name}: ${model} at ${url}`),
    ...rows.map((row) => `Measured from: ${row.clientMachine}`),
  ];
  const body = markup`${renderList([...environment, ...formatFaultsAndNotes(rows)])}
${renderHtmlTable(buildSummaryTable(rows))}
<div>
${rows.some(computeSpeedup) ? new Markup(renderRatioChart(rows)) : ''}
${renderTtftChart(rows)}
${renderTimeChart('Time to first token, p50 (lower is better)', rows, (measurement) => measurement.ttftMs?.p50)}
${renderTimeChart('Inter-token latency, p50 (lower is better)', rows, (measurement) => measurement.interTokenMs?.p50)}
</div>
<h2>Percentiles and throughput</h2>
<p>${DETAIL_CAPTION}</p>
${renderHtmlTable(buildDetailTable(rows))}
<h2>Runs</h2>
${renderHtmlTable(buildRunTable(rows))}`;
  return renderHtmlPage('Reprise benchmark', body);
}
