// Compares the expert routing kernels with f64 references. An error is Infinity if an index is wrong.
import { isDeepStrictEqual } from 'node:util';
import { toFloat32 } from '../../../model/weights/float-types.ts';
import { createRandomInputOrder } from '../../../model/weights/random-quantized-weight.ts';
import { type ExpertModule, TOKENS_PER_BLOCK } from '../cuda/expert-module.ts';
import type { KernelCheck } from './check-kernels.ts';
import type { KernelExecutor } from './kernel-executor.ts';
import { createNanTensor, createRandomTensor, NAN_BYTE } from './tensors.ts';

/** Token `t` has input row `t % INPUT_ROW_COUNT`, which keeps the reference cheap in a large step. */
const INPUT_ROW_COUNT = 7;
const NAN_ROW = 5;
/** Every logit of this row ties, unless the router has a bias. */
const ZERO_ROW = 3;
/** More tokens than `groupPairs` has threads, so that its loop repeats. */
const LARGE_TOKEN_COUNT = 531;
const [LOGITS_SCALE, OUTPUT_SCALE] = [0.75, 0.6];
/** An input size that differs from any hidden size, as the down projection's does. */
const INTERMEDIATE_SIZE = 24;

export interface RoutingCase {
  readonly tokenCount: number;
  readonly normalizesSelected: boolean;
  /** Whether the router has a bias and expert scales. */
  readonly hasVectors: boolean;
}

const listIndices = (count: number) => Array.from({ length: count }, (_, index) => index);
const getMaxError = (count: number, getError: (index: number) => number) =>
  listIndices(count).reduce((max, index) => Math.max(max, getError(index)), 0);

/** Runs the router on seeded inputs, and returns them with the routing tensor. */
export function runRouter(module: ExpertModule, execute: KernelExecutor, routingCase: RoutingCase) {
  const { tokenCount, normalizesSelected, hasVectors } = routingCase;
  const { type, shape } = module.spec;
  const { hiddenSize, expertCount } = shape;
  const rowBytes = 2 * hiddenSize;
  const rows = createRandomTensor('router input', type, INPUT_ROW_COUNT * hiddenSize, 2)
    .fill(0, ZERO_ROW * rowBytes, (ZERO_ROW + 1) * rowBytes)
    .fill(NAN_BYTE, NAN_ROW * rowBytes, (NAN_ROW + 1) * rowBytes);
  const input = new Uint8Array(tokenCount * rowBytes);
  for (let offset = 0; offset < input.length; offset += rows.length) {
    input.set(rows.subarray(0, input.length - offset), offset);
  }
  const weights = createRandomTensor('router', type, expertCount * hiddenSize, 3 / Math.sqrt(hiddenSize));
  const [bias, expertScales] = ['bias', 'scales'].map((name) =>
    hasVectors ? toFloat32(type, createRandomTensor(name, type, expertCount, 1)) : undefined,
  );
  const tensor = createNanTensor(2 * tokenCount * module.routingWidth);
  execute(module.routerLaunches, [input, weights, bias, expertScales, tensor], {
    rowCount: tokenCount,
    intArgument: Number(normalizesSelected),
    floatArgument: LOGITS_SCALE,
  });
  const values = { rows: toFloat32(type, rows), routerWeights: toFloat32(type, weights), bias, expertScales };
  return { ...values, tensor, ...module.viewRouting(tensor, tokenCount) };
}

type RouterRun = ReturnType<typeof runRouter>;

/** Whether every pair has an expert that exists, and is listed under it in ascending order. */
function isGrouped({ experts, expertOffsets, sortedPairs }: RouterRun): boolean {
  const expectedPairs = listIndices(experts.length).sort((a, b) => experts[a]! - experts[b]! || a - b);
  const expectedOffsets = new Int32Array(expertOffsets.length);
  for (const expert of experts) expectedOffsets[expert + 1]!++;
  for (let i = 1; i < expectedOffsets.length; i++) expectedOffsets[i]! += expectedOffsets[i - 1]!;
  return (
    expectedOffsets.at(-1) === experts.length &&
    isDeepStrictEqual(expertOffsets, expectedOffsets) &&
    isDeepStrictEqual([...sortedPairs], expectedPairs)
  );
}

