// Which implementation multiplies 16-bit weights, with the real provider.
import { expect, test } from 'vitest';
import { filterMatching, startDryServer } from '../../support/cuda-dry/dry-server.ts';
import { IS_FULL_SWEEP } from '../../support/sweep.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

const directory = writeTinyCheckpoint('llama');
const GEMM_PATTERNS = {
  cublasLt: /^cublasLtMatmul /,
  kernels: /^kernel gemm/,
  skinny: /^kernel skinnyGemm/,
  provider: /^cublasGemm/,
};

/** Returns the start-up output, and the keys of `GEMM_PATTERNS` that a request used. */
async function serveRequest(flags, env, modelDirectory = directory) {
  const server = await startDryServer(modelDirectory, ['--no-cuda-graphs', ...flags], env);
  server.takeCalls();
  await server.complete('hello');
  const calls = server.takeCalls();
  await server.stop();
  expect(filterMatching(calls, /LayerNorm|invalidLaunch/)).toEqual([]);
  const used = Object.keys(GEMM_PATTERNS).filter((name) => calls.some((call) => GEMM_PATTERNS[name].test(call)));
  return { stdout: server.stdout, used };
}

test("if cuBLAS changes a row's bits, the GEMM kernels replace it, with a start-up note", async () => {
  const { stdout, used } = await serveRequest([], { CUDA_STUB_CUBLAS_FAULT: 'one-row' });
  expect(stdout).toMatch(/cuBLAS failed the self-test: .* row count 1. The GEMM kernels replace it/);
  expect(stdout).toMatch(/For 16-bit weights, the GEMM kernels' WGMMA variant passed/);
  expect(stdout).not.toContain('Batch invariance');
  expect(used).toEqual(['kernels']);
});

test("--no-batch-invariance selects the provider's Gemm, with a start-up note", async () => {
  const { stdout, used } = await serveRequest(['--no-batch-invariance']);
  expect(stdout).toContain('Batch invariance is off');
  expect(stdout).not.toContain('cuBLAS');
  expect(used).toEqual(['provider']);
});

test.runIf(IS_FULL_SWEEP)(
  'the skinny GEMM kernels run a small batch, and cuBLAS the shapes that they do not support',
  async () => {
    const wideDirectory = writeTinyCheckpoint('llama', { hidden_size: 256, head_dim: 64 });
    const { stdout, used } = await serveRequest([], {}, wideDirectory);
    expect(stdout).toContain('For 3 weight shapes, the skinny GEMM kernels replace cuBLAS');
    expect(used).toEqual(['cublasLt', 'skinny']);
  },
);
