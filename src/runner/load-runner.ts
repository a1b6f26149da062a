import { SetupError } from '../common/errors.ts';
import type { ModelSpec } from '../model/model-spec.ts';
import { readModelSpec } from '../model/read-model-spec.ts';
import { loadAddon } from '../native/addon.ts';
import { loadCpuRunner } from './cpu/load-cpu-runner.ts';
import { scopeFingerprint } from './fingerprint.ts';
import { type CudaSetup, detectCuda, formatDiagnostics } from './gpu/cuda/cuda-diagnostics.ts';
import { formatMissingWheels, getInstallDirectory } from './gpu/cuda/cuda-wheels.ts';
import { findWeightKernelFeature } from './gpu/cuda/weight-kernel-features.ts';
import { getCpuOnlyFlag, loadCudaRunner, loadWebGpuRunner } from './gpu/load-gpu-runner.ts';
import { type DeviceLoadResult, loadWithHostCache } from './load-with-host-cache.ts';
import { omitMtpHead, withDraftLmHead } from './mtp-head.ts';
import { quantizeModelSpec } from './quantize-model.ts';
import type { LoadedRunner, RunnerOptions } from './runner-options.ts';

type DeviceSelection =
  | { readonly device: 'cuda'; readonly setup: CudaSetup }
  | { readonly device: 'webgpu' }
  | { readonly device: 'cpu'; readonly note?: string };

function rejectFp8Kv({ kvDtype }: Pick<RunnerOptions, 'kvDtype'>, flag: string): void {
  if (kvDtype !== 'fp8') return;
  throw new SetupError(`--kv-dtype fp8 needs the fused CUDA kernels or the CPU, so it does not work with ${flag}.`);
}

/** Resolves `--device`, or throws a SetupError. It needs no checkpoint, so it can run before the model's download. */
export function selectDevice(options: Omit<RunnerOptions, 'directory'>): DeviceSelection {
  const { device = 'auto', ortLibrary, fusedKernels } = options;
  if (device === 'cpu') return { device };
  const flag = getCpuOnlyFlag(options);
  if (flag && device === 'auto') return { device: 'cpu', note: `Using the CPU: ${flag} works only there.` };
  if (flag) throw new SetupError(`${flag} works only on the CPU. Omit it, or use --device cpu.`);
  if (device === 'webgpu') {
    rejectFp8Kv(options, '--device webgpu');
    if (options.quantize) throw new SetupError('WebGPU cannot run --quantize. Omit it, or use --device cuda or cpu.');
    return { device };
  }
  const { diagnostics, setup, missingWheels } = detectCuda({ ortLibrary, stopEarly: device === 'auto' });
  if (fusedKernels === false && (setup || device === 'cuda')) rejectFp8Kv(options, '--no-fused-kernels');
  if (setup) return { device: 'cuda', setup };
  // Even `auto` fails here: falling back to the CPU would hide a GPU that one download enables.
  if (missingWheels.length > 0) {
    const cause = 'Run "reprise serve" or "npm run setup:cuda" to download them.';
    throw new SetupError(formatMissingWheels(missingWheels, getInstallDirectory(), cause));
  }
  const errors = diagnostics.filter(({ fix }) => fix);
  if (device === 'cuda')
    throw new SetupError(['--device cuda cannot run here.', ...formatDiagnostics(errors)].join('\n'));
  return { device: 'cpu', note: `Using the CPU: ${errors[0]!.message}. See "reprise doctor".` };
}

export function loadRunner(options: RunnerOptions, onLoadProgress = options.onLoadProgress): LoadedRunner {
  return loadWithHostCache(loadOnDevice, { ...options, onLoadProgress });
}

function loadOnDevice(options: RunnerOptions): DeviceLoadResult {
  const selection = selectDevice(options);
  const storedSpec = readModelSpec(options.directory, options.maxModelLength, options.configOverrides);
  const { description, ...loaded } = loadWithMtpHead(storedSpec, options, selection);
  const notes = [
    selection.device === 'cpu' && selection.note,
    ...description.notes,
    storedSpec.longRopeLength &&
      `For a longer context, set --max-model-len (up to ${storedSpec.longRopeLength}). It selects LongRoPE's long factors.`,
    storedSpec.unusedTensorNames &&
      `The output may be wrong: config.json does not describe ${storedSpec.unusedTensorNames.length} of the decoder layers' tensors, such as ${storedSpec.unusedTensorNames[0]}, so they are ignored.`,
  ].filter((note) => typeof note === 'string');
  const fingerprint = loaded.fingerprint && scopeFingerprint(loaded.fingerprint, options.commit);
  return { ...loaded, fingerprint, description: { ...description, notes } };
}

/** Loads the model without its MTP head if speculation is off, or if the head cannot be read, run or fitted. */
function loadWithMtpHead(spec: ModelSpec, options: RunnerOptions, selection: DeviceSelection): DeviceLoadResult {
  if (options.speculation === false) return loadSpec(omitMtpHead(spec), options, selection);
  let reason = spec.mtpHeadError;
  try {
    if (!reason) return loadSpec(spec, options, selection);
  } catch (error) {
    if (!spec.mtpHead || !(error instanceof SetupError)) throw error;
    reason = error.message;
  }
  const { description, ...loaded } = loadSpec(omitMtpHead(spec), options, selection);
  const notes = [...description.notes, `The MTP head is not used: ${reason}`];
  return { ...loaded, description: { ...description, notes } };
}

/** Applies `--quantize`, and selects the LM head of the draft passes. */
function prepareWeights(storedSpec: ModelSpec, options: RunnerOptions, { device }: DeviceSelection): ModelSpec {
  const spec = options.quantize ? quantizeModelSpec(storedSpec, options.quantize) : storedSpec;
  // On a GPU, a dense 16-bit model should not need the quantized GEMM just to draft.
  return device === 'cpu' || findWeightKernelFeature(spec) ? withDraftLmHead(spec) : spec;
}

function loadSpec(storedSpec: ModelSpec, options: RunnerOptions, selection: DeviceSelection): DeviceLoadResult {
  const spec = prepareWeights(storedSpec, options, selection);
  if (selection.device === 'cpu') return loadCpuRunner(loadAddon(options.ortLibrary), spec, options);
  if (selection.device === 'webgpu') return loadWebGpuRunner(spec, options);
  const { setup } = selection;
  return { ...loadCudaRunner(spec, options, setup), hasDefaultHostCache: !setup.gpu.isIntegrated };
}
