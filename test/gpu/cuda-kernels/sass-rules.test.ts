// Each rule of the SASS check, on synthetic listings: one correct kernel per variant, and single faults injected into it.
import { describe, expect, test } from 'vitest';
import { findListingViolations } from '../../support/cuda-kernels/sass/find-violations.ts';
import { parseInstruction } from '../../support/cuda-kernels/sass/instruction.ts';

/** In nvdisasm's format. A line of `code` that starts with # is an insertion point, and is dropped. */
function formatListing(code, { registerCount = 168, frameBytes = 0 } = {}) {
  const attributes = Object.entries({ REGCOUNT: registerCount, FRAME_SIZE: frameBytes }).map(
    ([name, value]) => `//----- nvinfo : EIATTR_${name}\n.word index@(attend)\n.word 0x${value.toString(16)}`,
  );
  const lines = code.split('\n').map((line) => line.trim());
  const formatLine = (line, index) =>
    line.endsWith(':') ? line : `/*${(16 * index).toString(16).padStart(4, '0')}*/ ${line} ;`;
  const body = lines.filter((line) => line && !line.startsWith('#')).map(formatLine);
  return [...attributes, '.section .text.attend,"ax",@progbits', ...body].join('\n');
}

const repeatForRegisters = (first, count, formatLine) =>
  Array.from({ length: count }, (_, offset) => formatLine(`R${first + offset}`)).join('\n');
const packWeights = repeatForRegisters(12, 4, (register) => `F2FP.BF16.F32.PACK_AB ${register}, R24, R25`);

// R8-11: queries. R12-15: softmax weights. R24 on: scores. R40 on: output accumulators.
const MMA_KERNEL = `
  LDG.E.128 R8, [R2.64]
  CS2R R40, SRZ
  CS2R R42, SRZ
  #prologue
  .L_loop:
  LDGSTS.E.BYPASS.128 [R4], [R2.64]
  LDSM.16.M88.4 R16, [R4]
  #keys
  HMMA.16816.F32.BF16 R24, R8.reuse, R16, RZ
  #softmax
  ${packWeights}
  FMUL R40, R5, R40
  LDSM.16.MT88.4 R16, [R4]
  #values
  HMMA.16816.F32.BF16 R40, R12, R18, R40
  @P0 BRA \`(.L_loop)
  #epilogue
  EXIT
  $subroutine:
  #subroutine
  RET.REL.NODEC R8 \`(attend)`;

// Software-pipelined: a tile's softmax overlaps the previous tile's PV, which the next iteration waits for.
const WGMMA_KERNEL = `
  LDG.E.128 R8, [R2.64]
  ${repeatForRegisters(40, 8, (register) => `IMAD.MOV.U32 ${register}, RZ, RZ, RZ`)}
  HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], RZ, !UPT, gsb0
  WARPGROUP.DEPBAR.LE gsb0, 0x0
  #prologue
  .L_loop:
  #iteration
  WARPGROUP.DEPBAR.LE gsb0, 0x0
  ${packWeights}
  FMUL R47, R47, R5
  LDGSTS.E.BYPASS.128 [R4], desc[UR8][R2.64]
  HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], RZ, !UPT, gsb0
  HGMMA.64x16x16.F32.BF16 R40, R12, gdesc[UR4].tnspB, R40
  #values
  HGMMA.64x16x16.F32.BF16 R40, R12, gdesc[UR8].tnspB, R40, gsb0
  #issued
  WARPGROUP.DEPBAR.LE gsb0, 0x1
  MUFU.EX2 R24, R24
  #softmax
  @P0 BRA \`(.L_loop)
  WARPGROUP.DEPBAR.LE gsb0, 0x0
  #epilogue
  EXIT`;

// R8-11: weights, as loaded and then dequantized. R16: inputs. R40 on: accumulators.
const GEMM_KERNEL = `
  CS2R R40, SRZ
  CS2R R42, SRZ
  .L_loop:
  LDGSTS.E.BYPASS.128 [R4], [R2.64]
  LDS.128 R8, [R4]
  HMUL2.BF16_V2 R8, R8, R5
  LDSM.16.M88.4 R16, [R4]
  #operands
  HMMA.16816.F32.BF16 R40, R8, R16, R40
  @P0 BRA \`(.L_loop)
  EXIT`;

