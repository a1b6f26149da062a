import type { Norm, Sublayer } from '../../model/model-spec.ts';
import type { GraphBackend, LinearLayer } from './graph-backend.ts';
import type { Graph } from './onnx/graph.ts';
import { addScale } from './standard-nodes.ts';

/** A branch's result is `branch * scale + residual`. */
export type BranchTarget = Pick<LinearLayer, 'scale' | 'residual'>;

/** Returns `norm(branch) * scale + residual`. With no norm, `addBranch` applies `target` in its last operator. */
export function addNormalizedBranch(
  graph: Graph,
  backend: GraphBackend,
  norm: Norm | undefined,
  target: BranchTarget,
  addBranch: (target: BranchTarget) => string,
): string {
  if (!norm) return addBranch(target);
  const scaled = addScale(graph, backend.activationType, backend.addNorm(graph, addBranch({}), norm), target.scale);
  return target.residual ? graph.addNode('Add', [target.residual, scaled]) : scaled;
}

/** Returns `outputNorm(output(input)) * scale + residual`. */
export function addSublayerOutput(
  graph: Graph,
  backend: GraphBackend,
  input: string,
  { output, outputNorm }: Pick<Sublayer, 'output' | 'outputNorm'>,
  target: BranchTarget,
): string {
  return addNormalizedBranch(graph, backend, outputNorm, target, (linearTarget) =>
    backend.addLinear(graph, input, { projections: [output], ...linearTarget }),
  );
}
