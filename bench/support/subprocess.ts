// Installs third-party Python tools under build/, and runs child processes that are killed at exit.
import { type ChildProcess, execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { type AddressInfo, createServer } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { resolvePackagePath } from '../../src/common/package-path.ts';

/** Command-line arguments. Numbers are converted to strings. */
export type Arguments = readonly (string | number)[];

const READY_TIMEOUT_MS = 120_000;
const OUTPUT_TAIL_LENGTH = 4000;
const runningChildren = new Set<ChildProcess>();
process.on('exit', killProcesses);

/** Children inherit no proxy, API key or endpoint from this process, and Hugging Face clients stay offline. */
export const OFFLINE_ENV = { PATH: process.env.PATH, HF_HUB_OFFLINE: '1', HF_HUB_DISABLE_TELEMETRY: '1' };

/** Installs `requirements` in the virtual environment build/`name`, unless already done. Returns its bin directory. */
export function installPythonPackages(name: string, requirements: readonly string[]): string {
  const directory = resolvePackagePath(`build/${name}`);
  const markerPath = `${directory}/installed.txt`;
  if (!existsSync(markerPath) || readFileSync(markerPath, 'utf8') !== String(requirements)) {
    execFileSync('python3', ['-m', 'venv', directory]);
    execFileSync(`${directory}/bin/pip`, ['install', '--quiet', '--no-compile', ...requirements], { stdio: 'pipe' });
    writeFileSync(markerPath, String(requirements));
  }
  return `${directory}/bin`;
}

export async function findFreePort(): Promise<number> {
  const server = createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  const { port } = server.address() as AddressInfo;
  await once(server.close(), 'close');
  return port;
}

/** Spawns `command` and polls `probeReady` with its recent output. `readyValue` is the first truthy result. */
export async function startProcess<Value>(
  command: string,
  args: Arguments,
  probeReady: (output: string) => Value | Promise<Value>,
  env: NodeJS.ProcessEnv = {},
) {
  const child = spawn(command, args.map(String), {
    env: { ...OFFLINE_ENV, ...env },
    stdio: ['ignore', 'pipe', 'pipe'],
  });
  runningChildren.add(child);
  const exited = once(child, 'close').finally(() => runningChildren.delete(child));
  let output = '';
  let stderr = '';
  child.stderr.on('data', (text) => {
    stderr = (stderr + text).slice(-OUTPUT_TAIL_LENGTH);
  });
  for (const stream of [child.stdout, child.stderr]) {
    stream.setEncoding('utf8').on('data', (text) => {
      output = (output + text).slice(-OUTPUT_TAIL_LENGTH);
    });
  }
  async function kill(): Promise<void> {
    child.kill('SIGKILL');
    await exited;
  }
  async function stop(): Promise<{ status: number | null; stderr: string }> {
    child.kill('SIGTERM');
    const [status] = await exited;
    return { status, stderr };
  }
  const deadlineMs = Date.now() + READY_TIMEOUT_MS;
  while (runningChildren.has(child) && Date.now() < deadlineMs) {
    const readyValue = await probeReady(output);
    if (readyValue) return { readyValue, kill, stop };
    await sleep(50);
  }
  await kill();
  throw new Error(`${command} exited or was not ready within ${READY_TIMEOUT_MS} ms:\n${output}`);
}

export function killProcesses(): void {
  for (const child of runningChildren) child.kill('SIGKILL');
}
