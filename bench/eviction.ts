// Hit rates of the learned eviction policy and of LRU: node bench/eviction.ts [TRACE...]
// Replays each Mooncake-format trace in full and by halves, or synthetic workloads if none is given.
import { basename } from 'node:path';
import { readMooncakeTrace, type TraceRequest } from '../src/observability/trace/mooncake.ts';
import { TraceReplay } from '../src/tools/simulate/replay.ts';
import { generateWorkload, WORKLOAD_NAMES } from './support/eviction-workloads.ts';
import { printMarkdownRow } from './support/tables.ts';

const REQUEST_COUNT = 3000;
/** The benchmark fails if LRU is ahead by more percentage points than this. */
const MAX_REGRESSION_POINTS = 0.5;
const paths = process.argv.slice(2);
const kibiTokenCounts = paths.length > 0 ? [256, 1024, 2048, 4096, 8192, 16_384] : [32, 64, 128, 256, 512, 1024, 4096];

async function* loadTraces(): AsyncGenerator<[name: string, requests: readonly TraceRequest[]]> {
  if (paths.length === 0) for (const name of WORKLOAD_NAMES) yield [name, generateWorkload(name, REQUEST_COUNT)];
  for (const path of paths) {
    const requests = await readMooncakeTrace(path);
    const middle = requests.length >> 1;
    yield [basename(path), requests];
    yield ['first half', requests.slice(0, middle)];
    yield ['second half', requests.slice(middle)];
  }
}

const headings = kibiTokenCounts.map((count) => (count < 1024 ? `${count}Ki` : `${count / 1024}Mi`));
printMarkdownRow(['Hit rate in percent, learned / LRU', ...headings]);
printMarkdownRow(Array<string>(1 + headings.length).fill('---'));
let minGainPoints = Infinity;
for await (const [name, requests] of loadTraces()) {
  const replay = new TraceReplay(requests);
  const cells = kibiTokenCounts.map((count) => {
    const learnedPercent = 100 * replay.computeHitRate(1024 * count, 'learned');
    const lruPercent = 100 * replay.computeHitRate(1024 * count, 'lru');
    minGainPoints = Math.min(minGainPoints, learnedPercent - lruPercent);
    return `${learnedPercent.toFixed(1)} / ${lruPercent.toFixed(1)}`;
  });
  printMarkdownRow([name, ...cells]);
}
console.log(`\nThe minimum gain over LRU is ${minGainPoints.toFixed(2)} points.`);
if (minGainPoints < -MAX_REGRESSION_POINTS) process.exitCode = 1;
