import { SetupError } from '../../common/errors.ts';
import { listAttentionMixers, type ModelSpec } from '../../model/model-spec.ts';
import { loadAddon } from '../../native/addon.ts';
import { formatGibibytes } from '../kv-memory-budget.ts';
import { identifyCudaBuilds, identifyWebGpuBuilds } from '../library-builds.ts';
import { DEFAULT_GPU_MEMORY_FRACTION, type LoadedRunner, type RunnerOptions } from '../runner-options.ts';
import type { CudaSetup } from './cuda/cuda-diagnostics.ts';
import { AMPERE } from './cuda/kernel-module.ts';
import { CudaDevice } from './cuda-device.ts';
import type { GpuDevice } from './gpu-device.ts';
import { GpuForwardPass } from './gpu-forward-pass.ts';
import { GpuModelLoader, withGpuErrorContext } from './gpu-model-loader.ts';
import { createPaddingSequence, PADDING_PAGE_COUNT } from './gpu-runner.ts';
import {
  createDenseGemmSelfTests,
  selectKernels,
  selectSamplingKernels,
  selectWeightKernels,
} from './self-test/select-kernels.ts';
import { WebGpuDevice } from './webgpu-device.ts';

const PROFILE_KV_LENGTH = 8192;
/** Reserved even if the pool size is explicit, for CUDA graphs and lazily loaded kernels. */
const CUDA_RESERVE_BYTES = 2 ** 30;
/** The maximum pitch of a strided CUDA copy. It also keeps a dense cache's element indices within 32 bits. */
const MAX_CUDA_CACHE_BYTES = 2 ** 31 - 1;
/** WebGPU does not report free memory, and guarantees buffer bindings only up to 128 MiB. */
const WEBGPU_BUDGET = { defaultBytes: 2 ** 30, limitBytes: Number.POSITIVE_INFINITY, maxCacheBytes: 2 ** 27 };
/** For 32 or more queries, the provider uses a shader whose sliding-window results are wrong on software Vulkan. */
const WEBGPU_SLIDING_WINDOW_BATCH_TOKENS = 31;

/** The first flag in `options` that only the CPU supports, if any. */
export function getCpuOnlyFlag({ kvDtype, dtype, kernels = 'auto' }: Partial<RunnerOptions>) {
  if (kvDtype === 'int8') return '--kv-dtype int8';
  if (kernels !== 'auto') return '--kernels';
  return dtype === 'f32' ? '--dtype f32' : undefined;
}

const FREE_MEMORY_HINT = 'Use a smaller model, or stop other programs that use the GPU.';

/** Opens a device and closes it again if the load fails. */
function withDevice<Opened extends GpuDevice>(
  openDevice: () => Opened,
  load: (device: Opened) => LoadedRunner,
): LoadedRunner {
  const device = withGpuErrorContext('the model', FREE_MEMORY_HINT, openDevice);
  try {
    return withGpuErrorContext('the model', FREE_MEMORY_HINT, () => load(device));
  } catch (error) {
    device.close();
    throw error;
  }
}

/** Runs the largest batch on a one-page pool, so that the provider's arena peaks before the pool is sized. */
function runMemoryProfile(forwardPass: GpuForwardPass): void {
  const { maxBatchTokens, maxBatchSequences, maxModelLength, pageSize } = forwardPass.limits;
  const end = Math.min(maxModelLength, PROFILE_KV_LENGTH);
  const sequences = Array.from({ length: maxBatchSequences }, (_, index) =>
    createPaddingSequence(0, pageSize, Math.min(end, Math.floor((maxBatchTokens + index) / maxBatchSequences)), end),
  );
  forwardPass.attachPool(PADDING_PAGE_COUNT);
  withGpuErrorContext(`a step of ${maxBatchTokens} tokens`, 'Lower --step-tokens.', () => {
    forwardPass.launch(sequences);
    forwardPass.drafter?.profileMemory(createPaddingSequence(0, pageSize, 1, end));
    forwardPass.device.synchronize();
  });
}

