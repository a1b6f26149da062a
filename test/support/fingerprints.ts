import { appendFileSync, copyFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { resolvePackagePath } from '../../src/common/package-path.ts';
import { runNode } from './serve-process.ts';

/** Copies a shared library into `outputDirectory` with one more byte, which the loader ignores. Returns the copy's path. */
export function copyAsOtherBuild(path, outputDirectory) {
  const copyPath = join(outputDirectory, basename(path));
  copyFileSync(path, copyPath);
  appendFileSync(copyPath, '\0');
  return copyPath;
}

/** One fingerprint for each set of runner options, from a new process, since a process loads each library once. */
export async function computeFingerprints(optionSets, env) {
  const script = `
    const { loadRunner } = await import(${JSON.stringify(resolvePackagePath('src/runner/load-runner.ts'))});
    for (const options of ${JSON.stringify(optionSets)}) {
      const { runner, fingerprint } = loadRunner({ computesFingerprint: true, cudaGraphs: false, kvTokens: 1024, ...options });
      console.log('fingerprint', fingerprint);
      runner.close();
    }`;
  const { status, stdout, stderr } = await runNode(['--input-type=module', '-e', script], env).exited;
  if (status !== 0) throw new Error(`loadRunner exited with status ${status}: ${stderr}`);
  return stdout.match(/(?<=^fingerprint )[0-9a-f]{64}$/gm);
}
