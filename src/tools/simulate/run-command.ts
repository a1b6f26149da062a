import { basename } from 'node:path';
import { SingleBar } from 'cli-progress';
import { SetupError } from '../../common/errors.ts';
import { formatBytes } from '../../common/format.ts';
import type { EvictionPolicyName } from '../../kv-cache/eviction/create-eviction-policy.ts';
import { readMooncakeTrace } from '../../observability/trace/mooncake.ts';
import { createParentDirectories, writeReportFile } from '../report/files.ts';
import { renderHitRateChart } from './chart.ts';
import { PAGE_SIZE, type SimulatedModel, TraceReplay } from './replay.ts';
import { renderSimulationPage, renderSimulationText } from './report.ts';
import { runSimulation } from './simulation.ts';

export type TierSize = { readonly tokens: number } | { readonly bytes: number };

export interface SimulateFlags {
  readonly kvTokens: readonly number[];
  readonly hostCache?: readonly TierSize[];
  readonly diskCache?: readonly TierSize[];
  readonly eviction: EvictionPolicyName;
  readonly model?: SimulatedModel;
  readonly json?: boolean;
  readonly html?: string;
  readonly svg?: string;
}

export async function runSimulateCommand(path: string, flags: SimulateFlags): Promise<void> {
  const { kvTokens, eviction, model, json, html, svg } = flags;
  const undersizedCount = kvTokens.find((count) => count < PAGE_SIZE);
  if (undersizedCount !== undefined) {
    throw new SetupError(
      `--kv-tokens must be at least one page (${PAGE_SIZE} tokens), got ${undersizedCount}. Commas separate sizes.`,
    );
  }
  const replay = new TraceReplay(await readMooncakeTrace(path), model);
  const host = flags.hostCache?.map((size) => toTierTokens(replay, '--host-cache', size));
  const disk = flags.diskCache?.map((size) => toTierTokens(replay, '--disk-cache', size));
  await createParentDirectories([html, svg]);

  const reportProgress = createProgressReporter();
  const simulation = runSimulation(replay, { pool: kvTokens, host, disk }, eviction, reportProgress);
  const trace = basename(path);
  // With a single size, its fields are repeated at the top level for scripts.
  const singleSize = simulation.sizes.length === 1 ? simulation.sizes[0] : {};
  console.log(
    json ? JSON.stringify({ trace, ...singleSize, ...simulation }, null, 2) : renderSimulationText(trace, simulation),
  );
  if (html) await writeReportFile(html, renderSimulationPage(trace, simulation));
  if (svg) await writeReportFile(svg, renderHitRateChart(simulation).source);
}

function toTierTokens(replay: TraceReplay, flag: string, size: TierSize): number {
  if ('bytes' in size && !replay.model) {
    throw new SetupError(
      `${flag} is ${formatBytes(size.bytes)}, and a size in bytes needs --model. Or give it in tokens.`,
    );
  }
  const [tokens, text] =
    'bytes' in size ? [replay.convertBytesToTokens(size.bytes), formatBytes(size.bytes)] : [size.tokens, size.tokens];
  if (tokens >= PAGE_SIZE || text === 0) return tokens;
  throw new SetupError(
    `${flag} must be 0 or at least one page (${PAGE_SIZE} tokens), got ${text}. Commas separate sizes.`,
  );
}

/** Draws a bar on a TTY, and otherwise prints a line every 25%. */
function createProgressReporter(): (fraction: number) => void {
  const bar = new SingleBar({ format: 'Replaying {bar} {percentage}%', clearOnComplete: true, linewrap: true });
  bar.start(100, 0);
  let lastPercent = 0;
  return (fraction) => {
    const percent = Math.floor(100 * fraction);
    if (percent === lastPercent) return;
    if (process.stderr.isTTY) bar.update(percent);
    else if (Math.floor(percent / 25) > Math.floor(lastPercent / 25)) console.error(`Replayed ${percent}%`);
    lastPercent = percent;
    if (percent === 100) bar.stop();
  };
}
