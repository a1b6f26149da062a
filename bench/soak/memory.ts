import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { computeMedian } from '../support/timing.ts';
import type { MemorySample } from './memory-probe.ts';

function computeMedianMib(samples: readonly MemorySample[], field: 'residentBytes' | 'liveBytes'): number {
  return computeMedian(samples.map((sample) => sample[field])) / 2 ** 20;
}

function sumLiveMibOverThreads(samples: readonly MemorySample[]): number {
  return Map.groupBy(samples, ({ threadId }) => threadId)
    .values()
    .reduce((sum, threadSamples) => sum + computeMedianMib(threadSamples, 'liveBytes'), 0);
}

/** A server that is started with the returned `env` logs memory samples, which `getQuarterMedians` reads. */
export function createMemoryMonitor() {
  const directory = mkdtempSync(join(tmpdir(), 'reprise-soak-'));
  process.once('exit', () => rmSync(directory, { recursive: true }));
  const logPath = join(directory, 'memory.jsonl');
  writeFileSync(logPath, '');
  const startMs = Date.now();

  /** Returns the median memory use in MiB for each quarter of the elapsed time. */
  function getQuarterMedians(): Record<'resident' | 'live', number[]> {
    const lines = readFileSync(logPath, 'utf8').split('\n').slice(0, -1);
    const quarterMs = (Date.now() - startMs) / 4;
    const samples = lines.map((line): MemorySample => JSON.parse(line));
    const quarters = [...Map.groupBy(samples, ({ timeMs }) => Math.floor((timeMs - startMs) / quarterMs)).values()];
    return {
      resident: quarters.map((quarter) => computeMedianMib(quarter, 'residentBytes')),
      live: quarters.map(sumLiveMibOverThreads),
    };
  }

  const nodeOptions = `--expose-gc --import ${import.meta.resolve('./memory-probe.ts')}`;
  return { env: { NODE_OPTIONS: nodeOptions, SOAK_MEMORY_LOG: logPath }, getQuarterMedians };
}
