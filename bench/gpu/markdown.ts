import { formatMs, formatNumber, formatPercent, formatRatio } from '../../src/common/format.ts';
import { renderTable } from '../../src/tools/bench/index.ts';
import { KERNEL_SETS } from './kernel-sets.ts';
import { KL_BOUND, type ValidationReport } from './report.ts';
import { FORMAT_STEP_NAMES } from './steps.ts';

const COMPARISON_LABELS: Record<string, string> = {
  parity: 'Device vs. CPU in f32',
  'parity-packed': 'Device vs. CPU in f32',
  fusion: 'Fused vs. provider kernels',
  drift: 'Warm vs. cold',
  replay: 'CUDA graph vs. eager',
};

/** The slowest kernels of a step, and the length of their names. report.json has everything. */
const PROFILE_LIMITS = { rowCount: 16, nameLength: 100 };

function formatTable(headings: readonly string[], rows: readonly (readonly string[])[]): string {
  return [headings, headings.map(() => '---'), ...rows].map((cells) => `| ${cells.join(' | ')} |`).join('\n');
}

const formatCodeBlock = (text: string) => text.trim().replace(/^/gm, '    ');

function formatScientific(value: number | null): string {
  if (value === null) return 'not finite';
  return value === 0 ? '0' : value.toExponential(1);
}

function formatComparisonTable({ comparisons }: ValidationReport): string {
  const rows = comparisons.map((comparison) => [
    COMPARISON_LABELS[comparison.stage]!,
    comparison.model,
    `${comparison.sameGreedyRows} of ${comparison.rows}`,
    formatScientific(comparison.largestDifference),
    formatScientific(comparison.worstKl) +
      (comparison.percentileKl === undefined ? '' : `, 90th percentile ${formatScientific(comparison.percentileKl)}`),
    comparison.verdict,
  ]);
  const headings = ['Comparison', 'Model', 'Same greedy token', 'Max logit difference', 'Max KL'];
  return formatTable([...headings, `KL at most ${KL_BOUND}`], rows);
}

const SPEED_CAPTION =
  'The default is speed-large, or speed-small for the small checkpoint. Drafted is the fraction of output tokens that ' +
  'were accepted draft tokens. With random weights it says nothing about real text, so where it is high, compare the ' +
  'no-speculation row instead.';

function formatSpeedTable({ speed }: ValidationReport): string {
  const formatCell = <Value>(value: Value | undefined, format: (value: Value) => string) =>
    value === undefined ? '' : format(value);
  const rows = speed.map((result) => [
    result.workload,
    result.server,
    formatCell(result.tokensPerSecond, (rate) => `${formatNumber(rate)} tokens/s`) +
      formatCell(result.ttftMs, formatMs) +
      formatCell(result.teraflops, (rate) => `, ${formatNumber(rate)} TFLOP/s`),
    formatCell(result.defaultSpeedup, formatRatio),
    formatCell(result.hasDefaultOutput, (isSame) => (isSame ? 'yes' : 'no')),
    formatCell(result.changedResponses, String),
    formatCell(result.draftedFraction, formatPercent),
    formatCell(result.idleFraction, formatPercent),
  ]);
  const headings = ['Workload', 'Server', 'Result', 'Speedup of the default', 'Same text as the default'];
  return formatTable([...headings, 'Responses changed when repeated', 'Drafted', 'GPU idle'], rows);
}

function formatProfile({ name, batchInvariance, ms, kernels }: ValidationReport['profiles'][number]): string[] {
  const totalMicroseconds = kernels.reduce((sum, { microseconds }) => sum + microseconds, 0);
  const rows = kernels
    .slice(0, PROFILE_LIMITS.rowCount)
    .map((kernel) => [
      `\`${kernel.name.slice(0, PROFILE_LIMITS.nameLength)}\``,
      ...[kernel.launchCount, kernel.microseconds].map(formatNumber),
      formatPercent(kernel.microseconds / totalMicroseconds),
    ]);
  return [
    `## Profile: ${name}, batch invariance ${batchInvariance ? 'on' : 'off'}`,
    `A traced step takes ${formatMs(ms)}, and its kernels and copies sum to ${formatMs(totalMicroseconds / 1000)}.`,
    formatTable(['Kernel [grid]', 'Launches', 'Time, µs', 'Fraction'], rows),
  ];
}

