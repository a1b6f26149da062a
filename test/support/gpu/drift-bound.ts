// The tolerance for logprobs, in multiples of the KL divergence that bf16 arithmetic causes in the model under test.
import assert from 'node:assert/strict';
import { computeLogits, computeMeanKl, createPageAllocator } from '../../../bench/support/drive-runner.ts';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import { fromFloat32, toFloat32 } from '../../../src/model/weights/float-types.ts';
import { requireAddon } from '../../../src/native/addon.ts';
import { loadRunner } from '../../../src/runner/load-runner.ts';
import { computeTopKl, pairGeneratedRows } from './divergence.ts';
import { createPrompt, RECORDED } from './prompts.ts';
import { cpuThreadCount, modelDirectory, reduced } from './settings.ts';

/**
 * Two bf16 runs can be twice the drift apart, and a mean over 16 rows can be twice the text's. A single row's KL has a
 * long tail: in transformers it reaches 17 times the default model's drift on these prompts.
 */
const [MEAN_KL_FACTOR, MAX_KL_FACTOR] = [4, 100];
/**
 * From the CPU's bf16 drift to a GPU's, which rounds every activation too. The CPU rounds only the KV of a bf16
 * checkpoint, and the weights as well of any other. Calibrated against transformers on SmolLM2-135M and GPT-2.
 */
const ACTIVATION_FACTORS = { bf16: 30, f16: 3, f32: 3 };
const CALIBRATION_TOKENS = reduced ? 64 : 192;

function computeCpuLogits(dtype, tokens) {
  const options = { directory: modelDirectory, device: 'cpu', dtype, kvTokens: tokens.length, threads: cpuThreadCount };
  // That kernel set would round some activations, which the factors already count.
  const kernels = requireAddon().kernelSets.find(({ name }) => name !== 'avx512-bf16').name;
  const { runner } = loadRunner({ ...options, kernels });
  try {
    return computeLogits(runner, tokens, createPageAllocator(runner)(tokens.length));
  } finally {
    runner.close();
  }
}

/** The mean KL from f32 that a GPU's bf16 should have. Its logits are bf16 too, which can be the larger part. */
function estimateBf16Drift() {
  const tokens = Int32Array.from(createPrompt(0, CALIBRATION_TOKENS));
  const [exact, rounded] = ['f32', 'bf16'].map((dtype) => computeCpuLogits(dtype, tokens));
  const roundedLogits = exact.map((row) => toFloat32('bf16', fromFloat32('bf16', row)));
  const activationFactor = ACTIVATION_FACTORS[readModelSpec(modelDirectory).tokenEmbedding.type];
  return activationFactor * computeMeanKl(exact, rounded) + computeMeanKl(exact, roundedLogits);
}

export const isRecordedModel = modelDirectory.includes(RECORDED.model.split('/')[1]);
const bf16Drift = isRecordedModel ? RECORDED.drift.bf16MeanKl : estimateBf16Drift();
const formatKl = (kl) => kl.toExponential(1);
console.log(
  `bf16 drift: mean KL ${formatKl(bf16Drift)}, ${isRecordedModel ? 'by transformers' : 'estimated on the CPU'}`,
);

/** Prints the divergence of [expected, actual] row pairs, and then asserts that bf16 explains it. */
export function assertWithinDrift(label, rowPairs) {
  const divergences = rowPairs.map(([expected, actual]) => computeTopKl(expected, actual));
  const mean = divergences.reduce((a, b) => a + b) / divergences.length;
  const max = Math.max(...divergences);
  const [meanBound, maxBound] = [MEAN_KL_FACTOR * bf16Drift, MAX_KL_FACTOR * bf16Drift];
  const summary =
    `${label}: ${divergences.length} rows, mean KL ${formatKl(mean)} (bound ${formatKl(meanBound)}), ` +
    `max KL ${formatKl(max)} at row ${divergences.indexOf(max)} (bound ${formatKl(maxBound)})`;
  console.log(summary);
  assert.ok(mean <= meanBound && max <= maxBound, summary);
}

/** The same for two lists of greedy generations. How many differ is only printed. */
export function assertGenerationsWithinDrift(label, expected, actual) {
  assert.equal(actual.length, expected.length);
  const changedCount = expected.filter(({ tokens }, index) => String(tokens) !== String(actual[index].tokens)).length;
  assertWithinDrift(
    `${label}, ${changedCount} of ${expected.length} greedy outputs differ`,
    expected.flatMap((generation, index) => pairGeneratedRows(generation, actual[index])),
  );
}

/** For generations of one server. Only the provider's kernels are not batch-invariant, and may differ by rounding. */
export function assertGenerationsMatch(kernelSet, label, expected, actual) {
  assertGenerationsWithinDrift(`${kernelSet.name}: ${label}`, expected, actual);
  const listOutputs = (generations) => generations.map(({ tokens, rows }) => ({ tokens, rows }));
  if (kernelSet.fusedKernels) assert.deepEqual(listOutputs(actual), listOutputs(expected));
}
