import { AttentionModule, type AttentionSpec } from '../cuda/attention-module.ts';
import { DeltaNetModule } from '../cuda/delta-net-module.ts';
import { ExpertModule } from '../cuda/expert-module.ts';
import { GemmModule } from '../cuda/gemm-module.ts';
import type { KernelSpec } from '../cuda/kernel-modules.ts';
import { NgramModule } from '../cuda/ngram-module.ts';
import type { RowSpec } from '../cuda/row-module.ts';
import { StreamModule } from '../cuda/stream-module.ts';
import { type AttentionCase, createSequence, measureAttentionError } from './attention-check.ts';
import { createAttentionInvarianceCheck } from './attention-invariance-check.ts';
import { createDeltaNetCheck } from './delta-net-check.ts';
import { listExpertChecks } from './expert-checks.ts';
import { listGemmChecks } from './gemm-check.ts';
import type { KernelExecutor } from './kernel-executor.ts';
import { listMtpChecks } from './mtp-checks.ts';
import { listNgramChecks } from './ngram-check.ts';
import { listNormChecks } from './norm-check.ts';
import { measureGatedActivationError, measureSoftCapError } from './row-kernel-checks.ts';
import { createSamplingCheck } from './sampling-check.ts';
import { listSkinnyGemmChecks } from './skinny-gemm-check.ts';
import { createSparseAttentionCheck } from './sparse-attention-check.ts';
import { createStreamCheck } from './stream-check.ts';
import { createRandomTensor } from './tensors.ts';

/** A tolerance is several times the rounding error, and far below the error from a wrong tile or row. */
export interface KernelCheck {
  readonly name: string;
  readonly tolerance: number;
  measureError(execute: KernelExecutor): number;
}

/** Keeps the reference arithmetic near a tenth of a second for any head count. */
const MAX_HEADS_PER_TOKEN = 4;
const SHARED_PREFIX_LENGTH = 256;
const [ACTIVATION_ROW_COUNT, ACTIVATION_OUTPUT_SIZE] = [11, 104];

/** Prefill chunks that fill every row of the M128 and M64 kernels, a long decode, and decodes on a shared prefix. */
function createMixedStep({ spec, tileShapes: [m64, m128 = m64] }: AttentionModule) {
  let pageCount = 0;
  const allocatePages = (tokenCount: number) =>
    Array.from({ length: Math.ceil(tokenCount / spec.pageSize) }, () => pageCount++).reverse();
  const createChunk = (end: number, count: number) => createSequence(allocatePages(end), end - count, count);
  const sharedPages = allocatePages(SHARED_PREFIX_LENGTH);
  return [
    createChunk(300, Math.max(m128.maxTokens, m128.preferredBatchTokens) + 1),
    createChunk(250, m64.maxTokens),
    createChunk(704, 1),
    ...[0, 17, 63].map((suffixLength) =>
      createSequence([...sharedPages, ...allocatePages(64)], SHARED_PREFIX_LENGTH + suffixLength),
    ),
  ];
}

function listAttentionChecks(spec: AttentionSpec): KernelCheck[] {
  // Split over a full GPU, this step would have one KV tile per work tile, and the kernels' main loop would not repeat.
  const module = new AttentionModule({ ...spec, gpu: { ...spec.gpu, multiprocessors: spec.heads.kvHeadCount } });
  const { headSize } = spec.heads;
  const sequences = createMixedStep(module);
  const decodes = sequences.filter(({ tokens }) => tokens.length === 1);
  const cases: AttentionCase[] = [
    { sequences, rotarySize: headSize },
    { sequences, rotarySize: Math.max(16, headSize - 16), hasHeadNorms: true, windowSize: 97, hasOutputGate: true },
    { sequences: decodes, rotarySize: headSize, ropeTableWidth: 8, windowSize: 250, writesKv: false },
  ];
  const checks = cases.map(
    (attentionCase): KernelCheck => ({
      name: 'attention',
      tolerance: 0.04,
      measureError: (execute) =>
        measureAttentionError(module, execute, { ...attentionCase, maxHeadsPerToken: MAX_HEADS_PER_TOKEN }),
    }),
  );
  return module.isBatchInvariant ? [...checks, createAttentionInvarianceCheck(spec)] : checks;
}

function listRowChecks({ type }: RowSpec): KernelCheck[] {
  const input = createRandomTensor('gate', type, 2 * ACTIVATION_ROW_COUNT * ACTIVATION_OUTPUT_SIZE, 4);
  const activationChecks = (['silu', 'gelu-tanh'] as const).map(
    (activation): KernelCheck => ({
      name: 'activation',
      tolerance: 0.02,
      measureError: (execute) => measureGatedActivationError(type, execute, activation, input, ACTIVATION_OUTPUT_SIZE),
    }),
  );
  return [
    ...activationChecks,
    ...listNormChecks(type),
    {
      name: 'softCap',
      tolerance: 1e-3,
      measureError: (execute) => measureSoftCapError(type, execute, input, ACTIVATION_ROW_COUNT),
    },
  ];
}

function listChecks(spec: KernelSpec): KernelCheck[] {
  switch (spec.kind) {
    case 'row':
      return listRowChecks(spec);
    case 'sampling':
      return [createSamplingCheck()];
    case 'attention':
      return listAttentionChecks(spec);
    case 'sparse-attention':
      return [createSparseAttentionCheck(spec)];
    case 'streams':
      return [createStreamCheck(new StreamModule(spec))];
    case 'ngram':
      return listNgramChecks(new NgramModule(spec));
    case 'mtp':
      return listMtpChecks(spec);
    case 'delta-net':
      return [createDeltaNetCheck(new DeltaNetModule(spec))];
    case 'gemm':
      return listGemmChecks(new GemmModule(spec));
    case 'skinny-gemm':
      return listSkinnyGemmChecks(spec);
    case 'expert':
      return listExpertChecks(new ExpertModule(spec));
  }
}

/** Runs a module's kernels on seeded inputs. Returns a description of the first error above its tolerance, if any. */
export function findKernelError(spec: KernelSpec, execute: KernelExecutor): string | undefined {
  for (const { name, tolerance, measureError } of listChecks(spec)) {
    const error = measureError(execute);
    if (!(error <= tolerance)) return `${name} error ${error.toPrecision(2)}, tolerance ${tolerance}`;
  }
  return undefined;
}
