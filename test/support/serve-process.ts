import { execSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { resolvePackagePath } from '../../src/common/package-path.ts';
import { afterEachFile } from './file-hooks.ts';
import { createTestClient } from './test-client.ts';

const children = [];
afterEachFile(() => {
  for (const child of children.splice(0)) child.kill('SIGKILL');
});

/** Spawns a process. `exited` resolves to its exit status and output, and `waitUntilReady()` to a client for it. */
export function runProgram(command, args, options) {
  const child = spawn(command, args, options);
  children.push(child);
  const output = { stdout: '', stderr: '' };
  const curlLinePrinted = new Promise((resolve) => {
    for (const name of Object.keys(output)) {
      child[name].setEncoding('utf8').on('data', (text) => {
        output[name] += text;
        if (/^curl .*\n/m.test(output.stdout)) resolve();
      });
    }
  });
  const exited = once(child, 'close').then(([status]) => ({ status, ...output }));
  async function waitUntilReady() {
    if (await Promise.race([curlLinePrinted, exited])) throw new Error(`The server exited: ${output.stderr}`);
    const [, url] = output.stdout.match(/^Ready at (\S+)/m);
    const runCurlLine = () => JSON.parse(execSync(output.stdout.match(/^curl .*/m)[0], { stdio: 'pipe' }));
    return { url, runCurlLine, ...createTestClient(url) };
  }
  return { child, output, exited, waitUntilReady };
}

export const runNode = (args, env) => runProgram(process.execPath, args, { env: { ...process.env, ...env } });

/** Runs `reprise serve` from source. */
export const runServe = (flags, env) => runNode([resolvePackagePath('src/cli/main.ts'), 'serve', ...flags], env);
