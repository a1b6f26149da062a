// An MTP head's graphs on the real provider. No kernel runs: test/gpu/cuda-kernels checks the drafts.
import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { filterMatching, listCaptures, listDeviceToHostBytes, STUB_ENV } from '../../support/cuda-dry/dry-server.ts';
import { MTP_MODEL_NAMES } from '../../support/mtp.ts';
import { selectSweep } from '../../support/sweep.ts';
import { createTempDirectory, writeMtpCheckpoint } from '../../support/tiny-models.ts';

const SCRIPT = join(import.meta.dirname, '../../support/cuda-dry/run-draft-step.ts');
const countLaunches = (calls, name) => filterMatching(calls, new RegExp(`^kernel ${name}`)).length;

test.each(selectSweep(['qwen3_5'], MTP_MODEL_NAMES))('%s: draft passes replay graphs, without a wait', (name) => {
  const env = { ...process.env, ...STUB_ENV, CUDA_STUB_LOG: join(createTempDirectory(), 'calls.log') };
  const output = execFileSync(process.execPath, [SCRIPT, writeMtpCheckpoint(name)], { env, maxBuffer: 2 ** 28 });
  const { notes, startupCalls, stepCalls, draftCount } = JSON.parse(output);
  expect(notes.join()).not.toMatch(/MTP head is not used|Batch invariance/);
  expect(filterMatching(startupCalls, /invalidLaunch/)).toEqual([]);
  const captures = listCaptures(startupCalls);
  expect(filterMatching(captures.flat(), /Synchronize|Malloc|toHost|toDevice/)).toEqual([]);
  const [decoderCalls, draftCalls] = [captures[0], captures.at(-1)];
  // The decoder graph writes the head's KV, and does not attend to it.
  expect(countLaunches(decoderCalls, 'qkNormRopeAndCache') - countLaunches(decoderCalls, 'pagedAttention(M64)?@')).toBe(
    1,
  );
  expect(countLaunches(decoderCalls, 'storeHiddenStates')).toBe(1);
  expect(['pagedAttention(M64)?@', 'selectDraftTokens'].map((kernel) => countLaunches(draftCalls, kernel))).toEqual([
    1, 1,
  ]);

  expect(draftCount).toBe(6);
  const orderedCalls = filterMatching(stepCalls, /GraphLaunch|toHost|Synchronize|Malloc|^cublas/);
  expect(orderedCalls.map((call) => call.split(' ')[0])).toEqual([
    ...Array(4).fill('cudaGraphLaunch'),
    'cudaMemcpyAsync',
    'cudaGraphLaunch',
    'cudaEventSynchronize',
  ]);
  // The step's tokens, padded to a bucket.
  expect(listDeviceToHostBytes(stepCalls)).toEqual([16 * Int32Array.BYTES_PER_ELEMENT]);
});
