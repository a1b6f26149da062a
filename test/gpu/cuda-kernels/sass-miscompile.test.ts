// The SASS check against a real compiler fault, in a source of its own so that no change to the kernels can hide it.
import { readFileSync } from 'node:fs';
import { expect, test } from 'vitest';
import { findViolations } from '../../support/cuda-kernels/sass/find-violations.ts';
import { installFaultyCompiler, installPinnedCompiler } from '../../support/cuda-kernels/sass/tool-wheels.ts';
import { compileSource } from '../../support/cuda-kernels/sass/toolchain.ts';
import { IS_FULL_SWEEP } from '../../support/sweep.ts';

const SOURCE = readFileSync(new URL('../../support/cuda-kernels/sass/query-overwrite.cu', import.meta.url), 'utf8');
const EXPECTATIONS = { attend: { threadsPerBlock: 128, residentBlocks: 1 } };
/** Includes a download. */
const TIMEOUT_MS = 300_000;

test.runIf(IS_FULL_SWEEP)(
  'rejects the output of NVRTC 13.0.88, which overwrites all 16 query registers',
  {
    timeout: TIMEOUT_MS,
  },
  async () => {
    const cubin = await compileSource(await installFaultyCompiler(), SOURCE, 'sm_90a');
    expect(cubin.includes('V13.0.88')).toBe(true);
    const violation = {
      kernel: 'attend',
      rule: 'overwritten-operand',
      message: expect.stringMatching(/must hold the query fragment .* can come from .*F2FP/),
    };
    expect(await findViolations(cubin, EXPECTATIONS)).toEqual(Array(16).fill(violation));
  },
);

test.runIf(IS_FULL_SWEEP)(
  'accepts the output of the pinned NVRTC for the same source',
  { timeout: TIMEOUT_MS },
  async () => {
    const cubin = await compileSource(await installPinnedCompiler(), SOURCE, 'sm_90a');
    expect(await findViolations(cubin, EXPECTATIONS)).toEqual([]);
  },
);
