// The self-test's process. It reads a SelfTestRequest from its argument, and prints one SelfTestResult per line as JSON,
// up to the first failure: a fault leaves CUDA unusable.
import { getErrorSummary, requireAddon } from '../../../native/addon.ts';
import { getCubin } from '../cuda/cubin-cache.ts';
import type { CudaCompiler } from '../cuda/cuda-diagnostics.ts';
import { FusedKernels } from '../cuda/fused-kernels.ts';
import { createKernelModule, type KernelSpec } from '../cuda/kernel-modules.ts';
import { findKernelError } from './check-kernels.ts';
import { createGpuExecutor } from './kernel-executor.ts';

export interface SelfTestRequest {
  readonly specs: readonly KernelSpec[];
  readonly compiler: CudaCompiler;
  readonly runtimeLibrary: string;
}

/** `cubin` is the machine code that passed, in base64. `testMs` excludes the time to compile it or read it. */
export type SelfTestResult = { readonly cubin: string; readonly testMs: number } | { readonly failure: string };

function runSelfTest(spec: KernelSpec, { compiler, runtimeLibrary }: SelfTestRequest): SelfTestResult {
  try {
    const addon = requireAddon();
    const module = createKernelModule(spec);
    const cubin = getCubin(module, compiler);
    const startMs = performance.now();
    const stream = new addon.CudaStream(runtimeLibrary);
    const failure = findKernelError(spec, createGpuExecutor(stream, new FusedKernels(addon, cubin, module)));
    const testMs = performance.now() - startMs;
    return failure ? { failure } : { cubin: Buffer.from(cubin).toString('base64'), testMs };
  } catch (error) {
    return { failure: getErrorSummary(error) };
  }
}

const request: SelfTestRequest = JSON.parse(process.argv[2]!);
for (const spec of request.specs) {
  const result = runSelfTest(spec, request);
  // Flushed now, because the next module may crash the process.
  await new Promise((resolve) => process.stdout.write(`${JSON.stringify(result)}\n`, resolve));
  if ('failure' in result) break;
}
