import { execFileSync } from 'node:child_process';
import { join } from 'node:path';

/** Compiles cupti-stub.c in `directory`, and returns the library's path. */
export function buildCuptiStub(directory) {
  const path = join(directory, 'libcupti.so.13');
  execFileSync(process.env.CC ?? 'cc', ['-shared', '-fPIC', '-o', path, join(import.meta.dirname, 'cupti-stub.c')]);
  return path;
}
