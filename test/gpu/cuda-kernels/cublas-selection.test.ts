// The start-up selection of cuBLASLt's algorithms, on a stub library whose algorithms add in different orders.
import { afterEach, expect, test, vi } from 'vitest';
import { listSkinnyLaunches, SkinnyGemmModule } from '../../../src/runner/gpu/cuda/skinny-gemm-module.ts';
import { getCaptureSizes } from '../../../src/runner/gpu/cuda-graph-buckets.ts';
import { findKernelError } from '../../../src/runner/gpu/self-test/check-kernels.ts';
import { DenseGemmSelector } from '../../../src/runner/gpu/self-test/dense-gemm-selector.ts';
import { listRangeEnds, selectCublasAlgorithms } from '../../../src/runner/gpu/self-test/select-cublas-algorithms.ts';
import { addon, selectEmulatedAlgorithms } from '../../support/cuda-kernels/emulated-cublas.ts';
import {
  createEmulatedExecutor,
  launchEncoded,
  loadEmulatedKernels,
  SMALL_GPUS,
} from '../../support/cuda-kernels/emulator.ts';

const SHAPE = { type: 'bf16', inputSize: 64, outputSize: 72, isTransposed: false, hasBias: true, maxRowCount: 200 };

const gpu = SMALL_GPUS.wgmma;
const skinnyModule = new SkinnyGemmModule({ kind: 'skinny-gemm', type: 'bf16', gpu });

afterEach(() => vi.unstubAllEnvs());

test.each([
  {},
  { type: 'f16', isTransposed: true },
  { outputSize: 1, inputSize: 2048, hasBias: false },
  { inputSize: 21, maxRowCount: 3 },
])('only algorithms that add in the order of a large batch are selected for %j', (changes) => {
  const shape = { ...SHAPE, ...changes };
  const { ranges } = selectEmulatedAlgorithms(shape);
  expect(ranges.map(({ maxRowCount }) => maxRowCount)).toEqual(listRangeEnds(shape.maxRowCount));
  // An algorithm starts with its slice count and its minimum row count.
  expect(new Set(ranges.map(({ algorithm }) => `${algorithm.slice(0, 2)}`))).toEqual(new Set(['1,0']));
});

test.each([
  ['one-row', "no algorithm keeps a row's bits at row count 1"],
  ['partial-tile', "no algorithm keeps a row's bits at row count 193 to 200"],
  ['no-bias', expect.stringMatching(/^GEMM error .*, tolerance 0.04$/)],
])('the fault %s is detected', (fault, failure) => {
  vi.stubEnv('CUDA_STUB_CUBLAS_FAULT', fault);
  expect(selectEmulatedAlgorithms(SHAPE)).toEqual({ failure });
});

test('of the algorithms that give the same bits, a small batch gets the fastest, though cuBLAS lists it later', () => {
  // The stub ignores an algorithm's last word, which here holds its time.
  let lastTimeMs;
  const timedAddon = {
    ...addon,
    listCublasAlgorithms: (...args) =>
      addon.listCublasAlgorithms(...args).flatMap((algorithm) => [9, 2, 5].map((timeMs) => algorithm.with(-1, timeMs))),
    runCublasGemm(shape, algorithm, ...args) {
      lastTimeMs = algorithm.at(-1);
      addon.runCublasGemm(shape, algorithm, ...args);
    },
    CudaStream: class extends addon.CudaStream {
      getElapsedMs = () => lastTimeMs;
    },
  };
  const { ranges } = selectCublasAlgorithms(timedAddon, '', { ...SHAPE, maxRowCount: 16 });
  expect(ranges.map(({ algorithm }) => algorithm.at(-1))).toEqual([2, 2, 2, 2, 2]);
});

test("each CUDA graph's row count gets the algorithm that cuBLAS proposes for it", () => {
  const limits = { maxBatchSequences: 512, maxLogitsRows: 512, maxBatchTokens: 8192 };
  expect(listRangeEnds(8192)).toEqual(expect.arrayContaining(getCaptureSizes(limits)));
});

