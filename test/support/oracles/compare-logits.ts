// The second half of compare_checkpoints.py: runs each checkpoint directory in the arguments on the CPU.
import { readFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { computeLogits, computeMaxAbsDifference, createPageAllocator } from '../../../bench/support/drive-runner.ts';
import { toFloat32 } from '../../../src/model/weights/float-types.ts';
import { loadRunner } from '../../../src/runner/load-runner.ts';

const MAX_DIFFERENCE = 1e-3;

function measureMaxDifference(directory) {
  const { tokens, maxModelLength } = JSON.parse(readFileSync(join(directory, 'request.json'), 'utf8'));
  const expected = toFloat32('f32', readFileSync(join(directory, 'expected-logits.f32')));
  const { runner } = loadRunner({ directory, device: 'cpu', dtype: 'f32', kvTokens: 1024, threads: 1, maxModelLength });
  try {
    const pages = createPageAllocator(runner)(tokens.length);
    const rows = computeLogits(runner, Int32Array.from(tokens), pages, { chunkTokens: 97 });
    return Math.max(...rows.map((row, index) => computeMaxAbsDifference(row, expected.subarray(index * row.length))));
  } finally {
    runner.close();
  }
}

let failureCount = 0;
for (const directory of process.argv.slice(2)) {
  try {
    const difference = measureMaxDifference(directory);
    if (!(difference < MAX_DIFFERENCE)) throw new Error(`the logits differ by up to ${difference}`);
    console.log(`ok   ${basename(directory)}: ${difference.toExponential(1)}`);
  } catch (error) {
    console.log(`FAIL ${basename(directory)}: ${error.message}`);
    failureCount++;
  }
}
process.exitCode = failureCount > 0 ? 1 : 0;
