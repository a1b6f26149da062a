// Experts and quantized weights through the real NVRTC and the real provider. test/gpu/cuda-kernels checks results.
import { cpSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { createByteTokenizerFiles } from '../../../bench/support/model/byte-tokenizer.ts';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import { filterMatching, listCaptures, runServeOnStubs, startDryServer } from '../../support/cuda-dry/dry-server.ts';
import { getQuantizedDirectory } from '../../support/quantized-models.ts';
import { sampleSweep } from '../../support/sweep.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const TURING_ENV = { CUDA_STUB_CAPABILITY: '75' };

function writeServableFixture(name) {
  const directory = createTempDirectory();
  cpSync(getQuantizedDirectory(name), directory, { recursive: true });
  for (const [file, json] of Object.entries(createByteTokenizerFiles(readModelSpec(directory).vocabularySize))) {
    writeFileSync(join(directory, file), JSON.stringify(json));
  }
  return directory;
}

test.each(
  sampleSweep(
    [
      ['experts with a gated shared expert', () => writeTinyCheckpoint('qwen3_5_moe'), {}, 'bf16, fused', 2],
      [
        'GPTQ experts on Turing',
        () => writeServableFixture('qwen3_moe.gptq-desc-act'),
        TURING_ENV,
        'f16, ONNX Runtime',
        1,
      ],
    ],
    2,
  ),
)('%s are captured without synchronization', async (_, writeCheckpoint, env, description, layerCount) => {
  const server = await startDryServer(writeCheckpoint(), [], env);
  expect(server.stdout).toContain(`cuda, ${description} kernels`);
  expect(server.stdout).not.toContain('failed the self-test');
  const startupCalls = server.takeCalls();
  const captures = listCaptures(startupCalls);
  expect(filterMatching(captures.flat(), /Synchronize|Malloc|toHost|toDevice/)).toEqual([]);
  for (const calls of captures) expect(filterMatching(calls, /^kernel combineExperts/)).toHaveLength(layerCount);
  // The last capture is for one token, which `selectExperts` groups itself.
  expect(filterMatching(captures.at(-1), /^kernel groupPairs/)).toEqual([]);

  expect((await server.complete('a'.repeat(600))).usage.completion_tokens).toBe(5);
  const requestCalls = server.takeCalls();
  expect(filterMatching(requestCalls, /^cudaGraphLaunch/)).toHaveLength(4);
  expect(filterMatching([...startupCalls, ...requestCalls], /invalidLaunch/)).toEqual([]);
  expect(filterMatching(requestCalls, /Malloc/)).toEqual([]);
  expect(await server.stop()).toBe(0);
});

test('a model with experts does not start if their kernels fail the self-test', async () => {
  const env = { CUDA_STUB_KERNEL_EDITS: JSON.stringify({ expert: ['weights[pair] * values', '2 * values'] }) };
  const { status, stderr } = await runServeOnStubs(writeTinyCheckpoint('qwen3_5_moe'), [], env).exited;
  expect(stderr).toMatch(/experts cannot run: .* routing kernels failed the self-test: combine .* Use --device cpu/);
  expect(status).toBe(1);
});
