import { execFileSync } from 'node:child_process';
import { resolvePackagePath } from '../../src/common/package-path.ts';
import { COMPILER, KERNEL_SETS } from '../../src/native/build-addon.ts';

interface PeakThroughput {
  readonly f32Gflops: number;
  readonly bf16Gflops: number;
  readonly readGBps: number;
}

/** Measures peak FLOP/s and memory bandwidth on `threadCount` threads, with the instruction set of `kernelSetName`. */
export function measurePeakThroughput(kernelSetName: string, threadCount: number): PeakThroughput {
  const executable = resolvePackagePath('build/peak-throughput');
  const { flags } = KERNEL_SETS.find(({ name }) => name === kernelSetName)!;
  const source = resolvePackagePath('bench/support/peak-throughput.cc');
  execFileSync(COMPILER, ['-std=c++17', '-O2', '-w', '-pthread', ...flags, source, '-o', executable]);
  return JSON.parse(execFileSync(executable, [String(threadCount)], { encoding: 'utf8' }));
}
