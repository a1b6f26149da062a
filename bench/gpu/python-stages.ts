// Reference measurements that use the host's PyTorch. They are skipped if it is not installed.
import { spawnSync } from 'node:child_process';
import { resolvePackagePath } from '../../src/common/package-path.ts';
import type { StageJob } from './job.ts';

const PYTHON = process.env.PYTHON || 'python3';

export function hasPythonModules(modules: string[]): boolean {
  const probe = 'import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))';
  return spawnSync(PYTHON, ['-c', probe, ...modules]).status === 0;
}

/** Runs `script` with `input` as JSON on stdin and parses its last line. */
export function runPythonScript<Result>(job: StageJob, script: string, input: object): Result {
  const { status, signal, stdout } = spawnSync(PYTHON, [resolvePackagePath(`bench/gpu/${script}`)], {
    input: JSON.stringify({ device: job.gpu ? 'cuda' : 'cpu', ...input }),
    stdio: ['pipe', 'pipe', 'inherit'],
    encoding: 'utf8',
  });
  if (status !== 0) throw new Error(`${script} exited with ${signal ?? `status ${status}`}.`);
  return JSON.parse(stdout.trim().split('\n').at(-1)!);
}

export function measurePeakGemm(job: StageJob): void {
  if (hasPythonModules(['torch'])) {
    const { teraflops } = runPythonScript<{ teraflops: number }>(job, 'matrix_peak.py', { size: job.sizes.matrixSize });
    job.record({ peakTeraflops: teraflops });
  } else job.record({ skipped: `Requires torch in ${PYTHON}. Set PYTHON to use another interpreter.` });
}
