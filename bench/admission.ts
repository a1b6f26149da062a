// The default admission and eviction against `--admission arrival --eviction lru`, on a virtual clock:
// node bench/admission.ts [cpu|gpu] [seed count]
import { buildAgentSessions } from '../src/tools/bench/agent-sessions.ts';
import { createArray } from './support/arrays.ts';
import {
  CPU_DEVICE,
  GPU_DEVICE,
  type SimulationOptions,
  simulateSessions,
  summarizeRequests,
} from './support/session-simulator.ts';
import { printMarkdownRow } from './support/tables.ts';

const SESSION_COUNT = 8;
const WORKING_SET_RATIOS = [0.5, 1, 2, 4];
const SETUPS = {
  cpu: { device: CPU_DEVICE, poolTokens: 4096, thinkTimesMs: [200, 1000, 2000, 8000] },
  gpu: { device: GPU_DEVICE, poolTokens: 2 ** 19, thinkTimesMs: [1000, 6000, 30_000] },
};

const [setupName = 'cpu', seedCount = '10'] = process.argv.slice(2);
if (setupName !== 'cpu' && setupName !== 'gpu') throw new Error(`Expected cpu or gpu, got "${setupName}".`);
const { device, poolTokens, thinkTimesMs } = SETUPS[setupName];

/** The sum of the total times, and the longest TTFT, over all seeds. */
function measureSessions(ratio: number, thinkTimeMs: number, options: Partial<SimulationOptions>) {
  const shape = { sessionCount: SESSION_COUNT, historyTokens: (ratio * poolTokens) / SESSION_COUNT, thinkTimeMs };
  const summaries = createArray(Number(seedCount), (index) => {
    const sessions = buildAgentSessions(shape, `${index + 1}/sessions`, '').map((turns) => ({ turns }));
    return summarizeRequests(simulateSessions(sessions, { device, poolTokens, ...options }).requests);
  });
  return {
    totalMs: summaries.reduce((sum, { totalMs }) => sum + totalMs, 0),
    maxTtftMs: Math.max(...summaries.map(({ maxTtftMs }) => maxTtftMs)),
  };
}

console.log("Speedup, and in parentheses the longest TTFT as a multiple of the baseline's.\n");
printMarkdownRow(['Working set', ...thinkTimesMs.map((thinkTimeMs) => `Think time ${thinkTimeMs / 1000} s`)]);
printMarkdownRow(createArray(1 + thinkTimesMs.length, () => '---'));
for (const ratio of WORKING_SET_RATIOS) {
  const cells = thinkTimesMs.map((thinkTimeMs) => {
    const baseline = measureSessions(ratio, thinkTimeMs, { eviction: 'lru', admission: 'arrival' });
    const { totalMs, maxTtftMs } = measureSessions(ratio, thinkTimeMs, {});
    return `${(baseline.totalMs / totalMs).toFixed(2)} (${(maxTtftMs / baseline.maxTtftMs).toFixed(1)})`;
  });
  printMarkdownRow([`${ratio} × pool`, ...cells]);
}