export function loadCudaRunner(spec: ModelSpec, options: RunnerOptions, setup: CudaSetup): LoadedRunner {
  const { gpuMemoryFraction = DEFAULT_GPU_MEMORY_FRACTION, cudaGraphs = true, fusedKernels = true } = options;
  const { batchInvariance = true } = options;
  const { gpu } = setup;
  // The minimum page size that FlashAttention reads in place.
  const { headSize } = listAttentionMixers(spec)[0]!;
  const providerPageSize = headSize <= 64 ? 256 : headSize <= 128 ? 128 : 64;
  const addon = loadAddon(setup.ortLibrary);
  const loader = new GpuModelLoader(spec, options, {
    name: gpu.name,
    hasFlashAttention: gpu.capability >= AMPERE,
    providerPageSize,
    selectKernels: fusedKernels ? (format) => selectKernels(addon, setup, spec, format) : undefined,
    selectWeightKernels: (type) => selectWeightKernels(addon, setup, spec, type, options.fp8Activations),
    selectSamplingKernels: () => selectSamplingKernels(addon, setup),
    denseGemmSelfTests: createDenseGemmSelfTests(addon, setup),
    identifyBuilds: (kernelSets, weightKernels) => [
      ...identifyCudaBuilds(setup, kernelSets, weightKernels),
      // Pages whose bits depend on their batch must not reach a server that is batch-invariant.
      batchInvariance ? 'batch-invariance' : 'no-batch-invariance',
    ],
  });
  loader.notes.unshift(`Running on ${gpu.name}, ${cudaGraphs ? 'with' : 'without'} CUDA graphs.`);
  const openDevice = () => new CudaDevice(addon, setup.runtimeLibrary, loader.model.graph.encode(), cudaGraphs);
  return withDevice(openDevice, (device) => {
    const [weightBytes, initialFreeBytes] = [loader.deviceWeightBytes, device.stream.getMemoryInfo().freeBytes];
    if (weightBytes > initialFreeBytes) {
      const sizes = `${formatGibibytes(weightBytes)}, and the GPU has ${formatGibibytes(initialFreeBytes)} free`;
      const quantizeHint = options.quantize === 'int4' ? '' : ' --quantize makes 16-bit weights smaller.';
      throw new SetupError(`The weights would take ${sizes}. ${FREE_MEMORY_HINT}${quantizeHint}`);
    }
    const forwardPass = new GpuForwardPass(device, loader.model, loader.limits);
    runMemoryProfile(forwardPass);
    const { freeBytes, totalBytes } = device.stream.getMemoryInfo();
    const limitBytes = freeBytes - Math.min(CUDA_RESERVE_BYTES, totalBytes / 20);
    const defaultBytes = Math.min(limitBytes, freeBytes - (1 - gpuMemoryFraction) * totalBytes);
    const hint = 'Raise --gpu-memory-fraction, lower --step-tokens or use a smaller model.';
    const budget = { defaultBytes, limitBytes, hint, maxCacheBytes: MAX_CUDA_CACHE_BYTES };
    return loader.createRunner('cuda', forwardPass, budget, cudaGraphs);
  });
}

export function loadWebGpuRunner(spec: ModelSpec, options: RunnerOptions): LoadedRunner {
  const addon = loadAddon(options.ortLibrary);
  const hasSlidingWindow = listAttentionMixers(spec).some(({ slidingWindow }) => slidingWindow !== undefined);
  const maxBatchTokens = hasSlidingWindow
    ? Math.min(options.maxBatchTokens ?? Infinity, WEBGPU_SLIDING_WINDOW_BATCH_TOKENS)
    : options.maxBatchTokens;
  const loader = new GpuModelLoader(
    spec,
    { ...options, maxBatchTokens },
    {
      name: 'WebGPU',
      hasFlashAttention: false,
      providerPageSize: 256,
      supportsSinks: true,
      identifyBuilds: identifyWebGpuBuilds,
    },
  );
  if (hasSlidingWindow)
    loader.notes.push(`On WebGPU a model with a sliding window runs ${maxBatchTokens} tokens a step.`);
  return withDevice(
    () => new WebGpuDevice(addon, loader.model.graph.encode()),
    (device) =>
      loader.createRunner('webgpu', new GpuForwardPass(device, loader.model, loader.limits), WEBGPU_BUDGET, false),
  );
}
