import type { Graph } from '../graph/onnx/graph.ts';

/**
 * The provider's operators that copy values or compute each element on its own. Its others may select a kernel or a
 * thread count by the number of rows, as Gemm, the norms and PagedAttention do.
 */
const INVARIANT_OPERATORS = new Set(
  'Add Cast Concat Constant FastGelu Gather Mul QuickGelu Reshape Sigmoid Slice Tanh'.split(' '),
);

const CONSEQUENCE = 'a cached prompt can get slightly different logits from an uncached one';

/** The start-up note for a `graph` whose output `logits` can depend on the batch. Undefined if it cannot. */
export function describeBatchVariance(graph: Graph, logits: string, isEnabled: boolean): string | undefined {
  if (!isEnabled) return `Batch invariance is off: ${CONSEQUENCE}.`;
  const operators = graph
    .listDependencies(logits)
    .filter(({ domain, operator }) => domain !== 'ai.reprise' && !INVARIANT_OPERATORS.has(operator))
    .map(({ operator }) => operator);
  if (operators.length === 0) return undefined;
  const names = new Intl.ListFormat('en-GB').format(new Set(operators));
  return `Batch invariance does not hold with ONNX Runtime's ${names}: ${CONSEQUENCE}.`;
}
