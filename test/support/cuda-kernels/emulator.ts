import { dlopen, getRawPointer } from 'node:ffi';
import { AttentionModule } from '../../../src/runner/gpu/cuda/attention-module.ts';
import { FusedKernels } from '../../../src/runner/gpu/cuda/fused-kernels.ts';
import { packKernelParameter } from '../../../src/runner/gpu/cuda/kernel-module.ts';
import { buildEmulator, getKernelNames } from './build-emulator.ts';

/** The size of `LaunchConfig` in native/binding/cuda-launch.h. */
const LAUNCH_FIELD_COUNT = 8;

/** GPUs with 4 multiprocessors, since blocks are emulated sequentially. */
export const SMALL_GPUS = {
  wgmma: { capability: 90, multiprocessors: 4, multiprocessorSharedBytes: 228 << 10 },
  mma: { capability: 80, multiprocessors: 4, multiprocessorSharedBytes: 164 << 10 },
};

export function createSmallAttentionModule(heads, { variant = 'mma', ...format } = {}) {
  const scaledHeads = { attentionScale: heads.headSize ** -0.5, ...heads };
  return new AttentionModule({
    kind: 'attention',
    heads: scaledHeads,
    type: 'bf16',
    gpu: SMALL_GPUS[variant],
    variant,
    pageSize: 64,
    ...format,
  });
}

/**
 * Returns a function that runs `launches` of the kernels of `module` on the CPU, with `edit` applied to their source.
 * With its argument `wrapKernel`, which comes from `LaunchOverlap`, each kernel starts before its predecessors end.
 */
export function createEmulatedLauncher(module, edit) {
  const signature = { arguments: ['pointer', 'u32', 'u32'], return: 'void' };
  const signatures = Object.fromEntries(getKernelNames(module).map((name) => [`${name}Grid`, signature]));
  const setOverlap = { arguments: ['pointer'], return: 'void' };
  const { functions } = dlopen(buildEmulator(module, edit), { ...signatures, setOverlap });
  return (launches, rowCount, parameter, wrapKernel) => {
    for (const { name, threadsPerBlock, fixedBlockCount = 0, threadsPerRow = 0, ...range } of launches) {
      const { minRowCount = 1, maxRowCount = Infinity } = range;
      const blockCount = fixedBlockCount + Math.ceil((rowCount * threadsPerRow) / threadsPerBlock);
      if (rowCount < minRowCount || rowCount > maxRowCount) continue;
      const runGrid = () => functions[`${name}Grid`](parameter, blockCount, threadsPerBlock);
      if (wrapKernel) wrapKernel({ name, setOverlap: functions.setOverlap, runGrid });
      else runGrid();
    }
  };
}

/** The KernelExecutor that calls `launch(launches, rowCount, parameter)`. `overlap` is an optional `LaunchOverlap`. */
export const toExecutor = (launch, overlap) => (launches, tensors, scalars) => {
  const addresses = tensors.map((tensor) => (tensor ? getRawPointer(tensor) : 0n));
  const wrapKernel = overlap && ((kernel) => overlap.runKernel(kernel, tensors));
  return launch(launches, scalars.rowCount, packKernelParameter(addresses, scalars), wrapKernel);
};

export const createEmulatedExecutor = (module, edit) => toExecutor(createEmulatedLauncher(module, edit));

/** Indexed by the handles in encoded launches. */
const loadedKernels = [];

export function loadEmulatedKernels(module, edit) {
  const addon = {
    loadCubin: () => createEmulatedLauncher(module, edit),
    getCudaKernel: (launcher, name) => loadedKernels.push({ launcher, name }) - 1,
  };
  return new FusedKernels(addon, undefined, module);
}

/** Mirrors `KernelLauncher::launch`, for the kernels of `loadEmulatedKernels`. */
export function launchEncoded(fields, rowCount, parameter, wrapKernel) {
  let hasLaunched = false;
  for (let offset = 0; offset < fields.length; offset += LAUNCH_FIELD_COUNT) {
    const [kernel, threadsPerBlock, , fixedBlockCount, threadsPerRow, minRowCount, maxRowCount] = fields.slice(offset);
    if (rowCount < minRowCount || rowCount > maxRowCount) continue;
    const { launcher, name } = loadedKernels[kernel];
    launcher([{ name, threadsPerBlock, fixedBlockCount, threadsPerRow }], rowCount, parameter, wrapKernel);
    hasLaunched = true;
  }
  return hasLaunched;
}
