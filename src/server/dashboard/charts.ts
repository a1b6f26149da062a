import type Plot from 'uplot';
import { formatMs, formatPercent } from '../../common/format.ts';
import { createLegendItem, getElement, updateChildren } from './dom.ts';
import type { RequestHistory, TrafficSummary } from './request-history.ts';
import { formatTime } from './text-format.ts';

declare const uPlot: typeof Plot;

const BUCKET_COUNT = 40;
/** Each point is a moving window of this many buckets. Otherwise, in light traffic, one request would dominate it. */
const SMOOTHING_BUCKET_COUNT = 4;

interface SeriesConfig {
  readonly metric: keyof TrafficSummary;
  readonly label: string;
  /** The name of both a CSS class and a CSS color variable. */
  readonly colorName: string;
}

interface ChartConfig {
  readonly name: string;
  readonly series: readonly SeriesConfig[];
  readonly scale: Plot.Scale;
  readonly ticks: number[];
  readonly isFilled: boolean;
  format(value: number): string;
}

const roundToPowerOfTen = (ms: number, round: (power: number) => number) => 10 ** round(Math.log10(Math.max(ms, 0.1)));

const CHART_CONFIGS: readonly ChartConfig[] = [
  {
    name: 'hit',
    series: [
      { metric: 'hitRate', label: 'reused', colorName: 'reused' },
      { metric: 'lostRate', label: 'lost', colorName: 'lost' },
    ],
    scale: { range: [0, 1] },
    ticks: [0, 0.25, 0.5, 0.75, 1],
    isFilled: true,
    format: (fraction) => formatPercent(fraction).replace('.0', ''),
  },
  {
    name: 'ttft',
    series: [
      { metric: 'warmTtftMs', label: 'warm', colorName: 'reused' },
      { metric: 'coldTtftMs', label: 'cold', colorName: 'cold' },
    ],
    scale: {
      distr: 3,
      range: (_plot, min, max) => [
        roundToPowerOfTen(min ?? 10, Math.floor),
        roundToPowerOfTen(1.01 * (max ?? 999), Math.ceil),
      ],
    },
    ticks: [0.1, 1, 10, 100, 1000, 10_000, 100_000, 1_000_000],
    isFilled: false,
    format: formatMs,
  },
];

const getCssColor = (name: string) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

/** The hit rate and TTFT charts. Their containers must be visible when this is constructed. */
export class TimeSeriesCharts {
  private readonly plots = CHART_CONFIGS.map(createPlot);

  constructor() {
    matchMedia('(prefers-color-scheme: dark)').addEventListener('change', () => {
      for (const plot of this.plots) plot.redraw(false);
    });
  }

  render(history: RequestHistory, nowMs: number, rangeMs: number): void {
    const bucketMs = rangeMs / BUCKET_COUNT;
    // Bucket boundaries are aligned, so that the series scroll between polls without changing shape.
    const startMs = Math.floor((nowMs - rangeMs) / bucketMs) * bucketMs;
    const buckets = history.summarizeBuckets(startMs, bucketMs, BUCKET_COUNT + 1, SMOOTHING_BUCKET_COUNT);
    const timestamps = buckets.map((_, index) => Math.min(nowMs, startMs + (index + 1) * bucketMs) / 1000);
    for (const [index, plot] of this.plots.entries()) {
      const values = CHART_CONFIGS[index]!.series.map(({ metric }) => buckets.map((bucket) => bucket[metric]));
      plot.setData([timestamps, ...values]);
    }
  }
}

function createPlot(config: ChartConfig): Plot {
  const container = getElement(`${config.name}-chart`);
  const getSize = () => ({ width: container.clientWidth, height: container.clientHeight });
  const axis = { stroke: () => getCssColor('text-muted'), font: '11px system-ui, sans-serif', ticks: { show: false } };
  const options: Plot.Options = {
    ...getSize(),
    padding: [10, 26, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, points: { show: false }, sync: { key: 'time' } },
    scales: { y: config.scale },
    axes: [
      { ...axis, size: 24, space: 80, grid: { show: false }, values: (_plot, ticks) => formatTimeTicks(ticks) },
      {
        ...axis,
        size: 50,
        grid: { stroke: () => getCssColor('border'), width: 1 },
        splits: (_plot, _axis, min, max) => config.ticks.filter((tick) => tick >= min && tick <= max),
        filter: (_plot, ticks) => ticks,
        values: (_plot, ticks) => ticks.map(config.format),
      },
    ],
    series: [{}, ...config.series.map((series) => createSeries(series, config))],
    hooks: { setCursor: [(plot) => renderLegend(config, plot)] },
  };
  const plot = new uPlot(options, [[], [], []], container);
  new ResizeObserver(() => plot.setSize(getSize())).observe(container);
  renderLegend(config, plot);
  return plot;
}

function createSeries({ colorName }: SeriesConfig, { isFilled }: ChartConfig): Plot.Series {
  const stroke = () => getCssColor(colorName);
  return {
    stroke,
    width: 1.5,
    fill: isFilled ? () => `${getCssColor(colorName)}1f` : undefined,
    spanGaps: true,
    points: { show: true, size: 4, width: 0, fill: stroke },
  };
}

function formatTimeTicks(timestamps: number[]): string[] {
  const areWholeMinutes = timestamps.every((tick) => tick % 60 === 0);
  return timestamps.map((tick) => formatTime(tick * 1000).slice(0, areWholeMinutes ? 5 : undefined));
}

/** While the cursor is over the chart, the legend shows that bucket's values. */
function renderLegend({ name, series, format }: ChartConfig, { cursor, data }: Plot): void {
  const entries = series.map(({ colorName, label }, index) => {
    const value = data[index + 1]?.[cursor.idx ?? -1];
    return createLegendItem(colorName, typeof value === 'number' ? `${label} ${format(value)}` : label);
  });
  updateChildren(getElement(`${name}-legend`), ...entries);
}
