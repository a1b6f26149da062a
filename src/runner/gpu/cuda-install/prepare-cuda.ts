import { SetupError } from '../../../common/errors.ts';
import { readModelSpec } from '../../../model/read-model-spec.ts';
import { selectDevice } from '../../load-runner.ts';
import type { RunnerOptions } from '../../runner-options.ts';
import { detectCuda } from '../cuda/cuda-diagnostics.ts';
import { formatMissingWheels, getInstallDirectory, isOnlyNvrtc, type Wheel } from '../cuda/cuda-wheels.ts';
import { findWeightKernelFeature } from '../cuda/weight-kernel-features.ts';
import { getCpuOnlyFlag } from '../load-gpu-runner.ts';
import type { InstallOptions } from './install-wheels.ts';

/**
 * Downloads the wheels that a usable GPU lacks, if `options` would select CUDA. Returns notes for the start-up summary.
 * Throws if the GPU cannot serve without a download that failed, or if `--device cuda` cannot run.
 */
export async function prepareCuda(
  options: Omit<RunnerOptions, 'directory'>,
  onProgress?: InstallOptions['onProgress'],
): Promise<string[]> {
  const { ortLibrary } = options;
  const missingWheels = selectsCuda(options) ? detectCuda({ ortLibrary, stopEarly: true }).missingWheels : [];
  const notes: string[] = [];
  const failure = await installMissingWheels(missingWheels, onProgress);
  if (failure) {
    const message = formatMissingWheels(failure.wheels, getInstallDirectory(), failure.cause);
    if (!isOnlyNvrtc(failure.wheels)) throw new SetupError(message);
    notes.push(message);
  }
  if (options.device === 'cuda') selectDevice(options);
  return notes;
}

/** If `prepareCuda` could not install NVRTC and the checkpoint cannot run without it, tries again or throws. */
export async function prepareWeightKernels(options: RunnerOptions, onProgress?: InstallOptions['onProgress']) {
  if (!selectsCuda(options)) return;
  const { ortLibrary, quantize, directory, maxModelLength, configOverrides } = options;
  const { missingWheels } = detectCuda({ ortLibrary, stopEarly: true });
  if (missingWheels.length === 0) return;
  if (!quantize && !findWeightKernelFeature(readModelSpec(directory, maxModelLength, configOverrides))) return;
  const failure = await installMissingWheels(missingWheels, onProgress);
  if (!failure) return;
  const summary = 'NVRTC, which quantized weights and experts need on CUDA, is not installed.';
  throw new SetupError(formatMissingWheels(failure.wheels, getInstallDirectory(), failure.cause, summary));
}

function selectsCuda(options: Omit<RunnerOptions, 'directory'>): boolean {
  const { device = 'auto' } = options;
  return (device === 'auto' || device === 'cuda') && !getCpuOnlyFlag(options);
}

/** Returns the failure, if there is one. */
async function installMissingWheels(wheels: readonly Wheel[], onProgress: InstallOptions['onProgress']) {
  if (wheels.length === 0) return undefined;
  // Most starts download nothing, and need not load an HTTP client.
  const { installWheels } = await import('./install-wheels.ts');
  return installWheels(wheels, { directory: getInstallDirectory(), env: process.env, onProgress });
}
