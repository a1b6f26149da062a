// GPU validation: tests the CUDA path's correctness, measures its speed and writes one report. See docs/contributing.md.
import { randomUUID } from 'node:crypto';
import { existsSync, mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { availableParallelism, tmpdir } from 'node:os';
import { basename, join, resolve } from 'node:path';
import { Command, Option } from 'commander';
import { parseServerAddress } from '../../src/common/server-address.ts';
import { createArgumentParser } from '../../src/server/config/flags.ts';
import { integerInRange } from '../../src/server/config/value-types.ts';
import { MODEL_SHAPES } from '../support/model/shapes.ts';
import type { StageResult, ValidationSettings } from './job.ts';
import { renderMarkdown } from './markdown.ts';
import { describeGpu } from './nvidia-smi.ts';
import { buildReport, type ValidationReport } from './report.ts';
import { runStage } from './run-stage.ts';
import { getConcurrency, runStages } from './schedule.ts';
import { FULL_SIZES, getShape, type ModelShape, SMOKE_TEST_SIZES } from './sizes.ts';
import { getTimedKernelSet, isBatchInvariant, WORKLOAD_NAMES } from './speed.ts';
import { STAGES, type Stage, TOTAL_TIMEOUT_SECONDS } from './stages.ts';

interface ValidationFlags {
  readonly output: string;
  readonly scratch: string;
  readonly model?: string;
  readonly timedModel?: string;
  readonly peer?: string;
  readonly peerCommand?: string;
  readonly workloads?: readonly string[];
  readonly repeats: number;
  readonly runId?: string;
  readonly stages?: readonly string[];
  readonly shape?: keyof typeof MODEL_SHAPES;
  readonly timeScale: number;
  readonly rehearse?: boolean;
  readonly device: ValidationSettings['device'];
}

const STAGE_NAMES = STAGES.map(({ name }) => name);

const command = new Command('check')
  .option('--output <directory>', 'the directory for report.md and report.json', 'gpu-report')
  .option('--scratch <directory>', 'the directory for synthetic checkpoints, 18 GB in total', tmpdir())
  .option('--model <directory>', 'a real checkpoint, for the real-weights, tiers and aborts stages')
  .addOption(new Option('--stages <names...>', 'run only these stages').choices(STAGE_NAMES))
  .addOption(
    new Option('--shape <name>', `the large checkpoint's shape, instead of ${FULL_SIZES.large.name}`)
      .choices(Object.keys(MODEL_SHAPES))
      .conflicts('rehearse'),
  )
  .option('--timed-model <directory>', 'a checkpoint to time instead of the large random one')
  .addOption(new Option('--peer <url>', 'a running OpenAI-compatible server to compare with').conflicts('peerCommand'))
  .option('--peer-command <command>', 'a shell command that serves the checkpoint $MODEL on 127.0.0.1:$PORT')
  .addOption(new Option('--workloads <names...>', 'run only these workloads on each server').choices(WORKLOAD_NAMES))
  .option('--repeats <n>', 'rounds of each workload', createArgumentParser(integerInRange(1, 100)), 1)
  .option('--run-id <text>', "send an earlier run's prompts again")
  .option('--time-scale <n>', 'multiply every timeout by n', createArgumentParser(integerInRange(1, 100)), 1)
  .option('--rehearse', 'smoke test: use tiny shapes and workloads')
  .addOption(new Option('--device <name>', 'the device that Reprise runs on').choices(['cuda', 'cpu']).default('cuda'))
  .parse();
const flags = command.opts<ValidationFlags>();
const { output, scratch, stages: requestedNames = STAGE_NAMES, timeScale, rehearse: isSmokeTest = false } = flags;
const modelDirectory = flags.model && resolveCheckpoint('--model', flags.model);
const timedDirectory = flags.timedModel && resolveCheckpoint('--timed-model', flags.timedModel);

function resolveCheckpoint(flag: string, path: string): string {
  const directory = resolve(path);
  if (existsSync(join(directory, 'config.json'))) return directory;
  return command.error(`error: ${flag} must be a checkpoint directory, but ${directory} has no config.json.`);
}

function createSettings(): ValidationSettings {
  try {
    for (const directory of [output, scratch]) mkdirSync(directory, { recursive: true });
    const scratchDirectory = mkdtempSync(resolve(scratch, 'reprise-check-'));
    process.once('exit', () => rmSync(scratchDirectory, { recursive: true, force: true }));
    const sizes = isSmokeTest
      ? SMOKE_TEST_SIZES
      : { ...FULL_SIZES, ...(flags.shape && { large: getShape(flags.shape) }) };
    const toModel = ({ name }: ModelShape) => ({ name, directory: join(scratchDirectory, name) });
    return {
      device: flags.device,
      isSmokeTest,
      modelDirectory,
      timedKernels: getTimedKernelSet(process.env).name,
      isBatchInvariant: isBatchInvariant(process.env),
      hasTimedModel: Boolean(timedDirectory),
      peerUrl: flags.peer && parseServerAddress(flags.peer).base,
      peerCommand: flags.peerCommand,
      workloads: flags.workloads,
      repeats: flags.repeats,
      runId: flags.runId ?? randomUUID().slice(0, 8),
      gpu: flags.device === 'cuda' ? describeGpu() : undefined,
      scratchDirectory,
      sizes,
      small: toModel(sizes.small),
      large: timedDirectory ? { name: basename(timedDirectory), directory: timedDirectory } : toModel(sizes.large),
    };
  } catch (error) {
    return command.error(`error: ${(error as Error).message}`);
  }
}

for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.once(signal, () => process.exit(1));
const settings = createSettings();
const concurrency = getConcurrency(availableParallelism(), settings.gpu);
// Each worker adds an `exit` listener that kills its process group.
process.setMaxListeners(0);
const startedAt = new Date().toISOString();
const requestedStages = STAGES.filter(({ name }) => requestedNames.includes(name));
const requiredNames = requestedStages.flatMap(({ name, dependsOn }) => [name, dependsOn]);
const stages = STAGES.filter(({ name }) => requiredNames.includes(name));

function createNotRunResult(name: string, error?: string): StageResult {
  return { name, status: 'not run', seconds: 0, records: error ? [{ error }] : [] };
}

const results = new Map(stages.map(({ name }) => [name, createNotRunResult(name)]));

/** Called after every stage, so that a partial report exists if this process is killed. */
function writeReport(): ValidationReport {
  const report = buildReport({ ...settings, startedAt }, [...results.values()]);
  writeFileSync(join(output, 'report.json'), `${JSON.stringify(report, null, 2)}\n`);
  writeFileSync(join(output, 'report.md'), renderMarkdown(report));
  return report;
}

async function runStageIfPossible({ name, timeoutSeconds, dependsOn, maxWorkers = 1 }: Stage): Promise<StageResult> {
  const remainingMs = TOTAL_TIMEOUT_SECONDS * timeScale * 1000 - performance.now();
  const timeoutMs = Math.min(timeoutSeconds * timeScale * 1000, remainingMs);
  if (timeoutMs < 1000) return createNotRunResult(name, 'The total timeout expired before this stage started.');
  if (dependsOn && results.get(dependsOn)!.status !== 'finished') {
    return createNotRunResult(name, `Requires the ${dependsOn} stage, which did not finish.`);
  }
  return runStage(name, settings, timeoutMs, { workerCount: Math.min(maxWorkers, concurrency) });
}

await runStages(stages, concurrency, async (stage) => {
  const result = await runStageIfPossible(stage);
  results.set(stage.name, result);
  console.error(`${stage.name}: ${result.status}, ${result.seconds.toFixed(1)} s`);
  for (const { error } of result.records) if (error) console.error(`  ${error}`);
  writeReport();
});

const report = writeReport();
console.log(renderMarkdown(report, { includeDetails: false }));
console.error(`Wrote report.md and report.json in ${resolve(output)}`);
process.exitCode = report.passed ? 0 : 1;
