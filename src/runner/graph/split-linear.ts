import { isDeepStrictEqual } from 'node:util';
import type { Projection } from '../../model/model-spec.ts';
import { getInputOrder, getWeightEncoding, type Weight } from '../../model/weights/quantized-weight.ts';
import type { GraphBackend, LinearLayer } from './graph-backend.ts';
import type { Graph } from './onnx/graph.ts';

function canShareGemm({ weight: first }: Projection, { weight: second }: Projection): boolean {
  return (
    getInputOrder(first) === getInputOrder(second) &&
    isDeepStrictEqual(getWeightEncoding(first), getWeightEncoding(second))
  );
}

/** Splits `projections` into runs that each have one encoding and one input order. */
export function splitProjections(projections: readonly Projection[]): Projection[][] {
  const runs: Projection[][] = [];
  for (const projection of projections) {
    const run = runs.at(-1);
    if (run && canShareGemm(run[0]!, projection)) run.push(projection);
    else runs.push([projection]);
  }
  return runs;
}

function omitInputOrder(projection: Projection): Projection {
  return { ...projection, weight: { ...projection.weight, inputOrder: undefined } as Weight };
}

/** Adds a layer whose weights have one encoding and one input order. */
function addUniformLinear(graph: Graph, backend: GraphBackend, input: string, layer: LinearLayer): string {
  const inputOrder = getInputOrder(layer.projections[0]!.weight);
  if (!inputOrder) return backend.addLinear(graph, input, layer);
  const normalized = layer.norm ? backend.addNorm(graph, input, layer.norm) : input;
  const indices = graph.addConstant('i32', [inputOrder.length], (target) =>
    new Int32Array(target.buffer, target.byteOffset, inputOrder.length).set(inputOrder),
  );
  const reordered = graph.addNode('Gather', [normalized, indices], { attributes: { axis: 1 } });
  const [gate, projections] = [layer.gate && omitInputOrder(layer.gate), layer.projections.map(omitInputOrder)];
  return backend.addLinear(graph, reordered, { ...layer, norm: undefined, gate, projections });
}

function addSplitLinear(graph: Graph, backend: GraphBackend, input: string, layer: LinearLayer): string {
  const { norm, gate, activation, multiplier } = layer;
  if (gate && !layer.projections.every((projection) => canShareGemm(gate, projection))) {
    const gated = addUniformLinear(graph, backend, input, { norm, projections: [gate], activation, multiplier });
    const ungatedLayer = { ...layer, gate: undefined, activation: undefined, multiplier: gated };
    return addSplitLinear(graph, backend, input, ungatedLayer);
  }
  const runs = splitProjections(layer.projections);
  if (runs.length === 1) return addUniformLinear(graph, backend, input, layer);
  if (multiplier || layer.scale || layer.softCap || layer.residual || layer.output)
    throw new Error('A layer whose projections differ in encoding can have only a norm and an activation');
  const parts = runs.map((projections) => addUniformLinear(graph, backend, input, { norm, projections, activation }));
  return graph.addNode('Concat', parts, { attributes: { axis: 1 } });
}

/**
 * Returns `backend` with an `addLinear` that accepts mixed encodings and applies `inputOrder`. The `addLinear` of
 * `backend` itself receives weights of one encoding, with no `inputOrder`.
 */
export function withSplitLinear(backend: GraphBackend): GraphBackend {
  const addLinear: GraphBackend['addLinear'] = (graph, input, layer) => addSplitLinear(graph, backend, input, layer);
  return Object.assign(Object.create(backend), { addLinear });
}
