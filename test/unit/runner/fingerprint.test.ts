import { createHash } from 'node:crypto';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { createPageAllocator, scheduleSequence } from '../../../bench/support/drive-runner.ts';
import { getPageBytes } from '../../../src/common/page-layout.ts';
import { getOrtLibraryPath, loadAddon } from '../../../src/native/addon.ts';
import { ARITHMETIC_VERSION } from '../../../src/runner/fingerprint.ts';
import { loadRunner } from '../../../src/runner/load-runner.ts';
import { QUANTIZATIONS } from '../../../src/runner/runner-options.ts';
import { computeFingerprints, copyAsOtherBuild } from '../../support/fingerprints.ts';
import { createPrompt, PAGE_SIZE } from '../../support/tiers/tiered-engine.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const loadCpuRunner = (directory, options) =>
  loadRunner({ directory, device: 'cpu', threads: 1, kvTokens: 256, computesFingerprint: true, ...options });

function computeFingerprint(options, config = {}) {
  const directory = writeTinyCheckpoint('llama');
  const path = join(directory, 'config.json');
  writeFileSync(path, JSON.stringify({ ...JSON.parse(readFileSync(path)), ...config }));
  const { runner, fingerprint } = loadCpuRunner(directory, options);
  runner.close();
  return fingerprint;
}

test('the fingerprint changes with every setting that affects KV values, and with no other', () => {
  const fingerprints = [
    ...loadAddon().kernelSets.map(({ name }) => computeFingerprint({ kernels: name })),
    ...[
      { dtype: 'f32' },
      { kvDtype: 'int8' },
      { kvDtype: 'fp8' },
      { quantize: 'int8' },
      { quantize: 'int4' },
      { quantize: 'int4', dtype: 'f32' },
    ].map((options) => computeFingerprint(options)),
    ...[{ rope_theta: 40_000 }, { rope_scaling: null }, { rms_norm_eps: 1e-6 }].map((edit) =>
      computeFingerprint({}, edit),
    ),
  ];
  expect(new Set(fingerprints).size).toBe(fingerprints.length);
  expect(computeFingerprint({ threads: 2, kvTokens: 1024 })).toBe(fingerprints[0]);
});

// Recorded with release 0.1.0. If this fails, the pages that users have stored no longer hit.
test.runIf(process.arch === 'x64').each([
  ['llama', {}, '18b9e888531c4e4036a1199928f5f773'],
  ['llama-biased', {}, '817fe4ff401a8e4a4c513561728be040'],
  ['mistral', {}, 'a8c7b5af4e9887564f24fc5fa4619da5'],
  ['qwen2', {}, 'a4d010eeb3986c583d6e301491dc6060'],
  ['qwen3', {}, 'a6002f66cc9e731cb1b6c50a372075a0'],
  ['gemma3', {}, '2fdef1fc0cf62da9565e35c369ea7bbf'],
  ['gpt2', {}, 'b26bc4b6c19db354a7c0c6f7c5904b7b'],
  ['gemma3', { dtype: 'f32' }, 'c7d617dc572289b68114972e899bc33d'],
])('%s with %j keeps its CPU fingerprint', (name, options, expected) => {
  const { runner, fingerprint } = loadCpuRunner(writeTinyCheckpoint(name), { kernels: 'portable', ...options });
  runner.close();
  expect(fingerprint.slice(0, expected.length)).toBe(expected);
});

test('--quantize does not share the pages of release 0.1.0, which did not quantize activations', () => {
  const options = { kernels: 'portable', quantize: 'int4', kvDtype: 'int8' };
  const { runner, fingerprint } = loadCpuRunner(writeTinyCheckpoint('llama'), options);
  runner.close();
  expect(fingerprint).not.toMatch(/^1ad7153f5ce2d7e6a77508d7c3747dd2/);
});

test('another ONNX Runtime build changes the CPU fingerprint only where that library computes KV values', async () => {
  const ortLibrary = copyAsOtherBuild(getOrtLibraryPath(), createTempDirectory());
  const optionSets = ['llama', 'gpt2', 'gemma3'].map((name) => ({
    directory: writeTinyCheckpoint(name),
    device: 'cpu',
  }));
  const [bundled, other] = await Promise.all([
    computeFingerprints(optionSets),
    computeFingerprints(optionSets.map((options) => ({ ...options, ortLibrary }))),
  ]);
  expect(other.map((fingerprint, index) => fingerprint === bundled[index])).toEqual([true, true, false]);
});

// If this fails, stored pages no longer match computed ones: increment ARITHMETIC_VERSION, and record the new digest.
test.runIf(process.arch === 'x64').each([
  ['unquantized', [['llama'], ['gemma3', { kvDtype: 'int8' }], ['gpt2', { dtype: 'f32' }]], 'd6568a37b6503d4d'],
  ['quantized', QUANTIZATIONS.map((quantize) => ['llama', { quantize }]), 'da2476d072027b5f'],
])('KV values of %s weights match the digest recorded for ARITHMETIC_VERSION', (_, models, expected) => {
  const digest = createHash('sha256');
  for (const [name, options] of models) {
    const { runner } = loadCpuRunner(writeTinyCheckpoint(name), { kernels: 'portable', ...options });
    const tokens = Int32Array.from(createPrompt(1, PAGE_SIZE));
    const sequence = scheduleSequence(runner.limits, createPageAllocator(runner)(PAGE_SIZE), tokens, 0, 1);
    runner.submit({ pageCopies: [], sequences: [sequence] });
    const { transfer } = runner;
    const page = new Uint8Array(getPageBytes(transfer.layout));
    const block = { fullPage: sequence.pages[0], windowPages: sequence.window?.blocks[0].pages };
    if (transfer.groups) transfer.groups.readBlock(block, page);
    else transfer.read(block.fullPage, page);
    digest.update(page);
    runner.close();
  }
  expect([ARITHMETIC_VERSION, digest.digest('hex').slice(0, 16)]).toEqual([1, expected]);
});
