// End-to-end speed: runs `reprise bench`'s `gpu` suite against one server at a time.
import { spawn } from 'node:child_process';
import { setTimeout as sleep } from 'node:timers/promises';
import { readModelSpec } from '../../src/model/read-model-spec.ts';
import { booleanSwitch } from '../../src/server/config/value-types.ts';
import type { Endpoint } from '../../src/tools/bench/client.ts';
import { runBench } from '../../src/tools/bench/run-bench.ts';
import { SUITES } from '../../src/tools/bench/suites.ts';
import { findFreePort } from '../support/subprocess.ts';
import { computeStepFlops } from '../support/synthetic-model.ts';
import type { ModelSize, StageJob } from './job.ts';
import { checkKernelSet, FUSED, type KernelSet, PROVIDER } from './kernel-sets.ts';
import { monitorGpu } from './nvidia-smi.ts';
import { startServerProcess } from './server-process.ts';

interface ServerVariant {
  readonly size: ModelSize;
  /** The workloads to run unless `--workloads` is given. The default is the whole suite. */
  readonly workloads?: readonly string[];
  readonly flags?: readonly string[];
  readonly env?: NodeJS.ProcessEnv;
}

export const WORKLOAD_NAMES = SUITES.gpu.map(({ name }) => name);
const REQUEST_TIMEOUT_MS = 60_000;
const PEER_POLL_MS = 250;

const isDisabled = (value = '') => booleanSwitch.parse(value.trim()) === false;

/** The speed stages time the fused kernels, unless `REPRISE_FUSED_KERNELS` disables them. */
export function getTimedKernelSet(env: NodeJS.ProcessEnv): KernelSet {
  return isDisabled(env.REPRISE_FUSED_KERNELS) ? PROVIDER : FUSED;
}

export function isBatchInvariant(env: NodeJS.ProcessEnv): boolean {
  return getTimedKernelSet(env) === FUSED && !isDisabled(env.REPRISE_BATCH_INVARIANCE);
}

/** Records one row for each workload. A workload that fails does not stop the others. */
async function runWorkloads(job: StageJob, endpoint: Endpoint, { size, workloads = WORKLOAD_NAMES }: ServerVariant) {
  const spec = readModelSpec(job[size].directory);
  using monitor = monitorGpu();
  for (const workload of job.workloads ?? workloads) {
    await job.captureErrors(workload, async () => {
      let startMs = 0;
      const { rows } = await runBench({
        server: { ...endpoint, name: job.stage },
        workload: [workload],
        shrink: job.sizes.workloadDivisor,
        repeats: job.repeats,
        runId: job.runId,
        vocabSize: spec.vocabularySize,
        timeoutMs: REQUEST_TIMEOUT_MS,
        onProgress(progress) {
          if (progress.phase === 'timing' && progress.completedCount === 0) startMs = performance.now();
        },
      });
      const row = rows[0]!;
      const { faults, medianMs, promptTokensPerSecond = 0, requestsPerSecond } = row.server;
      const promptTokens = Math.round(promptTokensPerSecond / requestsPerSecond);
      const isColdPrefill = row.ttftPoint?.warm === false && promptTokens > 0;
      const teraflops = isColdPrefill ? computeStepFlops(spec, 0, promptTokens) / medianMs / 1e9 : undefined;
      job.record({
        workload: { size, row, teraflops, idleFraction: monitor.getIdleFraction(startMs, performance.now()) },
      });
      if (faults.length > 0) throw new Error(faults.join(' '));
    });
  }
}

export async function measureServer(job: StageJob, variant: ServerVariant): Promise<void> {
  const { device, sizes } = job;
  const { directory, name } = job[variant.size];
  const flags = [
    '--device',
    device,
    ...(sizes.kvTokens ? ['--kv-tokens', sizes.kvTokens] : []),
    ...(variant.flags ?? []),
  ];
  await using server = await startServerProcess({ directory, flags, env: variant.env });
  for (const line of [...server.startupLines, `Ready in ${server.loadSeconds.toFixed(1)} s.`]) job.addNote(line);
  checkKernelSet(job, server.description, getTimedKernelSet({ ...process.env, ...variant.env }), name);
  await runWorkloads(job, { url: server.url }, variant);
}

/** Resolves to the server's URL once it lists its models. It stays in the stage's process group, and ends with it. */
async function startPeer(job: StageJob, command: string): Promise<string> {
  const port = await findFreePort();
  const url = `http://127.0.0.1:${port}`;
  const env = { ...process.env, MODEL: job.large.directory, PORT: String(port) };
  const child = spawn(command, { shell: true, env, stdio: ['ignore', 'inherit', 'inherit'] });
  child.unref();
  while (child.exitCode === null && child.signalCode === null) {
    const response = await fetch(`${url}/v1/models`).catch(() => undefined);
    if (response?.ok) return url;
    await sleep(PEER_POLL_MS);
  }
  throw new Error(
    `--peer-command exited with ${child.signalCode ?? `status ${child.exitCode}`} before it served ${url}.`,
  );
}

export async function measurePeer(job: StageJob): Promise<void> {
  const url = job.peerCommand ? await startPeer(job, job.peerCommand) : job.peerUrl;
  if (!url) return job.record({ skipped: 'Requires --peer or --peer-command.' });
  await runWorkloads(job, { url, apiKey: process.env.REPRISE_BENCH_PEER_API_KEY }, { size: 'large' });
}
