// Compares the skinny GEMM kernels with an f64 reference. `CublasProbe` then compares their bits with cuBLAS's.
import { toFloat32 } from '../../../model/weights/float-types.ts';
import {
  describeSkinnyLaunch,
  SKINNY_TILES,
  type SkinnyGemmSpec,
  type SkinnyTile,
} from '../cuda/skinny-gemm-module.ts';
import type { KernelCheck } from './check-kernels.ts';
import { createProjector, createStoredTensor, GEMM_TOLERANCE, getMaxGemmError } from './gemm-check.ts';
import type { KernelExecutor } from './kernel-executor.ts';
import { createNanTensor, createRandomTensor } from './tensors.ts';

/** The inputs wrap the ring, and the outputs fill one block and part of another. */
function measureTileError({ type }: SkinnyGemmSpec, execute: KernelExecutor, tile: SkinnyTile): number {
  const [rowCount, inputSize, outputSize] = [
    tile.rows,
    (tile.stageCount + 2) * tile.stageInputs,
    16 * tile.consumerWarps + 3,
  ];
  const input = createRandomTensor('input', type, rowCount * inputSize, 2);
  const weight = createStoredTensor('weight', type, [outputSize, inputSize], Math.sqrt(3 / inputSize));
  const bias = createStoredTensor('bias', type, [outputSize], 1);
  const output = createNanTensor(2 * rowCount * outputSize);
  const scalars = { rowCount, columnCount: inputSize, intArgument: outputSize };
  execute([describeSkinnyLaunch(tile, outputSize)], [input, weight.read(), bias.read(), output], scalars);
  const [project, values] = [createProjector({ weight, bias }), toFloat32(type, input)];
  const rows = Array.from({ length: rowCount }, (_, row) => values.subarray(row * inputSize, (row + 1) * inputSize));
  return getMaxGemmError(toFloat32(type, output), rows.flatMap(project));
}

export function listSkinnyGemmChecks(spec: SkinnyGemmSpec): KernelCheck[] {
  return SKINNY_TILES.map((tile) => ({
    name: 'GEMM',
    tolerance: GEMM_TOLERANCE,
    measureError: (execute) => measureTileError(spec, execute, tile),
  }));
}
