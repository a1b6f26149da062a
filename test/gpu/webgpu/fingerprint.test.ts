import { expect, test } from 'vitest';
import { getOrtLibraryPath } from '../../../src/native/addon.ts';
import { computeFingerprints, copyAsOtherBuild } from '../../support/fingerprints.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

test("WebGPU's fingerprint depends on the ONNX Runtime build", async () => {
  const options = { directory: writeTinyCheckpoint('llama'), device: 'webgpu' };
  const ortLibrary = copyAsOtherBuild(getOrtLibraryPath(), createTempDirectory());
  const [first, second] = await computeFingerprints([options, options]);
  const [other] = await computeFingerprints([{ ...options, ortLibrary }]);
  expect(second).toBe(first);
  expect(other).not.toBe(first);
});
