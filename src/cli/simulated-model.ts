import { locateModel } from '../model/locate-model.ts';
import { createEmptyTensor, createModelSpec, readModelConfig } from '../model/read-model-spec.ts';
import { requireAddon } from '../native/addon.ts';
import { createCacheLayout } from '../runner/cache-layout.ts';
import { createCpuBackend } from '../runner/graph/cpu-backend.ts';
import { countPagesForTokens } from '../runner/kv-memory-budget.ts';
import type { SimulatedModel } from '../tools/simulate/replay.ts';
import { ProgressDisplay } from './progress-display.ts';

/** Returns a model's cache layout on the CPU with 16-bit KV. It reads only config.json. */
export async function readSimulatedModel(nameOrPath: string): Promise<SimulatedModel> {
  const display = new ProgressDisplay(process.stderr);
  const { name, directory } = await locateModel(nameOrPath, {
    includeWeights: false,
    onProgress: (progress) => display.showDownload(progress),
  }).finally(() => display.stop());
  const spec = createModelSpec(readModelConfig(directory), createEmptyTensor);
  const addon = requireAddon();
  const backend = createCpuBackend({
    addon,
    kernels: addon.kernelSets[0]!,
    threads: 1,
    weightFormat: 'bf16',
    kvFormat: 'bf16',
  });
  const layout = createCacheLayout(spec, backend.kvFormat, backend.gatedDeltaNet?.getStateUnits);
  const { cacheGroups, pageBytes } = layout;
  return { name, cacheGroups, pageBytes, countPages: (kvTokens) => countPagesForTokens(layout, kvTokens) };
}