test('a shape that neither cuBLAS nor the GEMM kernels can run has no selection', () => {
  vi.stubEnv('CUDA_STUB_CUBLAS_FAULT', 'one-row');
  const createSelector = (selection) =>
    new DenseGemmSelector({
      gpu,
      selectCublasAlgorithms: selectEmulatedAlgorithms,
      selectFallbackKernels: () => selection,
    });
  const selector = createSelector({ notes: ['The kernels failed.'] });
  expect(selector.selectGemm(SHAPE)).toBeUndefined();
  expect(selector.notes).toEqual([expect.stringMatching(/^For 72 x 64 .* row count 1.$/), 'The kernels failed.']);
  expect(createSelector({ kernelSets: [], notes: [] }).selectGemm({ ...SHAPE, inputSize: 60 })).toBeUndefined();
});

test('a shape with one output gets the GEMM kernels, without a cuBLAS self-test or a failure note', () => {
  const kernelSets = [{}];
  const selector = new DenseGemmSelector({
    selectCublasAlgorithms: () => expect.fail('cuBLAS was tested'),
    selectFallbackKernels: () => ({ kernelSets, notes: [] }),
  });
  expect(selector.selectGemm({ ...SHAPE, outputSize: 1 })).toEqual({ kernelSets });
  expect(selector.notes).toEqual([]);
});

test('the self-test passes the skinny GEMM kernels, and detects weights from the wrong stage', () => {
  expect(findKernelError(skinnyModule.spec, createEmulatedExecutor(skinnyModule))).toBeUndefined();
  expect(
    findKernelError(
      skinnyModule.spec,
      createEmulatedExecutor(skinnyModule, ['weights[cursor.index] + 16 * warp', 'weights[0] + 16 * warp']),
    ),
  ).toMatch(/^GEMM error/);
});

test("the skinny GEMM kernels replace cuBLAS only if they give cuBLAS's bits", () => {
  const shape = { ...SHAPE, inputSize: 512, maxRowCount: 12 };
  const kernels = loadEmulatedKernels(skinnyModule);
  expect(listSkinnyLaunches(shape, gpu).map(({ minRowCount, maxRowCount }) => [minRowCount, maxRowCount])).toEqual([
    [1, 8],
    [9, 12],
  ]);
  expect(selectEmulatedAlgorithms(shape, kernels).skinnyLaunches).toHaveLength(
    kernels.encodeLaunches(listSkinnyLaunches(shape, gpu)).length,
  );
  // This edit changes only the order of the additions.
  const reordered = loadEmulatedKernels(skinnyModule, [
    'a[i], b[n][2 * i], b[n][2 * i + 1]',
    'a[1 - i], b[n][2 - 2 * i], b[n][3 - 2 * i]',
  ]);
  expect(selectEmulatedAlgorithms(shape, reordered)).toMatchObject({ ranges: expect.any(Array), skinnyLaunches: [] });
});

test('cuBLAS keeps the row counts at which the skinny GEMM kernels are slower', () => {
  const shape = { ...SHAPE, inputSize: 256, maxRowCount: 16 };
  const kernels = loadEmulatedKernels(skinnyModule);
  let lastTimeMs;
  const timedAddon = {
    ...addon,
    runCublasGemm(...args) {
      lastTimeMs = 2;
      addon.runCublasGemm(...args);
    },
    CudaStream: class extends addon.CudaStream {
      getElapsedMs = () => lastTimeMs;
      launch = (launches, rowCount, parameter) => {
        lastTimeMs = rowCount < 16 ? 1 : 3;
        launchEncoded(launches, rowCount, parameter);
      };
    },
  };
  const { skinnyLaunches } = selectCublasAlgorithms(timedAddon, '', shape, kernels);
  // The first field is the kernel's handle, which differs between encodings.
  expect(skinnyLaunches.slice(1)).toEqual(kernels.encodeLaunches(listSkinnyLaunches(shape, gpu).slice(0, 1)).slice(1));
});

test.each([
  ['transposed weights', { inputSize: 512, isTransposed: true }, gpu],
  ['inputs that do not fill the last stage', { inputSize: 576 }, gpu],
  ['a GPU other than Hopper', { inputSize: 512 }, SMALL_GPUS.mma],
])('the skinny GEMM kernels are not used for %s', (_, changes, gpu) => {
  expect(listSkinnyLaunches({ ...SHAPE, ...changes }, gpu)).toEqual([]);
});
