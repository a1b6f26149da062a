import { formatPercent } from '../../common/format.ts';
import { renderGridLine, renderSvg, SERIES_COLORS, TEXT_COLOR } from '../report/charts.ts';
import { type Markup, markup } from '../report/markup.ts';
import { SIMULATED_TIER_NAMES } from './replay.ts';
import type { Simulation, SizeResult } from './simulation.ts';

const TICK_WIDTH = 48;
const CURVE_COLORS = [...SERIES_COLORS, '#2da44e', '#a371f7', '#e5534b', '#1b9aaa'];
const compactFormat = new Intl.NumberFormat('en-US', { notation: 'compact', maximumSignificantDigits: 3 });

const DIMENSIONS = [
  { name: 'pool', getTokens: (size: SizeResult) => size.kvTokens },
  ...SIMULATED_TIER_NAMES.map((name) => ({ name, getTokens: (size: SizeResult) => size.tiers?.[name]?.tokens ?? 0 })),
];

interface Curve {
  readonly name: string;
  readonly sizes: readonly SizeResult[];
  getHitRate(size: SizeResult): number;
}

/** The chosen policy, and LRU if that is another. */
export function getPolicyCurves({ eviction, sizes }: Simulation): Curve[] {
  const lru = { name: 'lru', sizes, getHitRate: (size: SizeResult) => size.lruHitRate };
  return eviction === 'lru' ? [lru] : [{ name: eviction, sizes, getHitRate: (size) => size.hitRate }, lru];
}

/** The x axis is the first size that varies. If others vary too, each of their combinations is a curve. */
function selectCurves(simulation: Simulation) {
  const { sizes } = simulation;
  const [axis = DIMENSIONS[0]!, ...others] = DIMENSIONS.filter(
    ({ getTokens }) => new Set(sizes.map(getTokens)).size > 1,
  );
  const formatName = (size: SizeResult) =>
    others.map(({ name, getTokens }) => `${name} ${compactFormat.format(getTokens(size))}`).join(', ');
  const getHitRate = (size: SizeResult) => size.hitRate;
  const curves: Curve[] =
    others.length > 0
      ? Array.from(Map.groupBy(sizes, formatName), ([name, group]) => ({ name, sizes: group, getHitRate }))
      : getPolicyCurves(simulation);
  return { axis, curves };
}

/** Hit rate against size, with a logarithmic x axis. A tier that is off is drawn at half of its smallest size. */
export function renderHitRateChart(simulation: Simulation): Markup {
  const { unboundedHitRate } = simulation;
  const { axis, curves } = selectCurves(simulation);
  const tickTokens = curves[0]!.sizes.map(axis.getTokens);
  const minTokens = tickTokens[0] || tickTokens[1]! / 2;
  const logRange = Math.log(tickTokens.at(-1)! / minTokens);
  const step = [0.01, 0.02, 0.05, 0.1].find((rate) => 6 * rate >= unboundedHitRate) ?? 0.2;
  const stepCount = Math.max(1, Math.ceil(unboundedHitRate / step));
  const toX = (tokens: number) => 100 + 690 * (logRange ? Math.log((tokens || minTokens) / minTokens) / logRange : 0.5);
  const toY = (rate: number) => 310 - (260 * rate) / (step * stepCount);

  const grid = Array.from({ length: stepCount + 1 }, (_, line) =>
    renderGridLine(toY(line * step), formatPercent(line * step)),
  );
  let lastTickX = 0;
  const ticks = tickTokens.flatMap((tokens) => {
    if (toX(tokens) - lastTickX < TICK_WIDTH) return [];
    lastTickX = toX(tokens);
    return markup`<text x="${lastTickX}" y="330" text-anchor="middle">${compactFormat.format(tokens)}</text>\n`;
  });
  const legendColumnCount = 4;
  const lines = curves.map(({ name, sizes, getHitRate }, index) => {
    const color = CURVE_COLORS[index % CURVE_COLORS.length]!;
    const points = sizes.map((size) => ({ x: toX(axis.getTokens(size)), rate: getHitRate(size) }));
    const dots = points.map(
      ({ x, rate }) =>
        markup`<circle cx="${x}" cy="${toY(rate)}" r="4"><title>${name}: ${formatPercent(rate)}</title></circle>`,
    );
    const [legendX, legendY] = [
      64 + 200 * (index % legendColumnCount),
      354 + 18 * Math.floor(index / legendColumnCount),
    ];
    return markup`<g fill="${color}"><text x="${legendX}" y="${legendY}" font-size="13">■ ${name}</text>
<polyline points="${points.map(({ x, rate }) => markup`${x},${toY(rate)} `)}" fill="none"
 stroke="${color}" stroke-width="2"/>${dots}</g>\n`;
  });
  const unboundedLine = markup`<path d="M64 ${toY(unboundedHitRate)}H860" stroke="${TEXT_COLOR}" stroke-dasharray="6 4"/>
<text x="68" y="${toY(unboundedHitRate) - 6}">unbounded: ${formatPercent(unboundedHitRate)}</text>\n`;
  const title = `Hit rate by ${axis.name === 'pool' ? 'cache' : `${axis.name} tier`} size in tokens`;
  const height = 346 + 18 * Math.ceil(curves.length / legendColumnCount);
  return renderSvg(title, height, [...grid, ...ticks, unboundedLine, ...lines]);
}
