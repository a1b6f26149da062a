import { formatCount, formatMs, formatRatio } from '../../common/format.ts';
import { computeSpeedup, getMeasurements, type Measurement, type Row } from '../bench/results.ts';
import { type Markup, markup } from './markup.ts';

const WIDTH = 860;
const BARS_RIGHT = 790;
/** Mean glyph width in pixels of a description, in the widest common sans-serif font. */
const CHARACTER_WIDTH = 6.3;
/** Mid-tones have contrast on both white and black: an embedded SVG cannot detect the page's theme. */
export const TEXT_COLOR = '#767e89';
export const SERIES_COLORS = ['#2f81f7', '#d1720f'] as const;

export function renderSvg(title: string, height: number, body: readonly Markup[]): Markup {
  return markup`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${height}" width="${WIDTH}" role="img"
 font-family="system-ui, Helvetica, Arial, sans-serif" font-size="12" fill="${TEXT_COLOR}"><title>${title}</title>
<text y="18" font-size="16" font-weight="700">${title}</text>
${body}</svg>`;
}

export function renderGridLine(top: number, label: string): Markup {
  return markup`<path d="M64 ${top}H${WIDTH}" stroke="${TEXT_COLOR}" opacity="0.25"/>
<text x="56" y="${top + 4}" text-anchor="end">${label}</text>\n`;
}

function renderRowHeading(row: Row, top: number): Markup {
  return markup`<text y="${top + 14}" font-size="14" font-weight="700">${row.title}</text>
<text y="${top + 30}">${row.description}</text>\n`;
}

/** The x coordinate at which bars start, to the right of the longest description. */
function getBarsLeft(rows: readonly Row[]): number {
  return Math.min(600, 10 + CHARACTER_WIDTH * Math.max(40, ...rows.map((row) => row.description.length)));
}

function renderBar(left: number, top: number, height: number, fraction: number, color: string, label: string): Markup {
  const width = Math.max(1, fraction * (BARS_RIGHT - left));
  return markup`<rect x="${left}" y="${top}" width="${width}" height="${height}" rx="2" fill="${color}"/>
<text x="${left + width + 6}" y="${top + height / 2 + 4.5}" font-size="13" font-weight="700">${label}</text>\n`;
}

function renderLegend({ server, peer: baseline }: Row): Markup {
  const baselineKey = baseline ? markup` <tspan dx="12" fill="${SERIES_COLORS[1]}">■ ${baseline.name}</tspan>` : '';
  return markup`<text x="${WIDTH}" y="18" text-anchor="end" font-size="13"><tspan fill="${SERIES_COLORS[0]}">■ ${server.name}</tspan>${baselineKey}</text>\n`;
}

/** A standalone SVG with one bar per row that has a speedup. At least one row must have one. */
export function renderRatioChart(allRows: readonly Row[]): string {
  const rows = allRows.filter(computeSpeedup);
  const ratios = rows.map((row) => computeSpeedup(row)!.ratio);
  const maxRatio = Math.max(1, ...ratios);
  const getRowTop = (index: number) => 40 + index * 44;
  const bottom = getRowTop(rows.length);
  const left = getBarsLeft(rows);
  const parityX = left + (BARS_RIGHT - left) / maxRatio;
  const { server, peer: baseline } = rows[0]!;
  return renderSvg(`Speed of ${server.name} as a multiple of ${baseline!.name}`, bottom + 20, [
    ...rows.flatMap((row, index) => [
      renderRowHeading(row, getRowTop(index)),
      renderBar(
        left,
        getRowTop(index) + 5,
        24,
        ratios[index]! / maxRatio,
        SERIES_COLORS[ratios[index]! < 1 ? 1 : 0],
        formatRatio(ratios[index]!),
      ),
    ]),
    markup`<path d="M${parityX} 36V${bottom}" stroke="${TEXT_COLOR}" stroke-dasharray="3 3"/>
<text x="${parityX}" y="${bottom + 14}" text-anchor="middle">1x: as fast as ${baseline!.name}</text>`,
  ]).source;
}

/** All bars have one linear scale, so their lengths compare across rows. */
export function renderTimeChart(
  title: string,
  allRows: readonly Row[],
  getTimeMs: (measurement: Measurement) => number | undefined,
) {
  const rows = allRows.filter((row) => getTimeMs(row.server) !== undefined);
  if (rows.length === 0) return [];
  const maxMs = Math.max(...rows.flatMap(getMeasurements).map((measurement) => getTimeMs(measurement) ?? 0)) || 1;
  const left = getBarsLeft(rows);
  const bars = rows.flatMap((row, index) => {
    const top = 40 + index * 46;
    const rowBars = getMeasurements(row).flatMap((measurement, seriesIndex) => {
      const ms = getTimeMs(measurement);
      if (ms === undefined) return [];
      return renderBar(left, top + seriesIndex * 18, 15, ms / maxMs, SERIES_COLORS[seriesIndex]!, formatMs(ms));
    });
    return [renderRowHeading(row, top), ...rowBars];
  });
  return renderSvg(title, 40 + rows.length * 46, [renderLegend(rows[0]!), ...bars]);
}

/** Cold and warm TTFT against prefix length, on logarithmic axes. Empty if only one length was run. */
export function renderTtftChart(allRows: readonly Row[]) {
  const rows = allRows.filter((row) => row.workload === 'ttft' && row.ttftPoint);
  rows.sort((a, b) => a.ttftPoint!.prefixTokens - b.ttftPoint!.prefixTokens);
  const lengths = [...new Set(rows.map((row) => row.ttftPoint!.prefixTokens))];
  if (lengths.length < 2) return [];

  const exponents = rows
    .flatMap(getMeasurements)
    .map((measurement) => Math.log10(Math.max(measurement.medianMs, 0.001)));
  const minExponent = Math.floor(Math.min(...exponents));
  const maxExponent = Math.floor(Math.max(...exponents)) + 1;
  const toX = (tokens: number) =>
    100 + (690 * Math.log(tokens / lengths[0]!)) / Math.log(lengths.at(-1)! / lengths[0]!);
  const toY = (ms: number) => 310 - (260 * (Math.log10(ms) - minExponent)) / (maxExponent - minExponent);

  const grid = Array.from({ length: maxExponent - minExponent + 1 }, (_, step) => 10 ** (minExponent + step)).map(
    (ms) => renderGridLine(toY(ms), formatMs(ms)),
  );
  const ticks = lengths.map(
    (tokens) => markup`<text x="${toX(tokens)}" y="330" text-anchor="middle">${formatCount(tokens)} tokens</text>\n`,
  );
  const curves = SERIES_COLORS.flatMap((color, seriesIndex) =>
    [false, true].map((warm) => {
      const points = rows.flatMap((row) => {
        const ms = getMeasurements(row)[seriesIndex]?.medianMs;
        return ms && row.ttftPoint!.warm === warm ? [{ left: toX(row.ttftPoint!.prefixTokens), top: toY(ms), ms }] : [];
      });
      const dots = points.map(
        ({ left, top, ms }) =>
          markup`<circle cx="${left}" cy="${top}" r="4" fill="${color}"><title>${formatMs(ms)}</title></circle>`,
      );
      return markup`<polyline points="${points.map(({ left, top }) => markup`${left},${top} `)}" fill="none"
 stroke="${color}" stroke-width="2" stroke-dasharray="${warm ? 'none' : '6 4'}"/>${dots}\n`;
    }),
  );
  return renderSvg('TTFT by prefix length: cold (dashed) and warm (solid)', 340, [
    renderLegend(rows[0]!),
    ...grid,
    ...ticks,
    ...curves,
  ]);
}
