// The CUDA runner with fused kernels, on an addon whose device is host memory and whose kernels are emulated.

import { listDenseGemmVariants } from '../../../src/runner/gpu/cuda/gemm-module.ts';
import {
  createKernelModule,
  listModuleCandidates,
  listWeightModuleCandidates,
} from '../../../src/runner/gpu/cuda/kernel-modules.ts';
import { createSamplingSpec } from '../../../src/runner/gpu/cuda/sampling-module.ts';
import { CudaDevice } from '../../../src/runner/gpu/cuda-device.ts';
import { GpuForwardPass } from '../../../src/runner/gpu/gpu-forward-pass.ts';
import { GpuModelLoader } from '../../../src/runner/gpu/gpu-model-loader.ts';
import { toBytes } from '../simulated-stream.ts';
import { selectEmulatedAlgorithms } from './emulated-cublas.ts';
import { EmulatedSession } from './emulated-session.ts';
import { loadEmulatedKernels, SMALL_GPUS } from './emulator.ts';
import { HostStream } from './host-stream.ts';

/**
 * Returns the runner, its start-up notes, its session, and the bytes of the pool's tensors. `overlapsLaunches` enables
 * `LaunchOverlap`, which copies the pool several times for each launch.
 */
export function createEmulatedRunner(spec, { overlapsLaunches = true, ...options }, gpu = SMALL_GPUS.wgmma) {
  const addon = {
    CudaStream: HostStream,
    Session: class extends EmulatedSession {
      constructor(model) {
        // The decoder graph's session is opened without a model.
        const { graph } = model ? loader.model.draftGraph : loader.model;
        super({ graph, toBytes, overlapsLaunches });
      }
    },
    allocate: (byteLength) => new ArrayBuffer(byteLength),
  };
  const loadFastest = (candidates) => ({
    kernelSets: candidates.map(([fastest]) => createKernelModule(fastest)).map((module) => loadEmulatedKernels(module)),
    notes: [],
  });
  const loader = new GpuModelLoader(spec, options, {
    name: 'Emulator',
    hasFlashAttention: true,
    selectKernels: (format) => loadFastest(listModuleCandidates(spec, gpu, format)),
    selectSamplingKernels: () => loadFastest([[createSamplingSpec(gpu)]]),
    selectWeightKernels: (type) => loadFastest(listWeightModuleCandidates(spec, { type, gpu }, options.fp8Activations)),
    denseGemmSelfTests: {
      gpu,
      selectSkinnyKernels: (type) => loadFastest([[{ kind: 'skinny-gemm', type, gpu }]]),
      selectCublasAlgorithms: selectEmulatedAlgorithms,
      selectFallbackKernels: (type) => loadFastest([listDenseGemmVariants({ type, gpu })]),
    },
  });
  const { cudaGraphs = true } = options;
  const device = new CudaDevice(addon, '', undefined, cudaGraphs);
  const forwardPass = new GpuForwardPass(device, loader.model, loader.limits);
  const budget = { limitBytes: Infinity, maxCacheBytes: Infinity };
  const { runner } = loader.createRunner('cuda', forwardPass, budget, cudaGraphs);
  return { runner, notes: loader.notes, session: device.session, poolTensors: runner.pool.caches.map(toBytes) };
}
