// A start-up can select another GEMM implementation than the last one did, if a self-test runs out of memory.
import { expect, test } from 'vitest';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import { getTensorBytes } from '../../../src/model/weights/tensor-bytes.ts';
import { FusedKernels } from '../../../src/runner/gpu/cuda/fused-kernels.ts';
import { listDenseGemmVariants } from '../../../src/runner/gpu/cuda/gemm-module.ts';
import { createKernelModule, listModuleCandidates } from '../../../src/runner/gpu/cuda/kernel-modules.ts';
import { GpuModelLoader } from '../../../src/runner/gpu/gpu-model-loader.ts';
import { createPageLayout } from '../../../src/runner/page-transfer.ts';
import { SMALL_GPUS } from '../../support/cuda-kernels/emulator.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

const spec = readModelSpec(writeTinyCheckpoint('llama'));
const gpu = SMALL_GPUS.wgmma;
const addon = { loadCubin: () => 0, getCudaKernel: () => 0 };

function loadKernels(candidates) {
  return {
    kernelSets: candidates.map(([fastest]) => new FusedKernels(addon, [], createKernelModule(fastest))),
    notes: [],
  };
}

/** cuBLAS fails its self-test for the shapes that `isRejected` selects. */
function computeFingerprint(isRejected, hasFallbackKernels) {
  const capabilities = {
    name: 'GPU',
    hasFlashAttention: true,
    selectKernels: (format) => loadKernels(listModuleCandidates(spec, gpu, format)),
    identifyBuilds: () => [],
    denseGemmSelfTests: {
      gpu,
      selectCublasAlgorithms: (shape) =>
        isRejected(shape) ? { failure: 'out of memory' } : { ranges: [], skinnyLaunches: [] },
      selectFallbackKernels: (type) =>
        hasFallbackKernels ? loadKernels([listDenseGemmVariants({ type, gpu })]) : { notes: [] },
    },
  };
  const { model } = new GpuModelLoader(spec, { computesFingerprint: true }, capabilities);
  for (const { type, shape, write } of model.graph.constants) {
    const bytes = new Uint8Array(getTensorBytes(type, shape));
    write(bytes);
    model.fingerprint.addConstant(bytes);
  }
  return model.fingerprint.computeDigest(createPageLayout(model.cacheLayout, model.pageSegments));
}

test("cuBLASLt, the GEMM kernels, a mix of both and the provider's Gemm have different fingerprints", () => {
  const fingerprints = [
    computeFingerprint(() => false, true),
    computeFingerprint(() => true, true),
    computeFingerprint(({ outputSize }) => outputSize === spec.hiddenSize, true),
    computeFingerprint(() => true, false),
  ];
  expect(new Set(fingerprints).size).toBe(4);
  expect(computeFingerprint(() => false, false)).toBe(fingerprints[0]);
});
