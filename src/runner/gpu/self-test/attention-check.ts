import { fromFloat32, toFloat32 } from '../../../model/weights/float-types.ts';
import { getTensorBytes } from '../../../model/weights/tensor-bytes.ts';
import { packStep } from '../../attention/attention-backend.ts';
import { PlanBuilder } from '../../attention/plan-builder.ts';
import type { ScheduledSequence } from '../../runner.ts';
import { StepTensors } from '../../step-tensors.ts';
import {
  type AttentionArguments,
  type AttentionModule,
  type AttentionSpec,
  encodeAttentionArguments,
} from '../cuda/attention-module.ts';
import { countTokens, getAttentionBounds } from '../cuda-graph-buckets.ts';
import { createGpuKvFormat } from '../kv-format.ts';
import { type AttentionInputs, AttentionReference, getCacheOffset, type TokenLocation } from './attention-reference.ts';
import { Fp8Pool } from './fp8-pool.ts';
import type { KernelExecutor } from './kernel-executor.ts';
import { createNanTensor, createRandomTensor } from './tensors.ts';

/** Unused bytes before a page's keys, so that the page stride and the offsets all differ from the block size. */
const PAGE_HEADER_BYTES = 256;
/** Inputs, and therefore outputs, lie within this distance of 0. */
const VALUE_LIMIT = 2;
/** The first ones weigh as much as the hundreds of positions that a token attends to. */
const SINKS = [6, 4.5, -3, 7.5, 1];

/** The parameters that only the sparse kernels read. */
export const NO_INDEXER_TENSORS = [undefined, undefined] as const;

export interface AttentionFeatures
  extends Partial<
    Pick<AttentionArguments, 'rotarySize' | 'ropeTableWidth' | 'writesKv' | 'hasOutputGate' | 'windowSize'>
  > {
  readonly hasHeadNorms?: boolean;
}

export interface AttentionCase extends AttentionFeatures {
  readonly sequences: readonly ScheduledSequence[];
  /** Compares only this many of each token's heads, round-robin. The others only have to be finite. */
  readonly maxHeadsPerToken?: number;
}

export function createSequence(pages: readonly number[], position: number, tokenCount = 1): ScheduledSequence {
  return { tokens: new Int32Array(tokenCount), position, pages, logitsRowCount: 0, temperature: 1 };
}

/** A layer that is alone in its pages. With a window, it is in the second of each block's two pages. */
export function createAttentionArguments(
  { heads, pageSize, type, kvDtype }: AttentionSpec,
  features: AttentionFeatures,
): AttentionArguments {
  const {
    rotarySize = 0,
    ropeTableWidth = rotarySize / 2,
    writesKv = true,
    hasOutputGate = false,
    windowSize,
  } = features;
  const format = createGpuKvFormat({ pageSize, kvDtype, supportsArena: true }, type);
  const blockBytes = getTensorBytes(format.type, format.getBlockShape(heads));
  const [keys, values] = [
    { tensorIndex: 0, byteOffset: PAGE_HEADER_BYTES },
    { tensorIndex: 0, byteOffset: PAGE_HEADER_BYTES + blockBytes },
  ];
  return {
    rotarySize,
    ropeTableWidth,
    writesKv,
    hasOutputGate,
    headNormEpsilon: 1e-6,
    windowSize: windowSize ?? 2 ** 30,
    pageStride: PAGE_HEADER_BYTES + 2 * blockBytes,
    pagesPerBlock: 2,
    placement: { kind: 'kv', windowPageIndex: windowSize === undefined ? undefined : 1, keys, values, blockBytes },
  };
}

/** Returns the batch's tokens, the contents of the kernels' three tables, and the number of split-KV partial results. */
export function planAttention(
  module: AttentionModule,
  layer: AttentionArguments,
  sequences: readonly ScheduledSequence[],
) {
  const { pageSize } = module.spec;
  const { windowSize, pagesPerBlock, placement } = layer;
  const usesWindowPages = placement.windowPageIndex !== undefined;
  const limits = {
    pageSize,
    vocabularySize: 1,
    maxModelLength: pageSize * Math.max(...sequences.map(({ pages }) => pages.length)),
    maxBatchTokens: countTokens(sequences),
    maxBatchSequences: sequences.length,
    maxLogitsRows: 1,
    cacheGroups: usesWindowPages
      ? { hasFullAttention: false, slidingWindow: { windowSize, pagesPerBlock } }
      : undefined,
  };
  const addWindow = (sequence: ScheduledSequence) => ({
    ...sequence,
    window: { firstBlockIndex: 0, blocks: sequence.pages.map((page) => ({ pages: [0, page] })) },
  });
  const builder = new PlanBuilder([{ module, windowSize, usesWindowPages, usesLogitsRows: false }], limits);
  const step = packStep(usesWindowPages ? sequences.map(addWindow) : sequences, new StepTensors(limits), builder);
  const { tokenMetadata, workTiles, splitCount } = builder.plans[0]!.planner;
  const tokens = step.sequences.flatMap(({ pages, position, tokens }) =>
    Array.from(tokens, (_, i): TokenLocation => ({ pages, position: position + i })),
  );
  return {
    tokens,
    tables: [usesWindowPages ? step.arrays.windowPages! : step.arrays.pageTable, tokenMetadata, workTiles],
    splitCount,
  };
}

