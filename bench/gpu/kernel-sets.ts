// The two sets of CUDA kernels, and assertions that a runner uses the set that its results are attributed to.
import { readModelSpec } from '../../src/model/read-model-spec.ts';
import type { StageJob } from './job.ts';

export interface KernelSet {
  readonly name: string;
  /** The expected value of `RunnerDescription.kernels`. */
  readonly reportedName: string;
  readonly fusedKernels: boolean;
}

/** The fields of `RunnerDescription` that a server also prints at startup. */
export interface KernelDescription {
  readonly device?: string;
  readonly kernels?: string;
  readonly notes: readonly string[];
}

export const FUSED: KernelSet = { name: 'fused', reportedName: 'fused', fusedKernels: true };
/** The kernels of ONNX Runtime's CUDA execution provider. */
export const PROVIDER: KernelSet = { name: 'provider', reportedName: 'ONNX Runtime', fusedKernels: false };
export const KERNEL_SETS = [FUSED, PROVIDER];

/** The kernel sets that run the checkpoint in `directory`. The provider's run neither Qwen3.5 nor Gemma 4. */
export function listKernelSets(directory: string): KernelSet[] {
  const { layers } = readModelSpec(directory);
  return layers.some(({ mixer }) => mixer.kind === 'gated-delta-net' || mixer.valueNorm) ? [FUSED] : KERNEL_SETS;
}

/** Throws unless `description` reports `device` and, on CUDA, `kernelSet`. */
export function assertKernelSet(description: KernelDescription, device: string, kernelSet: KernelSet): void {
  const expected = device === 'cuda' ? `${kernelSet.reportedName} kernels on cuda` : device;
  const actual = description.device === 'cuda' ? `${description.kernels} kernels on cuda` : description.device;
  if (actual !== expected) throw new Error([`Expected ${expected}, got ${actual}.`, ...description.notes].join(' '));
}

/** A fallback to a simpler kernel variant still reports `fused`, so only these notes reveal it. */
export function findSelfTestFailures({ notes }: KernelDescription): string[] {
  return notes.filter((note) => note.includes('failed the self-test'));
}

/** Fails the stage on any fallback. It does not throw for a simpler variant, so that measurements continue. */
export function checkKernelSet(
  { device, record }: Pick<StageJob, 'record'> & { readonly device: string },
  description: KernelDescription,
  kernelSet: KernelSet,
  modelName: string,
): void {
  for (const note of findSelfTestFailures(description)) record({ error: `${modelName}: ${note}` });
  assertKernelSet(description, device, kernelSet);
}