/** The maximum absolute error in a logit or a routing weight. Tokens with equal inputs must agree bitwise. */
export function measureRoutingError(module: ExpertModule, execute: KernelExecutor, routingCase: RoutingCase): number {
  const { hiddenSize, expertCount, expertsPerToken } = module.spec.shape;
  const run = runRouter(module, execute, routingCase);
  const { rows, routerWeights, bias, expertScales } = run;
  const getToken = (token: number) => ({
    logits: run.logits.subarray(token * expertCount, (token + 1) * expertCount),
    experts: [...run.experts.subarray(token * expertsPerToken, (token + 1) * expertsPerToken)],
    weights: [...run.weights.subarray(token * expertsPerToken, (token + 1) * expertsPerToken)],
  });
  const measureTokenError = (token: number) => {
    const { logits, experts, weights } = getToken(token);
    if (token % INPUT_ROW_COUNT === NAN_ROW) return new Set(experts).size === expertsPerToken ? 0 : Infinity;
    if (token >= INPUT_ROW_COUNT)
      return isDeepStrictEqual(getToken(token), getToken(token % INPUT_ROW_COUNT)) ? 0 : Infinity;
    const logitsError = getMaxError(expertCount, (expert) => {
      let sum = bias?.[expert] ?? 0;
      for (let i = 0; i < hiddenSize; i++)
        sum += rows[token * hiddenSize + i]! * routerWeights[expert * hiddenSize + i]!;
      return Math.abs(logits[expert]! - sum * LOGITS_SCALE);
    });
    // Ranked by the kernel's own logits, because rounding could otherwise reorder a near tie.
    const ranked = listIndices(expertCount).sort((a, b) => logits[b]! - logits[a]! || a - b);
    if (!isDeepStrictEqual(experts, ranked.slice(0, expertsPerToken))) return Infinity;
    const sumExp = (routingCase.normalizesSelected ? experts : ranked).reduce(
      (sum, e) => sum + Math.exp(logits[e]!),
      0,
    );
    const getWeight = (expert: number) => (Math.exp(logits[expert]!) / sumExp) * (expertScales?.[expert] ?? 1);
    return Math.max(logitsError, ...experts.map((expert, rank) => Math.abs(weights[rank]! - getWeight(expert))));
  };
  // A step of few tokens computes its logits on narrower tiles.
  const smallRun = runRouter(module, execute, { ...routingCase, tokenCount: 1 });
  if (!isDeepStrictEqual(smallRun.logits, getToken(0).logits)) return Infinity;
  return isGrouped(run) ? getMaxError(routingCase.tokenCount, measureTokenError) : Infinity;
}

const ROW_KERNEL_CASE: RoutingCase = { tokenCount: NAN_ROW, normalizesSelected: true, hasVectors: false };

/** The maximum absolute error of `combineExperts`. */
export function measureCombineError(module: ExpertModule, execute: KernelExecutor, hasResidual: boolean): number {
  const { type, shape } = module.spec;
  const { hiddenSize, expertsPerToken } = shape;
  const { tensor, weights } = runRouter(module, execute, ROW_KERNEL_CASE);
  const count = ROW_KERNEL_CASE.tokenCount * hiddenSize;
  const input = createRandomTensor('expert outputs', type, count * expertsPerToken, 1);
  const residual = hasResidual ? createRandomTensor('residual', type, count, 1) : undefined;
  const output = createNanTensor(2 * count);
  const scalars = { rowCount: ROW_KERNEL_CASE.tokenCount, floatArgument: OUTPUT_SCALE };
  execute(module.combineLaunches, [input, tensor, residual, output], scalars);
  const [values, residuals, actual] = [input, residual, output].map((bytes) => bytes && toFloat32(type, bytes));
  return getMaxError(count, (index) => {
    const firstPair = Math.floor(index / hiddenSize) * expertsPerToken;
    let sum = 0;
    for (let pair = firstPair; pair < firstPair + expertsPerToken; pair++) {
      sum += weights[pair]! * values![pair * hiddenSize + (index % hiddenSize)]!;
    }
    return Math.abs(actual![index]! - sum * OUTPUT_SCALE - (residuals?.[index] ?? 0));
  });
}

/** 0 if `reorderExpertInputs` copies the expected elements. */
export function measureReorderError(module: ExpertModule, execute: KernelExecutor, hasInputPerPair: boolean): number {
  const { expertCount, expertsPerToken } = module.spec.shape;
  const { tensor, experts } = runRouter(module, execute, ROW_KERNEL_CASE);
  const { tokenCount } = ROW_KERNEL_CASE;
  const size = INTERMEDIATE_SIZE;
  const columnCount = hasInputPerPair ? expertsPerToken * size : size;
  const input = Uint16Array.from(listIndices(tokenCount * columnCount));
  const orders = Int32Array.from(listIndices(expertCount).flatMap((e) => [...createRandomInputOrder(size, e)]));
  const output = new Uint16Array(experts.length * size);
  const tensors = [new Uint8Array(input.buffer), tensor, orders, new Uint8Array(output.buffer)];
  execute(module.getReorderLaunches(size), tensors, { rowCount: tokenCount, columnCount, intArgument: size });
  const isCorrect = output.every((value, index) => {
    const pair = Math.floor(index / size);
    const row = hasInputPerPair ? pair : Math.floor(pair / expertsPerToken);
    return value === row * size + orders[experts[pair]! * size + (index % size)]!;
  });
  return isCorrect ? 0 : Infinity;
}

export function listExpertChecks(module: ExpertModule): KernelCheck[] {
  const routingCases: RoutingCase[] = [
    { tokenCount: TOKENS_PER_BLOCK, normalizesSelected: false, hasVectors: false },
    { tokenCount: LARGE_TOKEN_COUNT, normalizesSelected: true, hasVectors: true },
  ];
  return [
    ...routingCases.map(
      (routingCase): KernelCheck => ({
        name: 'routing',
        tolerance: 1e-3,
        measureError: (execute) => measureRoutingError(module, execute, routingCase),
      }),
    ),
    ...[false, true].flatMap((flag): KernelCheck[] => [
      { name: 'combine', tolerance: 0.02, measureError: (execute) => measureCombineError(module, execute, flag) },
      { name: 'reorder', tolerance: 0, measureError: (execute) => measureReorderError(module, execute, flag) },
    ]),
  ];
}
