// Computes the same tokens in steps that the planner divides differently, and compares their bits.
import { fromFloat32, toFloat32 } from '../../../model/weights/float-types.ts';
import { PARTITION_SIZES } from '../../attention/kv-partitions.ts';
import { type AttentionArguments, AttentionModule, type AttentionSpec } from '../cuda/attention-module.ts';
import {
  type AttentionFeatures,
  createAttentionArguments,
  createAttentionInputs,
  createSequence,
  planAttention,
  runAttention,
} from './attention-check.ts';
import { getCacheOffset } from './attention-reference.ts';
import type { KernelCheck } from './check-kernels.ts';
import { Fp8Pool } from './fp8-pool.ts';
import type { KernelExecutor } from './kernel-executor.ts';
import { createRandomTensor } from './tensors.ts';

/**
 * A 16-bit output hides most differences in f32 rounding. The context therefore starts with large values of equal
 * weight whose sum is exactly 0, which leaves their rounding errors in the output. They reach into the third segment.
 */
const CANCELLING_LENGTH = 2.5 * PARTITION_SIZES.MIN_SEGMENT_SIZE;
const CANCELLING_SCALE = 512;
/** The smallest KV tile. With this period, every tile of the cancelling positions has the same softmax weights. */
const CANCELLING_PERIOD = 16;
/** The rest of the context has this period. */
const TAIL_PERIOD = 192;

/** Consecutive tokens of the context. Its pages before `sharedLength` are common to the step, and the others are copies. */
export interface ContextQuery {
  readonly position: number;
  readonly tokenCount: number;
  readonly sharedLength?: number;
}

/** One sequence whose KV and queries depend only on the position, and the output that each position first had. */
export class InvarianceContext {
  private readonly features: AttentionFeatures;
  private readonly pageContents = new Map<string, Uint8Array>();
  private readonly outputs = new Map<number, Uint8Array>();

  constructor(features: AttentionFeatures) {
    this.features = { ...features, writesKv: false };
  }

  /** Runs a step. Returns the number of its tokens whose output is not finite, or differs from an earlier one. */
  countDifferences(module: AttentionModule, execute: KernelExecutor, queries: readonly ContextQuery[]): number {
    const { spec } = module;
    const layer = createAttentionArguments(spec, this.features);
    const { sequences, pool } = this.createSequences(spec, layer, queries);
    const plan = planAttention(module, layer, sequences);
    const rowLength = spec.heads.headCount * spec.heads.headSize * (layer.hasOutputGate ? 2 : 1);
    const queryLimit = spec.heads.headSize ** -0.5 / spec.heads.attentionScale;
    const rows = plan.tokens.map(({ position }) =>
      createRandomTensor(`query ${position}`, spec.type, rowLength, 2 * queryLimit),
    );
    const constants = createAttentionInputs(spec, layer, { sequences: [createSequence([0], 0)] });
    const qkv = new Uint8Array(Buffer.concat(rows));
    const output = runAttention(module, execute, layer, plan, { ...constants, qkv, pool });
    const rowBytes = output.length / plan.tokens.length;
    return plan.tokens.filter(({ position }, token) => {
      const actual = output.subarray(token * rowBytes, (token + 1) * rowBytes);
      const expected = this.outputs.getOrInsert(position, actual);
      return Buffer.compare(actual, expected) !== 0 || !toFloat32(spec.type, actual).every(Number.isFinite);
    }).length;
  }

  /** Blocks with equal contents and one owner have one page, which keeps the pool small. */
  private createSequences(spec: AttentionSpec, layer: AttentionArguments, queries: readonly ContextQuery[]) {
    const { pageSize } = spec;
    const pageIndices = new Map<string, number>();
    const contents: Uint8Array[] = [];
    const sequences = queries.map(({ position, tokenCount, sharedLength = 0 }, queryIndex) => {
      const pages = Array.from({ length: Math.ceil((position + tokenCount) / pageSize) }, (_, blockIndex) => {
        const start = blockIndex * pageSize;
        const isCancelling = start < CANCELLING_LENGTH;
        const name = `${pageSize} ${isCancelling ? start < CANCELLING_LENGTH / 2 : start % TAIL_PERIOD}`;
        const content = this.pageContents.getOrInsertComputed(name, () => this.createPage(spec, layer, start));
        const owner = start + pageSize <= sharedLength ? 'shared' : queryIndex;
        return pageIndices.getOrInsertComputed(`${owner} ${name}`, () => contents.push(content) - 1);
      });
      return createSequence(pages, position, tokenCount);
    });
    return { sequences, pool: new Uint8Array(Buffer.concat(contents)) };
  }

  private createPage(spec: AttentionSpec, layer: AttentionArguments, start: number): Uint8Array {
    const { type, pageSize, heads } = spec;
    const halfLayer = createAttentionArguments({ ...spec, kvDtype: undefined }, this.features);
    const page = new Uint8Array(halfLayer.pageStride);
    const isCancelling = start < CANCELLING_LENGTH;
    const valueScale = isCancelling ? (start < CANCELLING_LENGTH / 2 ? CANCELLING_SCALE : -CANCELLING_SCALE) : 1;
    for (let slot = 0; slot < pageSize; slot++) {
      const seed = isCancelling ? `cancelling ${slot % CANCELLING_PERIOD}` : (start + slot) % TAIL_PERIOD;
      for (const cache of ['keys', 'values'] as const) {
        const row = toFloat32(
          type,
          createRandomTensor(`${cache} ${seed}`, type, heads.kvHeadCount * heads.headSize, 2),
        );
        const offset = getCacheOffset(spec, halfLayer, cache, { pages: [0], position: slot });
        page.set(fromFloat32(type, cache === 'keys' ? row : row.map((value) => value * valueScale)), 2 * offset);
      }
    }
    return spec.kvDtype ? new Fp8Pool(spec, layer, halfLayer, page).bytes : page;
  }
}

/** The error is the number of tokens whose bits changed. */
export function createAttentionInvarianceCheck(spec: AttentionSpec): KernelCheck {
  const createModule = (multiprocessors: number) =>
    new AttentionModule({ ...spec, gpu: { ...spec.gpu, multiprocessors } });
  const [serialModule, parallelModule] = [createModule(1), createModule(4 * spec.heads.kvHeadCount)];
  const [m64, m128 = m64] = serialModule.tileShapes;
  // The chunk's last token starts a partition, which is fully masked for the others.
  const chunk = {
    position: CANCELLING_LENGTH + PARTITION_SIZES.MIN_PARTITION_SIZE - m64.maxTokens,
    tokenCount: m64.maxTokens + 1,
  };
  const createDecode = (position: number) => ({ position, tokenCount: 1, sharedLength: CANCELLING_LENGTH });
  const decodes = [chunk.position, chunk.position + m64.maxTokens].map(createDecode);
  const steps: [AttentionModule, ContextQuery[]][] = [
    // The M128 kernel merges all partitions, then the M64 kernel does, and then the combine kernel merges most.
    [serialModule, [chunk, { position: 0, tokenCount: m128.minBatchTokens }]],
    [serialModule, decodes.slice(0, 1)],
    [parallelModule, decodes],
  ];
  return {
    name: 'attentionInvariance',
    tolerance: 0,
    measureError(execute) {
      const context = new InvarianceContext({ hasOutputGate: true });
      return steps.reduce((sum, [module, queries]) => sum + context.countDifferences(module, execute, queries), 0);
    },
  };
}
