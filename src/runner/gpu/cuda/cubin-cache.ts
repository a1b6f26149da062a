import { createHash, randomUUID } from 'node:crypto';
import { mkdirSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { gunzipSync, gzipSync } from 'node:zlib';
import { getUserCacheDirectory } from '../../../common/cache-directory.ts';
import { requireAddon } from '../../../native/addon.ts';
import type { CudaCompiler } from './cuda-diagnostics.ts';
import { generateSource, getArchitecture, type KernelModule } from './kernel-module.ts';

/** The cubin for `module`, from the disk cache. NVRTC is loaded only on a cache miss. */
export function getCubin(module: KernelModule, compiler: CudaCompiler): Uint8Array {
  const [source, architecture] = [generateSource(module), getArchitecture(module.spec)];
  const key = createHash('sha256').update(JSON.stringify([compiler.sha256, architecture, source]));
  const path = join(getUserCacheDirectory(process.env), 'kernels', `${key.digest('hex')}.cubin.gz`);
  try {
    // gzip's checksum rejects a corrupt entry.
    return gunzipSync(readFileSync(path));
  } catch {
    const addon = requireAddon();
    // NVRTC opens this library by soname, and does not search its own directory.
    addon.openLibrary(compiler.builtinsLibrary);
    const cubin = addon.compileCuda(compiler.library, source, architecture);
    storeCubin(path, cubin);
    return cubin;
  }
}

function storeCubin(path: string, cubin: Uint8Array): void {
  const temporaryPath = `${path}.${randomUUID()}`;
  try {
    mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
    writeFileSync(temporaryPath, gzipSync(cubin));
    renameSync(temporaryPath, path);
  } catch {
    // A read-only or full disk only costs a compilation at each start.
  }
}
