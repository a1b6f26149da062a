import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, openSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import type { StageRecord, StageResult, ValidationSettings, WorkerConfig } from './job.ts';

const STAGE_MAIN = fileURLToPath(new URL('./stage-main.ts', import.meta.url));
const LOG_TAIL_LENGTH = 3000;

function killProcessGroup(pid: number): void {
  try {
    process.kill(-pid, 'SIGKILL');
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== 'ESRCH') throw error;
  }
}

/** Runs `script` in a new process group, which is killed when the worker exits or times out, or this process exits. */
async function runWorker(settings: Omit<WorkerConfig, 'recordsPath'>, timeoutMs: number, script: string) {
  const basePath = join(settings.scratchDirectory, `${settings.stage}-${settings.worker.index}`);
  const [recordsPath, logPath] = [`${basePath}.jsonl`, `${basePath}.log`];
  writeFileSync(recordsPath, '');
  const logFd = openSync(logPath, 'w');
  const config: WorkerConfig = { ...settings, recordsPath };
  const child = spawn(process.execPath, [script, JSON.stringify(config)], {
    detached: true,
    stdio: ['ignore', logFd, logFd],
    env: { ...process.env, ORT_DISABLE_TELEMETRY: '1' },
  });
  closeSync(logFd);
  const killWorker = () => killProcessGroup(child.pid!);
  process.prependListener('exit', killWorker);
  // After the timeout, do not wait for `exit`: a process that is blocked in the driver may never terminate.
  const exit = await once(child, 'exit', { signal: AbortSignal.timeout(Math.ceil(timeoutMs)) }).catch(() => undefined);
  killWorker();
  process.off('exit', killWorker);
  child.unref();

  const lines = readFileSync(recordsPath, 'utf8').split('\n').slice(0, -1);
  const records = lines.map((line): StageRecord => JSON.parse(line));
  if (exit && exit[0] !== 0) records.push({ error: `The worker exited with ${exit[1] ?? `status ${exit[0]}`}.` });
  return { timedOut: !exit, records, logTail: readFileSync(logPath, 'utf8').slice(-LOG_TAIL_LENGTH) };
}

function getStatus(records: readonly StageRecord[]): StageResult['status'] {
  if (records.some((record) => 'error' in record)) return 'failed';
  return records.some((record) => 'skipped' in record) ? 'skipped' : 'finished';
}

/** Runs the stage `name` in `workerCount` processes and merges their results. */
export async function runStage(
  name: string,
  settings: ValidationSettings,
  timeoutMs: number,
  { workerCount = 1, script = STAGE_MAIN } = {},
): Promise<StageResult> {
  const startMs = Date.now();
  const workers = await Promise.all(
    Array.from({ length: workerCount }, (_, index) =>
      runWorker({ ...settings, stage: name, worker: { index, count: workerCount } }, timeoutMs, script),
    ),
  );
  const records = workers.flatMap((worker) => worker.records);
  const status = workers.some((worker) => worker.timedOut) ? 'timed out' : getStatus(records);
  const logTail = workers.map((worker) => worker.logTail).join('');
  return { name, status, seconds: (Date.now() - startMs) / 1000, records, logTail };
}
