import type { PerLayerEmbedding } from '../../model/model-spec.ts';
import type { GraphBackend } from './graph-backend.ts';
import type { Graph } from './onnx/graph.ts';
import { addReshape, addScale } from './standard-nodes.ts';

/** Returns every layer's vector for each of `tokens`, as `[tokens, layers * size]`. */
export function addPerLayerEmbeddings(
  graph: Graph,
  backend: GraphBackend,
  { size, table, tableScale, projection, projectionScale, norm, outputScale }: PerLayerEmbedding,
  embeddings: string,
  tokens: string,
): string {
  const type = backend.activationType;
  const projected = backend.addLinear(graph, embeddings, { projections: [projection], scale: projectionScale });
  const normalized = addReshape(
    graph,
    backend.addNorm(graph, addReshape(graph, projected, size), norm),
    table.shape[1]!,
  );
  const tableRows = addScale(graph, type, backend.addEmbedding(graph, table, tokens), tableScale);
  return addScale(graph, type, graph.addNode('Add', [normalized, tableRows]), outputScale);
}
