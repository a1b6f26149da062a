import { expect, test } from 'vitest';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { STUB_ENV } from '../../support/cuda-dry/dry-server.ts';
import { runNode } from '../../support/serve-process.ts';

/** The model does not exist, so a run that goes on to load it fails. */
const runGpuSuites = (env) =>
  runNode([resolvePackagePath('test/gpu/hardware/main.ts'), 'no-such-model'], { ...STUB_ENV, ...env }).exited;

test('without a GPU, test:gpu prints one line and succeeds', async () => {
  const stdout = expect.stringMatching(/^Skipped the GPU suites: .*\n$/);
  expect(await runGpuSuites({ CUDA_STUB_DEVICES: '0' })).toEqual({ status: 0, stdout, stderr: '' });
});

test('with a GPU that cannot be used, test:gpu fails and reports the cause', async () => {
  const stderr = expect.stringContaining('the driver is too old');
  expect(await runGpuSuites({ CUDA_STUB_DRIVER_VERSION: '12080' })).toEqual({ status: 1, stdout: '', stderr });
});
