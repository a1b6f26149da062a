// Runs NVRTC and nvdisasm.
import { execFile } from 'node:child_process';
import { mkdtempDisposable, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { installDisassembler } from './tool-wheels.ts';

let disassembler;

async function runProgram(path, args, input) {
  const result = promisify(execFile)(path, args, { encoding: 'buffer', maxBuffer: Number.POSITIVE_INFINITY });
  result.child.stdin.end(input);
  return (await result).stdout;
}

/** Returns the cubin. A child process keeps NVRTC releases, which share a soname, apart, and lets them run in parallel. */
export function compileSource({ library, builtinsLibrary }, source, architecture) {
  const script = join(import.meta.dirname, 'compile-main.ts');
  return runProgram(process.execPath, [script, library, builtinsLibrary, architecture], source);
}

export async function disassembleCubin(cubin) {
  disassembler ??= installDisassembler();
  await using directory = await mkdtempDisposable(join(tmpdir(), 'reprise-sass-'));
  const path = join(directory.path, 'kernels.cubin');
  await writeFile(path, cubin);
  return String(await runProgram(await disassembler, ['--no-dataflow', path]));
}
