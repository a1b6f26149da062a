// Preloaded into servers on the stubs. Emulating a self-test takes seconds and most servers request the same ones, so the
// output of one that passed is kept in the directory CUDA_STUB_SELF_TEST_CACHE, which lasts for one run of the suite.
import childProcess from 'node:child_process';
import { hash, randomUUID } from 'node:crypto';
import { existsSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { syncBuiltinESMExports } from 'node:module';
import { join } from 'node:path';

const { spawnSync } = childProcess;

childProcess.spawnSync = (command, args, options) => {
  if (!args?.[0]?.endsWith('self-test/main.ts')) return spawnSync(command, args, options);
  // The request's `runtimeLibrary` is each test file's own copy of the stubs.
  const { specs, compiler } = JSON.parse(args[1]);
  const key = hash('sha256', JSON.stringify([specs, compiler, process.env.CUDA_STUB_KERNEL_EDITS]));
  const path = join(process.env.CUDA_STUB_SELF_TEST_CACHE, key);
  if (existsSync(path)) return { status: 0, stdout: readFileSync(path, 'utf8') };
  const result = spawnSync(command, args, options);
  if (result.status === 0 && !result.stdout.includes('{"failure"')) {
    const partialPath = `${path}.${randomUUID()}`;
    writeFileSync(partialPath, result.stdout);
    renameSync(partialPath, path);
  }
  return result;
};
syncBuiltinESMExports();
