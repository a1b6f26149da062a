import { listLayers, type ModelSpec } from '../../../model/model-spec.ts';
import { listQuantizedWeights, type Weight } from '../../../model/weights/quantized-weight.ts';

const listMoeLayers = (model: ModelSpec) =>
  listLayers(model)
    .map(({ feedForward }) => feedForward)
    .filter((feedForward) => feedForward.kind === 'moe');

/** The weights that the GEMM kernels multiply: the quantized ones and the experts'. cuBLAS multiplies the others. */
export function listGemmWeights(model: ModelSpec): Weight[] {
  const expertWeights = listMoeLayers(model).flatMap(({ experts }) =>
    experts.flatMap(({ gate, up, output }) => [gate.weight, up.weight, output.weight]),
  );
  return [...new Set([...listQuantizedWeights(model), ...expertWeights])];
}

/** The first feature of `model` that the provider's operators cannot run, as a phrase for an error message. */
export function findWeightKernelFeature(model: ModelSpec): string | undefined {
  if (listMoeLayers(model).length > 0) return 'mixture-of-experts layers';
  return listQuantizedWeights(model).length > 0 ? 'quantized weights' : undefined;
}