function formatStepTable({ steps }: ValidationReport): string {
  const timingsByCase = Map.groupBy(steps, ({ name }) => name);
  const rows = Array.from(timingsByCase, ([name, timings]) => [
    name,
    ...KERNEL_SETS.map((kernelSet) => {
      const timing = timings.find(({ fusedKernels }) => fusedKernels === kernelSet.fusedKernels);
      return timing ? formatMs(timing.ms) : '';
    }),
  ]);
  return formatTable(['One step of the large checkpoint', ...KERNEL_SETS.map(({ name }) => `${name} kernels`)], rows);
}

function formatAttentionTable({ attention }: ValidationReport): string {
  const rows = attention.map(({ headSize, variant, batchInvariance, microseconds }) => [
    `Head size ${headSize}, ${variant.toUpperCase()}, batch invariance ${batchInvariance ? 'on' : 'off'}`,
    ...Object.values(microseconds).map(formatNumber),
  ]);
  return formatTable(["One layer's attention, in µs", ...Object.keys(attention[0]!.microseconds)], rows);
}

function formatWeightFormatTable({ formats }: ValidationReport): string {
  const rows = formats.map(({ shape, name, stepMs }) => {
    const baseline = formats.find((format) => format.shape === shape && format.name.endsWith('f16'));
    const speedup = baseline ? (baseline.stepMs[0]! / stepMs[0]!).toFixed(2) : '';
    return [`${shape}, ${name}`, formatNumber(1000 / stepMs[0]!), speedup, ...stepMs.map(formatMs)];
  });
  return formatTable(['Weights', 'One stream, tokens/s', 'Speedup over 16 bits', ...FORMAT_STEP_NAMES], rows);
}

function formatKernelTable({ kernels }: ValidationReport): string {
  const rows = kernels.map(({ name, microseconds, rooflineMicroseconds, bytes, flops }) => [
    name,
    ...[microseconds, rooflineMicroseconds, bytes / microseconds / 1e3].map(formatNumber),
    flops ? formatNumber(flops / microseconds / 1e6) : '',
  ]);
  return formatTable(['Kernel', 'Time, µs', 'Roofline, µs', 'GB/s', 'TFLOP/s'], rows);
}

function formatStageDetails({ name, status, notes, logTail = '' }: ValidationReport['stages'][number]): string[] {
  const text = [...notes, status === 'finished' ? '' : logTail].join('\n');
  return text.trim() ? [`### ${name}`, formatCodeBlock(text)] : [];
}

export function renderMarkdown(report: ValidationReport, { includeDetails = true } = {}): string {
  const { headline, passed, startedAt, host, stages, rows, modelDirectory, timedKernels } = report;
  const weights = [
    modelDirectory && `The suites use ${modelDirectory}.`,
    `The large checkpoint is ${report.timedDirectory ?? `in the shape of ${report.sizes.large.name}`}.`,
    modelDirectory || report.timedDirectory ? 'All other weights' : 'All weights',
  ]
    .filter(Boolean)
    .join(' ');
  const outcome = passed
    ? 'No stage failed.'
    : 'A stage did not finish, a KL divergence exceeded the bound, or a response changed.';
  const stageRows = stages.map(({ name, status, seconds }) => [name, status, formatNumber(seconds)]);
  const summary = [
    '# Reprise GPU validation',
    `**${headline}**`,
    `${outcome} Started ${startedAt} on ${host}. ${weights} are random.`,
    '## Logits',
    formatComparisonTable(report),
    '## Speed',
    `Reprise runs the ${timedKernels} kernels, except in the cudnn stages. The run id is ${report.runId}.`,
    ...(report.peakTeraflops ? [`PyTorch's bf16 GEMM runs at ${formatNumber(report.peakTeraflops)} TFLOP/s.`] : []),
    ...(report.speed.length > 0 ? [formatSpeedTable(report), SPEED_CAPTION] : []),
    ...(report.steps.length > 0 ? [formatStepTable(report)] : []),
    ...(report.formats.length > 0 ? [formatWeightFormatTable(report)] : []),
    ...(report.attention.length > 0 ? [formatAttentionTable(report)] : []),
    ...(report.kernels.length > 0 ? [formatKernelTable(report)] : []),
    '## Stages',
    formatTable(['Stage', 'Status', 'Seconds'], stageRows),
  ];
  const workloads = [...Map.groupBy(rows, ({ server }) => server.name)].flatMap(([name, serverRows]) => [
    `## Workloads on ${name}`,
    formatCodeBlock(renderTable({ version: 1, rows: serverRows })),
  ]);
  const details = includeDetails
    ? [...stages.flatMap(formatStageDetails), ...workloads, ...report.profiles.flatMap(formatProfile)]
    : [];
  return `${[...summary, ...details].join('\n\n')}\n`;
}
