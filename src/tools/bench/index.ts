export { renderTable } from '../report/table.ts';
export { StreamingClient } from './client.ts';
export { computeSpeedup } from './results.ts';
export { runBench } from './run-bench.ts';
export { createSeededTokens } from './seeded-random.ts';
