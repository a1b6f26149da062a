import { spawnSync } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { SetupError } from '../../../common/errors.ts';
import type { ModelSpec } from '../../../model/model-spec.ts';
import type { Addon } from '../../../native/addon.ts';
import type { CudaSetup } from '../cuda/cuda-diagnostics.ts';
import { findLoadedLibrary } from '../cuda/cuda-libraries.ts';
import { FusedKernels, getUnsupportedDriverReason, getUnsupportedGpuReason } from '../cuda/fused-kernels.ts';
import { listDenseGemmVariants } from '../cuda/gemm-module.ts';
import type { KernelTarget } from '../cuda/kernel-module.ts';
import {
  createKernelModule,
  getUnsupportedModelReason,
  type KernelFormat,
  type KernelSpec,
  listModuleCandidates,
  listWeightModuleCandidates,
} from '../cuda/kernel-modules.ts';
import { createSamplingSpec } from '../cuda/sampling-module.ts';
import type { DenseGemmSelfTests } from './dense-gemm-selector.ts';
import type { SelfTestRequest, SelfTestResult } from './main.ts';
import { selectCublasAlgorithms } from './select-cublas-algorithms.ts';

/** Covers compilation on a slow host. Only a kernel that hangs reaches it. */
const MODULE_TIMEOUT_MS = 60_000;
const MAX_OUTPUT_BYTES = 2 ** 26;
const CUBLAS_LT_LIBRARY = 'libcublasLt.so';

export interface KernelSelection {
  /** One entry for each module that the model needs. Absent if the provider's kernels must run. */
  readonly kernelSets?: readonly FusedKernels[];
  /** Why `kernelSets` is absent. */
  readonly disabledReason?: string;
  readonly notes: readonly string[];
}

/** Keyed by request JSON, so that a thread that loads many runners tests each model's kernels once. */
const passedSelections = new Map<string, KernelSelection>();

/**
 * In a child process, because a kernel that faults or hangs leaves CUDA unusable in the process that launched it.
 * Returns a result for each of `request.specs`, up to the first failure.
 */
function runSelfTestProcess(request: SelfTestRequest): SelfTestResult[] {
  const args = [fileURLToPath(new URL('./main.ts', import.meta.url)), JSON.stringify(request)];
  const { status, signal, error, stdout, stderr } = spawnSync(process.execPath, args, {
    // A module that the operator preloads into the server could open a port or keep this process alive.
    env: { ...process.env, NODE_OPTIONS: undefined },
    encoding: 'utf8',
    timeout: MODULE_TIMEOUT_MS * request.specs.length,
    killSignal: 'SIGKILL',
    maxBuffer: MAX_OUTPUT_BYTES,
  });
  // Libraries may print to standard output too.
  const results = (stdout?.match(/\{"(cubin|failure)".*\}$/gm) ?? []).map((line): SelfTestResult => JSON.parse(line));
  if (results.length === request.specs.length || results.some((result) => 'failure' in result)) return results;
  const exitReason = error?.message ?? `its process exited with ${signal ?? `status ${status}`}`;
  const errorLine = stderr?.match(/^\w*Error\b.*/m)?.[0];
  return [...results, { failure: errorLine ? `${exitReason} (${errorLine})` : exitReason }];
}

/** Loads the first variant that passes from each list in `candidates`. */
function testCandidates(
  addon: Addon,
  candidates: KernelSpec[][],
  tools: Omit<SelfTestRequest, 'specs'>,
): KernelSelection {
  const kernelSets: FusedKernels[] = [];
  const notes: string[] = [];
  const pending = candidates.map((variants) => [...variants]);
  while (pending.length > 0) {
    if (pending[0]!.length === 0) return { notes, disabledReason: 'no variant passed the self-test' };
    for (const result of runSelfTestProcess({ specs: pending.map((variants) => variants[0]!), ...tools })) {
      const module = createKernelModule(pending[0]!.shift()!);
      if ('failure' in result) {
        notes.push(`${module.title} failed the self-test: ${result.failure}.`);
        continue;
      }
      pending.shift();
      kernelSets.push(new FusedKernels(addon, Buffer.from(result.cubin, 'base64'), module));
      notes.push(`${module.title} passed the self-test in ${(result.testMs / 1000).toFixed(1)} s.`);
    }
  }
  return { kernelSets, notes };
}

function selectCandidates(addon: Addon, setup: CudaSetup, candidates: KernelSpec[][]): KernelSelection {
  const { gpu, compiler, runtimeLibrary } = setup;
  const driverReason = getUnsupportedDriverReason(gpu);
  if (driverReason) return { notes: [], disabledReason: driverReason };
  if (!compiler) return { notes: [], disabledReason: 'the pinned NVRTC is not installed' };
  const key = JSON.stringify([candidates, compiler, runtimeLibrary]);
  const selection = passedSelections.get(key) ?? testCandidates(addon, candidates, { compiler, runtimeLibrary });
  if (selection.kernelSets) passedSelections.set(key, selection);
  return selection;
}

/** For each module that replaces operators of the provider, loads the fastest variant that is correct on this GPU. */
export function selectKernels(addon: Addon, setup: CudaSetup, model: ModelSpec, format: KernelFormat): KernelSelection {
  const { gpu } = setup;
  const disabledReason = getUnsupportedGpuReason(gpu) ?? getUnsupportedModelReason(model);
  if (disabledReason) return { notes: [], disabledReason };
  return selectCandidates(addon, setup, listModuleCandidates(model, gpu, format));
}

/** As `selectKernels`, for sampling. It does not depend on the model or on the fused kernels. */
export function selectSamplingKernels(addon: Addon, setup: CudaSetup): KernelSelection {
  return selectCandidates(addon, setup, [[createSamplingSpec(setup.gpu)]]);
}

/** As `selectKernels`, for quantized weights and experts. The provider has no substitute, so a failure throws. */
export function selectWeightKernels(
  addon: Addon,
  setup: CudaSetup,
  model: ModelSpec,
  type: KernelTarget['type'],
  fp8Activations?: boolean,
): KernelSelection {
  const { gpu } = setup;
  const selection = selectCandidates(addon, setup, listWeightModuleCandidates(model, { type, gpu }, fp8Activations));
  if (selection.kernelSets) return selection;
  const summary = `The CUDA kernels for quantized weights and experts cannot run: ${selection.disabledReason}.`;
  throw new SetupError([summary, ...selection.notes, 'Use --device cpu.'].join(' '));
}

/** cuBLAS is tested in this process, which also loads the selected algorithms' kernels before any graph is captured. */
export function createDenseGemmSelfTests(addon: Addon, setup: CudaSetup): DenseGemmSelfTests {
  return {
    gpu: setup.gpu,
    selectCublasAlgorithms(shape, skinnyKernels) {
      addon.openCublas(findLoadedLibrary(CUBLAS_LT_LIBRARY) ?? CUBLAS_LT_LIBRARY);
      return selectCublasAlgorithms(addon, setup.runtimeLibrary, shape, skinnyKernels);
    },
    selectSkinnyKernels: (type) => selectCandidates(addon, setup, [[{ kind: 'skinny-gemm', type, gpu: setup.gpu }]]),
    selectFallbackKernels: (type) => selectCandidates(addon, setup, [listDenseGemmVariants({ type, gpu: setup.gpu })]),
  };
}
