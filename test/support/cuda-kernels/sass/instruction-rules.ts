// The instructions that a kernel's speed depends on.
import { isMma } from './instruction.ts';

const VARIANT_OPCODES = {
  wgmma: { required: ['HGMMA', 'LDGSTS'], forbidden: ['HMMA'] },
  mma: { required: ['HMMA', 'LDSM', 'LDGSTS'], forbidden: ['HGMMA'] },
  router: { required: ['HMMA', 'LDG'], forbidden: ['LD'] },
  'gemm-wgmma': { required: ['HGMMA', 'LDGSTS', 'UBLKCP', 'SYNCS'], forbidden: ['HMMA', 'LD'] },
  'gemm-fp8': { required: ['QGMMA', 'LDGSTS', 'UBLKCP', 'SYNCS'], forbidden: ['HMMA', 'LD'] },
  'gemm-mma': { required: ['HMMA', 'LDSM', 'LDGSTS'], forbidden: ['HGMMA', 'LD'] },
  'gemm-skinny': { required: ['HMMA', 'LDSM', 'LDGSTS', 'SYNCS'], forbidden: ['HGMMA', 'LD'] },
  'gemm-turing': { required: ['HMMA', 'LDSM', 'STS'], forbidden: ['LD'] },
  selection: { required: ['ATOMS', 'LDG'], forbidden: ['LD', 'ATOM', 'ATOMG'] },
  scan: { required: ['LDG', 'SHFL'], forbidden: ['LD'] },
  // LD is a generic load, where a shared or global one was intended.
  'delta-net': { required: ['FFMA', 'SHFL', 'LDS', 'LDGSTS'], forbidden: ['LD'] },
};
/** The modifiers after an MMA's shape: the accumulator's type, then the inputs' unless that is F16. */
const MMA_TYPE_MODIFIERS = { bf16: 'F32.BF16', f16: 'F32', fp8: 'F32.E4M3.E4M3' };

export function* checkInstructions({ instructions }, { variant, type }) {
  const { required, forbidden } = VARIANT_OPCODES[variant];
  const opcodes = new Set(instructions.map(({ opcode }) => opcode));
  for (const opcode of new Set(required).difference(opcodes)) {
    yield { rule: 'missing-instruction', message: `the ${variant} variant has no ${opcode}` };
  }
  for (const instruction of instructions) {
    const { opcode, modifiers, text, writtenRegisters } = instruction;
    if (forbidden.includes(opcode)) {
      yield { rule: 'unexpected-instruction', message: `the ${variant} variant has "${text}"` };
    }
    if (opcode === 'LDGSTS' && !modifiers.includes('128')) {
      yield { rule: 'copy-width', message: `"${text}" copies fewer than 128 bits` };
    }
    // A WGMMA into RZ only commits a group.
    if (
      isMma(instruction) &&
      writtenRegisters.length > 0 &&
      modifiers.slice(1).join('.') !== MMA_TYPE_MODIFIERS[type]
    ) {
      yield { rule: 'operand-type', message: `"${text}" does not multiply ${type} into f32` };
    }
  }
}
