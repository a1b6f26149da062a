// Runs a server in a child process, so that it does not share a thread with the load generator.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { resolvePackagePath } from '../../src/common/package-path.ts';
import type { KernelDescription } from './kernel-sets.ts';

interface ServerProcessOptions {
  /** The script and its leading arguments. */
  readonly command?: readonly string[];
  readonly directory: string;
  readonly flags: readonly (string | number)[];
  readonly env?: NodeJS.ProcessEnv;
  /** Whether to open an IPC channel to the child. */
  readonly ipc?: boolean;
}

export type ServerProcess = Awaited<ReturnType<typeof startServerProcess>>;

export const CLI_PATH = resolvePackagePath('src/cli/main.ts');

export function parseStartupLines(lines: readonly string[]): KernelDescription {
  const text = lines.join('\n');
  const [, device, kernels] = /^Device +(\w+),.*, ([^,]+) kernels/m.exec(text) ?? [];
  return { device, kernels, notes: Array.from(text.matchAll(/^Note +(.*)/gm), ([, note]) => note!) };
}

/** Resolves once the server is ready. Disposing of the result sends SIGKILL. */
export async function startServerProcess(options: ServerProcessOptions) {
  const { command = [CLI_PATH, 'serve'], directory, flags, env, ipc } = options;
  const startMs = performance.now();
  const args = [...command, directory, '--host', '127.0.0.1', '--port', '0', ...flags.map(String)];
  const child = spawn(process.execPath, args, {
    env: { ...process.env, ...env },
    stdio: ['ignore', 'pipe', 'inherit', ...(ipc ? (['ipc'] as const) : [])],
  });
  const exited = once(child, 'exit');
  async function kill(): Promise<void> {
    child.kill('SIGKILL');
    await exited;
  }
  const startupLines: string[] = [];
  let url: string | undefined;
  for await (const line of createInterface(child.stdout!)) {
    url = /^Ready at (\S+)/.exec(line)?.[1];
    if (url) break;
    startupLines.push(line);
  }
  if (!url) {
    const [status, signal] = await exited;
    throw new Error(`The server exited with ${signal ?? `status ${status}`} before it was ready.`);
  }
  // Discards the request log, which would otherwise fill the pipe.
  child.stdout!.resume();
  const loadSeconds = (performance.now() - startMs) / 1000;
  const description = parseStartupLines(startupLines);
  return { child, url, loadSeconds, startupLines, description, [Symbol.asyncDispose]: kill };
}
