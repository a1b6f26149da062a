// Detects overwritten live registers. SASS does not say which values the source program still needs, so these rules
// state what each operand of attention's two GEMMs, and of the weight GEMM, must hold, on every path to every MMA instruction.
import { getMmaOperands, hasTransposedDescriptor, isMma } from './instruction.ts';
import { findOperandOrigins, ZERO } from './value-origins.ts';

const isLoad = ({ opcode }) => ['LDG', 'LD', 'LDS', 'LDSM'].includes(opcode);
const isTransposedLoad = ({ opcode, modifiers }) => opcode === 'LDSM' && modifiers.includes('MT88');

/** PV reads its B operand transposed, and QK does not. */
function isValueGemm(graph, mma) {
  if (mma.opcode === 'HGMMA') return hasTransposedDescriptor(mma);
  return findOperandOrigins(graph, mma, mma.sources[1]).some(isTransposedLoad);
}

/** A query fragment is loaded once per work tile, so any second origin is a write between that load and a use. */
function findInvalidQueryOrigins(origins) {
  const load = origins.find(isLoad);
  return origins.filter((origin) => origin !== load && origin !== ZERO);
}

/** An accumulator holds zero, a result of the same GEMM, or such a value that the online softmax has rescaled. */
function isAccumulatorOrigin(graph, origin, isValues, ancestors = []) {
  if (origin === ZERO || ancestors.includes(origin)) return true;
  if (isMma(origin)) return isValueGemm(graph, origin) === isValues;
  const isAccumulator = (source) =>
    findOperandOrigins(graph, origin, source).every((next) =>
      isAccumulatorOrigin(graph, next, isValues, [...ancestors, origin]),
    );
  return (
    isValues && origin.opcode === 'FMUL' && origin.sources.filter((source) => /^R/.test(source)).some(isAccumulator)
  );
}

const rejectUnless = (isValid) => (origins) => origins.filter((origin) => !isValid(origin));

export function getAttentionOperandRules(graph, mma) {
  const { a, b, c } = getMmaOperands(mma);
  const isValues = isValueGemm(graph, mma);
  return [
    isValues
      ? ['softmax weights', a, rejectUnless(({ opcode }) => opcode === 'F2FP')]
      : ['query fragment', a, findInvalidQueryOrigins],
    ['KV fragment', b, rejectUnless((origin) => origin.opcode === 'LDSM' && isTransposedLoad(origin) === isValues)],
    ['accumulator', c, rejectUnless((origin) => isAccumulatorOrigin(graph, origin, isValues))],
  ];
}

/** Weights are loaded from shared memory, and then dequantized unless they have 16 bits. */
export function getGemmOperandRules(_graph, mma) {
  // With FP8 inputs, group scales are applied to the accumulators.
  const isRescale = ({ opcode }) => mma.opcode === 'QGMMA' && opcode === 'FMUL';
  const { a, b, c } = getMmaOperands(mma);
  return [
    ['weights', a, rejectUnless(({ opcode }) => ['LDS', 'LDSM', 'HFMA2', 'HMUL2', 'HADD2'].includes(opcode))],
    ['input fragment', b, rejectUnless(({ opcode }) => opcode === 'LDSM')],
    ['accumulator', c, rejectUnless((origin) => origin === ZERO || isMma(origin) || isRescale(origin))],
  ];
}

export function* checkMmaOperands(graph, getOperandRules) {
  for (const mma of graph.instructions.filter(isMma)) {
    for (const [content, registers, findInvalidOrigins] of getOperandRules(graph, mma)) {
      for (const register of registers) {
        const [origin] = findInvalidOrigins(findOperandOrigins(graph, mma, `R${register}`));
        if (!origin) continue;
        const message = `R${register} must hold the ${content} of "${mma.text}", but can come from "${origin.text}"`;
        yield { rule: 'overwritten-operand', message };
      }
    }
  }
}
