import { formatBytes, formatCount, formatPercent, pluralize, sanitizeForTerminal } from '../../common/format.ts';
import { alignColumns } from '../report/align-columns.ts';
import { renderHtmlPage, renderHtmlTable } from '../report/html.ts';
import { markup } from '../report/markup.ts';
import { getPolicyCurves, renderHitRateChart } from './chart.ts';
import { SIMULATED_TIER_NAMES } from './replay.ts';
import type { Simulation, SizeResult } from './simulation.ts';

const BAR_COLUMNS = 40;

interface Column {
  readonly title: string;
  formatCell(size: SizeResult): string;
  /** The cell in the line of the unbounded pool. */
  readonly unboundedCell?: string;
}

function listColumns(simulation: Simulation): Column[] {
  const { model, sizes, unboundedHitRate } = simulation;
  const tiers = SIMULATED_TIER_NAMES.filter((name) => sizes[0]!.tiers?.[name]).map((name) => ({
    name,
    title: name[0]!.toUpperCase() + name.slice(1),
    getResult: (size: SizeResult) => size.tiers![name]!,
  }));
  const listMemoryColumns = (getBytes: (size: SizeResult) => number | undefined): Column[] =>
    model === undefined ? [] : [{ title: 'Memory', formatCell: (size) => formatBytes(getBytes(size)!) }];
  return [
    { title: 'KV tokens', formatCell: (size) => formatCount(size.kvTokens), unboundedCell: 'unbounded' },
    ...listMemoryColumns((size) => size.kvBytes),
    ...tiers.flatMap(({ title, getResult }): Column[] => [
      { title: `${title} tokens`, formatCell: (size) => formatCount(getResult(size).tokens) },
      ...listMemoryColumns((size) => getResult(size).bytes).map((column) => ({ ...column, title: `${title} size` })),
    ]),
    ...getPolicyCurves(simulation).map(({ name, getHitRate }) => ({
      title: `Hit rate, ${name}`,
      formatCell: (size: SizeResult) => formatPercent(getHitRate(size)),
      unboundedCell: formatPercent(unboundedHitRate),
    })),
    ...(tiers.length > 0
      ? [{ title: 'From pool', formatCell: (size: SizeResult) => formatPercent(size.poolHitRate!) }]
      : []),
    ...tiers.flatMap(({ name, getResult }): Column[] => [
      { title: `From ${name}`, formatCell: (size) => formatPercent(getResult(size).hitRate) },
      { title: 'Tokens loaded', formatCell: (size) => formatCount(getResult(size).loadedTokens) },
    ]),
  ];
}

function buildTableLines(simulation: Simulation): string[][] {
  const columns = listColumns(simulation);
  return [
    columns.map(({ title }) => title),
    ...simulation.sizes.map((size) => columns.map((column) => column.formatCell(size))),
    columns.map(({ unboundedCell = '' }) => unboundedCell),
  ];
}

function formatSummary(trace: string, { requests, promptTokens, model, cacheGroups }: Simulation): string {
  const modelText = model === undefined ? '' : `, on ${model} (${cacheGroups ?? 'full attention'})`;
  return `${trace}: ${pluralize(requests, 'request')}, ${pluralize(promptTokens, 'prompt token')}${modelText}`;
}

function formatNotes({ sizes }: Simulation): string[] {
  return sizes
    .filter((size, index) => size.oversizedRequests > 0 && size.kvTokens !== sizes[index - 1]?.kvTokens)
    .map(
      ({ kvTokens, oversizedRequests }) =>
        `A pool of ${formatCount(kvTokens)} tokens is too small for ${pluralize(oversizedRequests, 'prompt')}. ` +
        'A server would reject them; the simulation truncates them.',
    );
}

/** A text table. With several sizes and no tiers, each line has a bar scaled to `unboundedHitRate`. */
export function renderSimulationText(trace: string, simulation: Simulation): string {
  const { sizes, unboundedHitRate } = simulation;
  const rates = [0, ...sizes.map((size) => size.hitRate), unboundedHitRate];
  const renderBar = (rate: number) =>
    '█'.repeat(
      sizes.length > 1 && !sizes[0]!.tiers && rate > 0 ? Math.ceil((BAR_COLUMNS * rate) / unboundedHitRate) : 0,
    );
  const lines = alignColumns(buildTableLines(simulation), 0).split('\n');
  const table = lines.map((line, index) => `${line}  ${renderBar(rates[index]!)}`.trimEnd());
  return [sanitizeForTerminal(formatSummary(trace, simulation)), '', ...table, ...formatNotes(simulation)].join('\n');
}

export function renderSimulationPage(trace: string, simulation: Simulation): string {
  const body = markup`<p>${formatSummary(trace, simulation)}</p>
<div>${renderHitRateChart(simulation)}</div>
${renderHtmlTable({ lines: buildTableLines(simulation), textColumnCount: 0 })}
${formatNotes(simulation).map((note) => markup`<p>${note}</p>`)}`;
  return renderHtmlPage('Reprise cache simulation', body);
}