/** Only the slots that the step may read before it writes are finite. */
function createPool(
  spec: AttentionSpec,
  layer: AttentionArguments,
  sequences: readonly ScheduledSequence[],
): Uint8Array {
  const { type, pageSize, heads } = spec;
  const pool = createNanTensor((1 + Math.max(...sequences.flatMap(({ pages }) => pages))) * layer.pageStride);
  const values = createRandomTensor('pool', type, pool.length / 2, VALUE_LIMIT);
  for (const { pages, position: firstPosition, tokens } of sequences) {
    const end = firstPosition + (layer.writesKv ? 0 : tokens.length);
    const firstBlockIndex = Math.floor(Math.max(0, firstPosition + 1 - layer.windowSize) / pageSize);
    for (let position = firstBlockIndex * pageSize; position < end; position += pageSize) {
      const byteCount = 2 * Math.min(pageSize, end - position) * heads.kvHeadCount * heads.headSize;
      for (const cache of ['keys', 'values'] as const) {
        const start = 2 * getCacheOffset(spec, layer, cache, { pages, position });
        pool.set(values.subarray(start, start + byteCount), start);
      }
    }
  }
  return pool;
}

export function createAttentionInputs(
  spec: AttentionSpec,
  layer: AttentionArguments,
  { sequences, hasHeadNorms }: AttentionCase,
): AttentionInputs {
  const { type } = spec;
  const { headCount, kvHeadCount, headSize, attentionScale, hasSinks } = spec.heads;
  const { ropeTableWidth: width, writesKv, hasOutputGate } = layer;
  const maxLength = getAttentionBounds(sequences).maxKvLength;
  const angles = new Float32Array(maxLength * width).map((_, i) => Math.floor(i / width) * 0.9 ** (i % width));
  const createRopeTable = (trigFunction: (angle: number) => number) =>
    width > 0 ? fromFloat32(type, angles.map(trigFunction)) : undefined;
  const createNormWeights = (name: string, limit: number) =>
    hasHeadNorms ? createRandomTensor(name, type, headSize, limit) : undefined;
  // For any `attentionScale`, the softmax must be sharp enough to expose a wrong score, but not amplify rounding error.
  const queryLimit = (VALUE_LIMIT * headSize ** -0.5) / attentionScale;
  const [tokenCount, queryBytes] = [countTokens(sequences), 2 * headCount * headSize];
  const rowBytes = queryBytes * (hasOutputGate ? 2 : 1) + (writesKv ? 4 * kvHeadCount * headSize : 0);
  const qkv = createRandomTensor('qkv', type, (tokenCount * rowBytes) / 2, VALUE_LIMIT);
  const queries = createRandomTensor('queries', type, (tokenCount * queryBytes) / 2, queryLimit);
  for (let token = 0; token < tokenCount; token++) {
    qkv.set(queries.subarray(token * queryBytes, (token + 1) * queryBytes), token * rowBytes);
  }
  return {
    qkv,
    pool: createPool(spec, layer, sequences),
    ropeTables: [createRopeTable(Math.cos), createRopeTable(Math.sin)],
    headNormWeights: [
      createNormWeights('query', queryLimit),
      createNormWeights('key', VALUE_LIMIT),
      // A normalized value is up to about sqrt(3).
      createNormWeights('value', VALUE_LIMIT / 2),
    ],
    sinks:
      hasSinks &&
      fromFloat32(
        type,
        new Float32Array(headCount).map((_, head) => SINKS[head % SINKS.length]!),
      ),
  };
}

/** Runs a planned step, and returns its output. `inputs.pool` has the cache's type. */
export function runAttention(
  module: AttentionModule,
  execute: KernelExecutor,
  layer: AttentionArguments,
  { tokens, tables, splitCount }: ReturnType<typeof planAttention>,
  { qkv, pool, ropeTables, headNormWeights, sinks }: AttentionInputs,
): Uint8Array {
  const { headCount, headSize } = module.spec.heads;
  const constants = [...ropeTables, ...headNormWeights, ...(sinks ? [sinks] : [])];
  const workspace = createNanTensor(4 * module.getWorkspaceWords(splitCount));
  const output = createNanTensor(2 * tokens.length * headCount * headSize);
  const qkvShape = { rowCount: tokens.length, columnCount: qkv.length / 2 / tokens.length };
  const tensors = [qkv, pool, pool, ...constants, ...tables, workspace, ...NO_INDEXER_TENSORS, output];
  execute(module.launches, tensors, { ...qkvShape, ...encodeAttentionArguments(layer) });
  return output;
}

/** Plans and runs a step on seeded inputs. Returns the maximum absolute error, or NaN if an output is not finite. */
export function measureAttentionError(module: AttentionModule, execute: KernelExecutor, attentionCase: AttentionCase) {
  const { spec } = module;
  const { headCount, headSize } = spec.heads;
  const { sequences, maxHeadsPerToken = headCount } = attentionCase;
  const layer = createAttentionArguments(spec, attentionCase);
  const plan = planAttention(module, layer, sequences);
  const { tokens } = plan;
  const halfLayer = createAttentionArguments({ ...spec, kvDtype: undefined }, attentionCase);
  const inputs = createAttentionInputs(spec, halfLayer, attentionCase);
  const reference = new AttentionReference(spec, halfLayer, inputs, tokens);
  const fp8Pool = spec.kvDtype && new Fp8Pool(spec, layer, halfLayer, inputs.pool);

  const output = runAttention(module, execute, layer, plan, { ...inputs, pool: fp8Pool?.bytes ?? inputs.pool });
  const actual = toFloat32(spec.type, output);
  if (!actual.every(Number.isFinite)) return Number.NaN;
  let maxError = fp8Pool?.readInto(reference.pool) ?? 0;
  for (const token of tokens.keys()) {
    for (let index = 0; index < Math.min(headCount, maxHeadsPerToken); index++) {
      const head = (token + index) % headCount;
      const offset = (token * headCount + head) * headSize;
      const expected = reference.computeOutput(token, head);
      maxError = expected.reduce((max, value, i) => Math.max(max, Math.abs(value - actual[offset + i]!)), maxError);
    }
  }
  return maxError;
}
