// Checks compiled kernels by reading their machine code, since CI has no GPU to run them on.
import { AMPERE } from '../../../../src/runner/gpu/cuda/kernel-module.ts';
import { ControlFlowGraph } from './control-flow.ts';
import { checkInstructions } from './instruction-rules.ts';
import { parseKernels } from './listing.ts';
import { checkMmaOperands, getAttentionOperandRules, getGemmOperandRules } from './operand-rules.ts';
import { checkOccupancy, checkRegisterPool, checkSpills } from './resource-rules.ts';
import { disassembleCubin } from './toolchain.ts';
import { checkInFlightRegisters, checkSerialization } from './wgmma-rules.ts';

/** The instruction rules of the sparse attention kernels, which differ within their module. */
const SPARSE_VARIANTS = { scoreGroups: 'mma', selectGroups: 'selection', attendSelectedGroups: 'mma' };

/** The scans need resident warps to hide their loads' latency. */
const SAMPLING_EXPECTATIONS = {
  scanLogits: { residentBlocks: 3, variant: 'scan' },
  buildHistogram: { residentBlocks: 3, variant: 'selection' },
  selectTokens: { residentBlocks: 1, variant: 'selection' },
  computeLogprobs: { residentBlocks: 1, variant: 'scan' },
};

/** What a module expects of each kernel, by name. Attention and the recurrence have a fixed grid. */
export function getExpectations({ spec: { kind, variant = kind, type, gpu }, launches, tiles }) {
  if (kind === 'gemm') {
    const getVariant = ({ isWgmma }) => (isWgmma ? 'gemm-wgmma' : gpu.capability < AMPERE ? 'gemm-turing' : 'gemm-mma');
    const getTypes = (tile) =>
      tile.hasFp8Inputs ? { variant: 'gemm-fp8', type: 'fp8' } : { variant: getVariant(tile), type };
    return Object.fromEntries(tiles.map((tile) => [tile.name, { ...tile, ...getTypes(tile) }]));
  }
  if (kind === 'skinny-gemm') {
    const expectation = { residentBlocks: 2, variant: 'gemm-skinny', type };
    return Object.fromEntries(launches.map(({ name, threadsPerBlock }) => [name, { threadsPerBlock, ...expectation }]));
  }
  if (kind === 'sampling') {
    return Object.fromEntries(
      launches.map(({ name, threadsPerBlock }) => [name, { threadsPerBlock, ...SAMPLING_EXPECTATIONS[name] }]),
    );
  }
  const getVariant = (name) => {
    if (kind === 'sparse-attention') return SPARSE_VARIANTS[name];
    return name === 'combineSplitKv' ? undefined : variant;
  };
  return Object.fromEntries(
    launches.map(({ name, threadsPerBlock, fixedBlockCount, threadsPerRow }) => [
      name,
      fixedBlockCount && !threadsPerRow && kind !== 'expert'
        ? { threadsPerBlock, residentBlocks: fixedBlockCount / gpu.multiprocessors, variant: getVariant(name), type }
        : { threadsPerBlock, residentBlocks: 1, ...(name === 'computeRouterLogits' && { variant: 'router', type }) },
    ]),
  );
}

function* checkKernel(kernel, expectation) {
  yield* checkSpills(kernel);
  yield* checkRegisterPool(kernel);
  if (expectation?.threadsPerBlock) yield* checkOccupancy(kernel, expectation);
  if (expectation?.variant) yield* checkInstructions(kernel, expectation);
  const graph = new ControlFlowGraph(kernel);
  yield* checkSerialization(graph);
  yield* checkInFlightRegisters(graph);
  if (expectation?.variant?.startsWith('gemm')) yield* checkMmaOperands(graph, getGemmOperandRules);
  // The router multiplies operands that it loads from global memory.
  else if (expectation?.variant !== 'router') yield* checkMmaOperands(graph, getAttentionOperandRules);
}

/** As `findViolations`, for nvdisasm's output. */
export function findListingViolations(listing, expectations = {}) {
  const kernels = parseKernels(listing);
  if (kernels.length === 0) throw new Error('The listing has no .text section');
  const missingNames = Object.keys(expectations).filter((name) => !kernels.some((kernel) => kernel.name === name));
  return [
    ...missingNames.map((kernel) => ({ kernel, rule: 'missing-kernel', message: 'the cubin does not define it' })),
    ...kernels.flatMap((kernel) =>
      Array.from(checkKernel(kernel, expectations[kernel.name]), (violation) => ({
        kernel: kernel.name,
        ...violation,
      })),
    ),
  ];
}

/**
 * Returns a `{ kernel, rule, message }` for each violation in `cubin`. `expectations` maps kernel names to
 * `{ threadsPerBlock, residentBlocks, variant, type }`, which the occupancy and instruction rules need. The others always run.
 */
export async function findViolations(cubin, expectations) {
  return findListingViolations(await disassembleCubin(cubin), expectations);
}

/** One line for each kernel and rule, since one fault usually affects many registers. */
export function summarizeViolations(violations) {
  const groups = Map.groupBy(violations, ({ kernel, rule }) => `${kernel}, ${rule}`);
  return Array.from(groups, ([key, group]) => `${key} (${group.length}): ${group[0].message}`);
}
