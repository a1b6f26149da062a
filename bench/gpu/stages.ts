import { spawnSync } from 'node:child_process';
import { requireAddon } from '../../src/native/addon.ts';
import { writeRandomCheckpoint } from '../support/model/random-checkpoint.ts';
import { runSuite, SUITE_NAMES } from '../support/run-suite.ts';
import { measureAttentionKernels } from './attention.ts';
import { checkDrift, checkFusion, checkPackedParity, checkParity, checkReplay } from './correctness.ts';
import type { ModelSize, StageJob } from './job.ts';
import { withKernelBench } from './kernel-bench.ts';
import { profileSteps } from './profile.ts';
import { measurePeakGemm } from './python-stages.ts';
import { measureRooflines } from './rooflines.ts';
import { CLI_PATH } from './server-process.ts';
import { measurePeer, measureServer } from './speed.ts';
import { measureSteps } from './steps.ts';
import { measureDenseFormats, measureMoeModel } from './weight-formats.ts';

export interface Stage {
  /** A value of `--stages`. */
  readonly name: string;
  readonly timeoutSeconds: number;
  /** The stage that writes this stage's checkpoint. It is selected automatically, and must finish successfully. */
  readonly dependsOn?: string;
  /** A stage that must end first, if it is selected. */
  readonly runsAfter?: string;
  /** The maximum number of processes, which partition the work by `job.worker`. */
  readonly maxWorkers?: number;
  /** Timed stages run sequentially, after all others. */
  readonly isTimed?: boolean;
  run(job: StageJob): void | Promise<void>;
}

/** Under 25 minutes. The stage timeouts sum to more, so later stages are capped by the remaining time. */
export const TOTAL_TIMEOUT_SECONDS = 1485;
const SHARD_BYTES = 2 ** 30;

function runDoctor({ addNote }: StageJob): void {
  const { stdout, error } = spawnSync(process.execPath, [CLI_PATH, 'doctor'], {
    stdio: ['ignore', 'pipe', 'inherit'],
    encoding: 'utf8',
  });
  if (!stdout) throw error ?? new Error('reprise doctor printed nothing.');
  addNote(stdout.trimEnd());
  try {
    requireAddon().openLibrary('libcudnn.so.9');
    addNote('cuDNN was found.');
  } catch {
    addNote('cuDNN was not found, so enabling cuDNN attention has no effect.');
  }
}

function writeModel(job: StageJob, size: ModelSize): void {
  if (size === 'large' && job.hasTimedModel) return;
  const options = { shardBytes: SHARD_BYTES, worker: job.worker, hasVariedOutput: size === 'large' };
  writeRandomCheckpoint(job[size].directory, job.sizes[size].config, options);
}

/** Runs a suite of test/gpu/hardware on `--model`, and records its output. */
async function runTestSuite(job: StageJob, suiteName: string): Promise<void> {
  const { modelDirectory, device, isSmokeTest } = job;
  if (!modelDirectory) return job.record({ skipped: 'Requires --model.' });
  const settings = { modelDirectory, device, reduced: isSmokeTest || device === 'cpu' };
  if (!(await runSuite(suiteName, settings, job.addNote))) throw new Error('A test failed.');
}

const UNTIMED_STAGES: readonly Stage[] = [
  { name: 'doctor', timeoutSeconds: 30, run: runDoctor },
  { name: 'write-small', timeoutSeconds: 60, maxWorkers: 2, run: (job) => writeModel(job, 'small') },
  ...SUITE_NAMES.map((name): Stage => ({ name, timeoutSeconds: 150, run: (job) => runTestSuite(job, name) })),
  {
    name: 'write-large',
    timeoutSeconds: 150,
    // Writing 16 GB can stall the disk for longer than the disk tier's timeout.
    runsAfter: 'tiers',
    maxWorkers: 6,
    run: (job) => writeModel(job, 'large'),
  },
  { name: 'parity', timeoutSeconds: 150, maxWorkers: 6, run: checkParity },
  { name: 'parity-packed', timeoutSeconds: 150, maxWorkers: 7, run: checkPackedParity },
  { name: 'fusion', timeoutSeconds: 90, dependsOn: 'write-small', run: checkFusion },
  { name: 'drift', timeoutSeconds: 90, dependsOn: 'write-small', run: checkDrift },
  { name: 'replay', timeoutSeconds: 150, dependsOn: 'write-small', maxWorkers: 2, run: checkReplay },
];

function createLargeServerStage(name: string, flags: readonly string[]): Stage {
  return {
    name,
    timeoutSeconds: 240,
    dependsOn: 'write-large',
    run: (job) => measureServer(job, { size: 'large', flags }),
  };
}

/** The small shape loads quickly, and has the same KV head count and head size as the large one. */
function createSmallServerStage(name: string, env?: NodeJS.ProcessEnv): Stage {
  const workloads = ['one-stream', 'one-stream-16k', 'ttft-warm-16k', 'ttft-cold-2k', 'unshared-64'];
  return {
    name,
    timeoutSeconds: 60,
    dependsOn: 'write-small',
    run: (job) => measureServer(job, { size: 'small', workloads, env }),
  };
}

/** In order of importance. */
const TIMED_STAGES: readonly Stage[] = [
  { name: 'matrix-peak', timeoutSeconds: 60, run: measurePeakGemm },
  createSmallServerStage('speed-small'),
  createLargeServerStage('speed-large', []),
  { name: 'profile', timeoutSeconds: 150, dependsOn: 'write-large', run: profileSteps },
  createLargeServerStage('no-invariance', ['--no-batch-invariance']),
  createLargeServerStage('no-speculation', ['--no-speculation']),
  { name: 'steps', timeoutSeconds: 150, dependsOn: 'write-large', run: measureSteps },
  { name: 'formats', timeoutSeconds: 120, run: measureDenseFormats },
  { name: 'moe', timeoutSeconds: 120, run: measureMoeModel },
  { name: 'attention', timeoutSeconds: 60, run: withKernelBench(measureAttentionKernels) },
  { name: 'rooflines', timeoutSeconds: 90, run: withKernelBench(measureRooflines) },
  createSmallServerStage('cudnn-off', { REPRISE_FUSED_KERNELS: '0', ORT_ENABLE_CUDNN_FLASH_ATTENTION: '0' }),
  createSmallServerStage('cudnn-on', { REPRISE_FUSED_KERNELS: '0', ORT_ENABLE_CUDNN_FLASH_ATTENTION: '1' }),
  // Last, because another server's processes may hold GPU memory for a while after they are killed.
  { name: 'peer', timeoutSeconds: 600, dependsOn: 'write-large', run: measurePeer },
];

export const STAGES: readonly Stage[] = [
  ...UNTIMED_STAGES,
  ...TIMED_STAGES.map((stage) => ({ ...stage, isTimed: true })),
];