const KERNELS = { mma: MMA_KERNEL, wgmma: WGMMA_KERNEL, 'gemm-mma': GEMM_KERNEL };
const EXPECTATION = { threadsPerBlock: 128, residentBlocks: 3, type: 'bf16' };

/** The distinct rules that `variant`'s kernel violates, with `insertions` at their named points. */
function findViolatedRules(variant, insertions, { expectation, ...resources } = {}) {
  let code = KERNELS[variant];
  for (const [point, text] of Object.entries(insertions)) {
    expect(code).toContain(`#${point}`);
    code = code.replace(`#${point}`, () => text);
  }
  const expectations = { attend: { ...EXPECTATION, variant, ...expectation } };
  return [...new Set(findListingViolations(formatListing(code, resources), expectations).map(({ rule }) => rule))];
}

describe('accepts', () => {
  test.each([
    ['the MMA kernel', 'mma', {}],
    ['the pipelined WGMMA kernel', 'wgmma', {}],
    ['the GEMM kernel', 'gemm-mma', {}],
    ['a query that is moved out and back', 'mma', { softmax: 'MOV R60, R9\nS2R R9, SR_TID.X\nMOV R9, R60' }],
    ['reuse of a query register after the loop', 'mma', { epilogue: 'FADD R8, R40, R41' }],
    ['a write that is jumped over', 'mma', { softmax: 'BRA `(.L_skip)\nFADD R8, R5, R6\n.L_skip:' }],
    [
      'a subroutine that writes other registers',
      'mma',
      { softmax: 'CALL.REL `($subroutine)', subroutine: 'MOV R6, R5' },
    ],
    ['a comparison of a query register', 'mma', { softmax: 'ISETP.NE.AND P0, PT, R8, RZ, PT' }],
    ['a conditional rescale', 'mma', { softmax: 'FMUL R6, R41, R5\nFSEL R41, R6, R41, P0' }],
    ['a read of an in-flight A operand', 'wgmma', { softmax: 'STS [R4], R12' }],
    ['an empty commit group', 'wgmma', { prologue: 'HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0' }],
  ])('%s', (_, variant, insertions) => {
    expect(findViolatedRules(variant, insertions)).toEqual([]);
  });
});

describe('overwritten-operand', () => {
  test.each([
    ['a query, through the back edge', 'mma', { softmax: 'FMNMX R11, R24, R25, !PT' }],
    ['a query, by another load', 'mma', { softmax: 'LDG.E R9, [R2.64]' }],
    ['a query, by a predicated write', 'mma', { softmax: '@P1 FADD R8, R5, R6' }],
    ['a query, on one side of a branch', 'mma', { softmax: 'BRA P1, `(.L_skip)\nFADD R8, R5, R6\n.L_skip:' }],
    ['a query, by a copy of a score', 'mma', { softmax: 'MOV R8, R24' }],
    ['a query, in a subroutine', 'mma', { softmax: 'CALL.REL `($subroutine)', subroutine: 'FADD R8, R5, R6' }],
    ['a query, between the prologue and the loop', 'wgmma', { prologue: 'F2FP.BF16.F32.PACK_AB R8, R24, R25' }],
    ['a softmax weight', 'mma', { values: 'IADD3 R15, R4, 0x1, RZ' }],
    ['a key fragment', 'mma', { keys: 'IADD3 R17, R4, 0x1, RZ' }],
    ['a value fragment, by a key fragment', 'mma', { values: 'LDSM.16.M88 R19, [R4]' }],
    ['an accumulator', 'mma', { softmax: 'MUFU.EX2 R43, R24' }],
    ["a GEMM's weights", 'gemm-mma', { operands: 'IADD3 R11, R4, 0x1, RZ' }],
    ["a GEMM's inputs", 'gemm-mma', { operands: 'LDS R17, [R4]' }],
    ["a GEMM's accumulator", 'gemm-mma', { operands: 'HMUL2.BF16_V2 R43, R8, R5' }],
    ['an accumulator, by a scaled score', 'mma', { softmax: 'FMUL R43, R24, 0.5' }],
  ])('%s', (_, variant, insertions) => {
    expect(findViolatedRules(variant, insertions)).toEqual(['overwritten-operand']);
  });
});

