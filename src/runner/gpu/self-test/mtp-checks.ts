// The MTP kernels' outputs are copies and token ids, so an error is the number of wrong elements.
import { fromFloat32, toFloat32 } from '../../../model/weights/float-types.ts';
import { DRAFT_SELECTION_LAUNCHES, describeShift, type MtpSpec } from '../cuda/mtp-module.ts';
import type { KernelCheck } from './check-kernels.ts';
import type { KernelExecutor } from './kernel-executor.ts';
import { createNanTensor, createRandomTensor } from './tensors.ts';

/** A hidden state spans two pages, and ends inside its last unit. */
const [HIDDEN_STATE_SIZE, UNIT_SIZE, PAGE_FLOATS] = [600, 256, 576];
const LAYOUT = { pageStride: 4 * PAGE_FLOATS, pagesPerState: 2, unitsPerPage: 2, firstUnit: 1, unitCount: 3 };
const STATE_TABLE = [4, 1, 0, 5, 3, 2];
/** More than one iteration of the kernel's loop. */
const VOCABULARY_SIZE = 20_011;

const countMismatches = (actual: ArrayLike<number>, expected: ArrayLike<number>) =>
  Array.from(expected).filter((value, index) => value !== actual[index]).length;

function getPoolIndex(state: number, column: number): number {
  const unit = LAYOUT.firstUnit + Math.floor(column / UNIT_SIZE);
  const page = STATE_TABLE[state * LAYOUT.pagesPerState + Math.floor(unit / LAYOUT.unitsPerPage)]!;
  return page * PAGE_FLOATS + (unit % LAYOUT.unitsPerPage) * UNIT_SIZE + (column % UNIT_SIZE);
}

/** One sequence overwrites the state that it starts from, and one starts from no state. */
function measureShiftError({ type }: MtpSpec, execute: KernelExecutor): number {
  const [previousRows, sequenceIndices] = [Int32Array.of(-1, 0, 1, -1, 3), Int32Array.of(0, 0, 0, 1, 1)];
  const [sources, targets] = [Int32Array.of(1, -1), Int32Array.of(-1, 2, 1, -1, 0)];
  const input = createRandomTensor('hiddenStates', type, previousRows.length * HIDDEN_STATE_SIZE, 4);
  const hiddenStates = toFloat32(type, input);
  const pool = toFloat32(type, createRandomTensor('pool', type, STATE_TABLE.length * PAGE_FLOATS, 4));
  const expectedOutput = hiddenStates.map((_, index) => {
    const [row, column] = [Math.floor(index / HIDDEN_STATE_SIZE), index % HIDDEN_STATE_SIZE];
    const [previousRow, source] = [previousRows[row]!, sources[sequenceIndices[row]!]!];
    if (previousRow >= 0) return hiddenStates[previousRow * HIDDEN_STATE_SIZE + column]!;
    return source >= 0 ? pool[getPoolIndex(source, column)]! : 0;
  });
  const expectedPool = pool.slice();
  for (const [row, target] of targets.entries()) {
    for (let column = 0; target >= 0 && column < LAYOUT.unitCount * UNIT_SIZE; column++) {
      const value = column < HIDDEN_STATE_SIZE ? hiddenStates[row * HIDDEN_STATE_SIZE + column]! : 0;
      expectedPool[getPoolIndex(target, column)] = value;
    }
  }
  const output = createNanTensor(input.length);
  const { launches, ...scalars } = describeShift(HIDDEN_STATE_SIZE, { ...LAYOUT, unitBytes: 4 * UNIT_SIZE }, true);
  const stateInputs = [pool, undefined, sequenceIndices, sources, targets, Int32Array.from(STATE_TABLE)];
  execute(launches, [previousRows, ...stateInputs, input, output], { rowCount: previousRows.length, ...scalars });
  return countMismatches(toFloat32(type, output), expectedOutput) + countMismatches(pool, expectedPool);
}

function measureSelectionError({ type }: MtpSpec, execute: KernelExecutor): number {
  // The ids of each row's largest logits. Row 2 is padding, and the last row is NaN.
  const bestIds = [[VOCABULARY_SIZE - 1], [1000, 1031, 2024, 17_000], [9], [16_400], []];
  const tokenIndices = Int32Array.of(4, 0, -1, 2, 6);
  const logits = toFloat32(type, createRandomTensor('logits', type, bestIds.length * VOCABULARY_SIZE, 4));
  for (const [row, ids] of bestIds.entries()) for (const id of ids) logits[row * VOCABULARY_SIZE + id] = 5;
  logits.fill(Number.NaN, -VOCABULARY_SIZE);
  const tokens = new Int32Array(8).fill(-1);
  const scalars = { rowCount: bestIds.length, columnCount: VOCABULARY_SIZE };
  execute(
    DRAFT_SELECTION_LAUNCHES,
    [fromFloat32(type, logits), tokenIndices, tokens, undefined, undefined, undefined],
    scalars,
  );
  return countMismatches(tokens, [-1, 1000, -1, 16_400, -1, VOCABULARY_SIZE - 1, -1, 0]);
}

/** In each row, the exact argmax has the second highest approximate logit of its warp, and others are higher still. */
function measureRescoringError({ type }: MtpSpec, execute: KernelExecutor): number {
  const [rowCount, vocabularySize, inputSize] = [2, 1100, 528];
  const input = createRandomTensor('lmHeadInput', type, rowCount * inputSize, 1);
  const lmHead = createRandomTensor('lmHead', type, vocabularySize * inputSize, 1);
  const [inputValues, weights] = [toFloat32(type, input), toFloat32(type, lmHead)];
  const logits = new Float32Array(rowCount * vocabularySize);
  const expectedTokens = Array.from({ length: rowCount }, (_, row) => {
    const exactLogits = Array.from({ length: vocabularySize }, (_, id) =>
      weights
        .subarray(id * inputSize, (id + 1) * inputSize)
        .reduce((sum, weight, i) => sum + weight * inputValues[row * inputSize + i]!, 0),
    );
    const bestId = exactLogits.indexOf(Math.max(...exactLogits));
    for (const [rank, id] of [bestId, bestId ^ 1, (bestId + 64) % 1024].entries())
      logits[row * vocabularySize + id] = rank + 1;
    return [-1, bestId];
  });
  const tokens = new Int32Array(2 * rowCount).fill(-1);
  const tensors = [fromFloat32(type, logits), Int32Array.of(0, 2), tokens, input, lmHead, undefined];
  execute(DRAFT_SELECTION_LAUNCHES, tensors, { rowCount, columnCount: vocabularySize, intArgument: inputSize });
  return countMismatches(tokens, expectedTokens.flat());
}

export function listMtpChecks(spec: MtpSpec): KernelCheck[] {
  return [
    { name: 'hiddenStateShift', tolerance: 0, measureError: (execute) => measureShiftError(spec, execute) },
    { name: 'draftSelection', tolerance: 0, measureError: (execute) => measureSelectionError(spec, execute) },
    { name: 'draftRescoring', tolerance: 0, measureError: (execute) => measureRescoringError(spec, execute) },
  ];
}
