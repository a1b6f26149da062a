import { spawn, spawnSync } from 'node:child_process';
import { createInterface } from 'node:readline';

interface UtilizationSample {
  readonly timeMs: number;
  /** The fraction of the sample window in which any kernel was running. NaN if nvidia-smi printed no number. */
  readonly utilization: number;
}

/** A sample covers up to this much time before `timeMs`. */
const SAMPLE_WINDOW_MS = 1000;

function getQueryArguments(fields: string): string[] {
  const gpuId = process.env.CUDA_VISIBLE_DEVICES?.split(',')[0] || '0';
  return [`--id=${gpuId}`, `--query-gpu=${fields}`, '--format=csv,noheader'];
}

/** Returns the GPU's name, memory size and driver version, or undefined if there is no GPU. */
export function describeGpu(): string | undefined {
  const args = getQueryArguments('name,memory.total,driver_version');
  const { status, stdout } = spawnSync('nvidia-smi', args, { encoding: 'utf8', timeout: 10_000 });
  return status === 0 ? stdout.trim() : undefined;
}

/** Samples GPU utilization until it is disposed of. nvidia-smi runs in the stage's process group, so it cannot outlive it. */
export function monitorGpu() {
  const samples: UtilizationSample[] = [];
  const args = [...getQueryArguments('utilization.gpu'), '--loop-ms=100'];
  const child = spawn('nvidia-smi', args, { stdio: ['ignore', 'pipe', 'inherit'] });
  child.on('error', (error) => console.error(`Cannot read GPU utilization: ${error.message}`));
  createInterface(child.stdout).on('line', (line) =>
    samples.push({ timeMs: performance.now(), utilization: Number.parseFloat(line) / 100 }),
  );
  return {
    [Symbol.dispose]: () => void child.kill(),
    getIdleFraction: (startMs: number, endMs: number) => computeIdleFraction(samples, startMs, endMs),
  };
}

/** Averages the samples whose window lies within `startMs` to `endMs`. Undefined if there are none. */
export function computeIdleFraction(samples: readonly UtilizationSample[], startMs: number, endMs: number) {
  const utilizations = samples
    .filter(({ timeMs, utilization }) => timeMs >= startMs + SAMPLE_WINDOW_MS && timeMs <= endMs && utilization >= 0)
    .map(({ utilization }) => utilization);
  return utilizations.length > 0 ? 1 - utilizations.reduce((a, b) => a + b) / utilizations.length : undefined;
}
