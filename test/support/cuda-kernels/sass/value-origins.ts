// Traces a register's value back through copies to the instructions that computed it.
import { parseRegister } from './instruction.ts';

export const ZERO = { text: 'the constant 0' };
const UNINITIALIZED = { text: 'no instruction' };

/** The operands, one of which `instruction` copies to its destination. Undefined if it computes a new value. */
function getCopiedOperands({ mnemonic, opcode, sources }) {
  if (opcode === 'MOV' || opcode === 'CS2R') return [sources[0]];
  if (opcode === 'SEL' || opcode === 'FSEL') return sources.slice(0, 2);
  // ptxas spreads copies over the execution units, as 0 * 0 + x.
  if (/^(IMAD|HFMA2)/.test(mnemonic) && sources.slice(0, 2).every((source) => /^-?RZ$/.test(source))) {
    return sources.slice(2);
  }
  return undefined;
}

/** The origins of `operand` as `reader` reads it: instructions, ZERO, or an object with only a `text`. */
export function findOperandOrigins(graph, reader, operand) {
  const origins = new Set();
  const visitedCopies = new Set();
  function traceOperand(instruction, source, offset) {
    const first = parseRegister(source);
    if (first === undefined) {
      origins.add(/^([SU]?RZ|0|0x0)$/.test(source) ? ZERO : instruction);
      return;
    }
    const register = first + offset;
    for (const writer of graph.getReachingDefinitions(instruction, register)) {
      const copiedOperands = writer && getCopiedOperands(writer);
      const copyKey = `${register} ${writer?.text}`;
      if (!copiedOperands) origins.add(writer ?? UNINITIALIZED);
      else if (!visitedCopies.has(copyKey)) {
        visitedCopies.add(copyKey);
        for (const copied of copiedOperands) traceOperand(writer, copied, register - writer.writtenRegisters[0]);
      }
    }
  }
  traceOperand(reader, operand, 0);
  // A reloaded spill hides its origin, and is a violation already.
  return [...origins].filter(({ opcode }) => opcode !== 'LDL');
}