describe('in-flight-register', () => {
  test.each([
    ['a read of the scores before any wait', { issued: 'FADD R5, -|R31|, R6' }],
    ['a write to the weights, which a wait for 1 group does not retire', { softmax: 'FADD R15, R5, R6' }],
    ['a rescale of the accumulators before their wait', { softmax: 'FMUL R40, R40, R5' }],
    ['a write in the next iteration', { iteration: 'FADD R12, R5, R6' }],
    ['a write after a wait that is skipped', { softmax: '@P1 WARPGROUP.DEPBAR.LE gsb0, 0x0\nFADD R12, R5, R6' }],
    ['a write inside an uncommitted group', { values: 'F2FP.BF16.F32.PACK_AB R12, R5, R6' }],
  ])('%s', (_, insertions) => {
    expect(findViolatedRules('wgmma', insertions)).toEqual(['in-flight-register']);
  });
});

test.each([
  ['serialized-wgmma', 'wgmma', { values: 'WARPGROUP.DEPBAR.LE gsb0, 0x0' }],
  ['spill', 'mma', {}, { frameBytes: 8 }],
  ['spill', 'mma', { softmax: 'STL [R1], R8\nLDL R8, [R1]' }],
  ['occupancy', 'mma', {}, { registerCount: 169 }],
  ['occupancy', 'mma', {}, { registerCount: 65, expectation: { threadsPerBlock: 1024, residentBlocks: 1 } }],
  ['register-pool', 'wgmma', { prologue: 'USETMAXREG.DEALLOC.CTAPOOL 0x28' }, { registerCount: 160 }],
  ['copy-width', 'mma', { prologue: 'LDGSTS.E.64 [R4], [R2.64]' }],
  ['operand-type', 'mma', {}, { expectation: { type: 'f16' } }],
  ['operand-type', 'wgmma', {}, { expectation: { type: 'f16' } }],
])('%s in the %s kernel (%#)', (rule, variant, insertions, options) => {
  expect(findViolatedRules(variant, insertions, options)).toEqual([rule]);
});

test.each([
  ['mma', 'wgmma'],
  ['wgmma', 'mma'],
])('the %s kernel does not pass as the %s variant', (actualVariant, variant) => {
  const rules = findViolatedRules(actualVariant, {}, { expectation: { variant } });
  expect(rules).toEqual(['missing-instruction', 'unexpected-instruction']);
});

test('reports an expected kernel that the listing lacks', () => {
  const violations = findListingViolations(formatListing('EXIT'), { other: EXPECTATION });
  expect(violations).toMatchObject([{ kernel: 'other', rule: 'missing-kernel' }]);
});

test.each([
  ['an empty listing', '', /no \.text section/],
  ['an unknown line format', formatListing('{ EXIT }'), /Cannot parse/],
  ['an indirect branch', formatListing('BRX R4 -0x10'), /Cannot determine the target/],
  ['a missing attribute', formatListing('EXIT').replace('index@(attend)', 'index@(other)'), /no EIATTR_REGCOUNT/],
])('throws on %s instead of accepting it', (_, listing, error) => {
  expect(() => findListingViolations(listing)).toThrow(error);
});

test.each([
  ['HGMMA.64x256x16.F32 R24, R8, gdesc[UR4], R24', 24, 128],
  ['IMAD.WIDE.U32 R6, R2, R3, RZ', 6, 2],
  ['IMNMX.U64 PT, PT, R16, R18, R24, !PT, !PT', 16, 2],
  ['SHF.L.U64.HI R6, R2, 0x4, R3', 6, 1],
  ['SHFL.BFLY PT, R15, R12, 0x2, 0x1f', 15, 1],
  ['STG.E.128 [R2.64], R12', undefined, 0],
])('decodes the destination of %s', (text, firstRegister, registerCount) => {
  const { writtenRegisters } = parseInstruction(`/*0000*/ ${text} ;`);
  expect([writtenRegisters[0], writtenRegisters.length]).toEqual([firstRegister, registerCount]);
});
