import { SetupError } from '../../common/errors.ts';
import type { ModelSpec } from '../../model/model-spec.ts';
import { getErrorSummary } from '../../native/addon.ts';
import { MAX_BATCH_TOKENS } from '../attention/attention-backend.ts';
import { FusedAttentionBackend } from '../attention/fused-attention-backend.ts';
import { OrtAttentionBackend } from '../attention/ort-attention-backend.ts';
import { getConstantBytes } from '../cpu/cpu-session.ts';
import { Fingerprint } from '../fingerprint.ts';
import { buildDecoderGraph, type DecoderGraph, LOGITS, listConstants } from '../graph/decoder-graph.ts';
import { createFusedGatedDeltaNet } from '../graph/fused-gated-delta-net.ts';
import { createFusedMtpOperators } from '../graph/fused-mtp-operators.ts';
import { createFusedOperators } from '../graph/fused-operators.ts';
import { createFusedNgramOperators, createFusedStreamOperators } from '../graph/fused-stream-operators.ts';
import { OrtGpuBackend } from '../graph/ort-gpu-backend.ts';
import { ORT_OPERATORS } from '../graph/ort-operators.ts';
import { checkMinimumMemory } from '../host-memory-budget.ts';
import { getHostMemory } from '../host-resources.ts';
import { computePageCount, formatGibibytes, type KvMemoryBudget } from '../kv-memory-budget.ts';
import { getDraftLimits } from '../mtp-head.ts';
import type { LoadedRunner, RunnerOptions } from '../runner-options.ts';
import { CPU_COST_MODEL } from '../step-cost.ts';
import { describeBatchVariance } from './batch-invariance.ts';
import { type FusedKernels, filterKernels } from './cuda/fused-kernels.ts';
import { GemmModule } from './cuda/gemm-module.ts';
import type { KernelTarget } from './cuda/kernel-module.ts';
import type { KernelFormat } from './cuda/kernel-modules.ts';
import { findWeightKernelFeature } from './cuda/weight-kernel-features.ts';
import { type GpuForwardPass, getLoadBufferBytes } from './gpu-forward-pass.ts';
import { GpuRunner, PADDING_PAGE_COUNT } from './gpu-runner.ts';
import { getGpuPageSegments } from './kv-format.ts';
import { selectSampler } from './sampling/select-sampler.ts';
import { DenseGemmSelector, type DenseGemmSelfTests } from './self-test/dense-gemm-selector.ts';
import type { KernelSelection } from './self-test/select-kernels.ts';

const FUSED_PAGE_SIZE = 64;
/** Prompt logprobs need one logits row per token, so the row limit may exceed the sequence limit. */
const MIN_LOGITS_ROWS = 256;

type GpuMemoryBudget = Pick<KvMemoryBudget, 'defaultBytes' | 'limitBytes' | 'hint'> & {
  /** The maximum size of a dense pool tensor. It does not apply to an arena, which the kernels address with 64 bits. */
  readonly maxCacheBytes: number;
};

interface GpuCapabilities {
  readonly name: string;
  readonly hasFlashAttention: boolean;
  readonly providerPageSize: number;
  /** See `OrtAttentionOptions`. */
  readonly supportsSinks?: boolean;
  /** Present if the fused kernels are enabled. */
  readonly selectKernels?: (format: KernelFormat) => KernelSelection;
  /** Present if the device runs quantized weights and experts. Called only for a model that has either. */
  readonly selectWeightKernels?: (type: KernelTarget['type']) => KernelSelection;
  /** Present if the device can sample. */
  readonly selectSamplingKernels?: () => KernelSelection;
  /** Present if `selectKernels` is. */
  readonly denseGemmSelfTests?: DenseGemmSelfTests;
  readonly identifyBuilds: (kernelSets?: readonly FusedKernels[], weightKernels?: readonly FusedKernels[]) => string[];
}

/** The load steps that CUDA and WebGPU share: selects the kernels, builds the graph and sizes the KV pool. */
export class GpuModelLoader {
  private readonly options: RunnerOptions;
  private readonly dtype: string;
  readonly model;
  readonly limits;
  readonly deviceWeightBytes: number;
  readonly notes: string[] = [];

  constructor(spec: ModelSpec, options: RunnerOptions, capabilities: GpuCapabilities) {
    const { name, hasFlashAttention, providerPageSize, supportsSinks, selectKernels, identifyBuilds } = capabilities;
    this.options = options;
    // FlashAttention and bf16 both need Ampere or later.
    if (options.dtype === 'bf16' && !hasFlashAttention)
      throw new SetupError(`${name} cannot run --dtype bf16. Use f16.`);
    const type = hasFlashAttention && options.dtype !== 'f16' ? 'bf16' : 'f16';
    const weightKernels = this.selectWeightKernels(spec, type, capabilities);
    if (options.fp8Activations && !filterKernels(weightKernels, GemmModule).some(({ module }) => module.hasFp8Inputs)) {
      this.notes.push(
        '--fp8-activations has no effect: it needs a Hopper GPU, and FP8 weights with row or block scales.',
      );
    }
    // A router is configured with the page size, so it must not depend on which kernels the self-test selects.
    const pageSize = options.publishesKvEvents && !options.fusedKernels ? providerPageSize : FUSED_PAGE_SIZE;
    const kvDtype = options.kvDtype === 'fp8' ? 'fp8' : undefined;
    const isInvariant = options.batchInvariance ?? true;
    const format = { type, pageSize, kvDtype, batchInvariance: isInvariant } as const;
    const { kernelSets, disabledReason, notes = [] } = selectKernels?.(format) ?? {};
    this.notes.push(...notes);
    if (disabledReason) this.notes.push(`The fused kernels are off: ${disabledReason}.`);
    if (kvDtype && !kernelSets) {
      const summary = '--kv-dtype fp8 needs the fused CUDA kernels or the CPU.';
      throw new SetupError([summary, ...this.notes, 'Omit it, or use --device cpu.'].join(' '));
    }
    const [attention, operators] = kernelSets
      ? [new FusedAttentionBackend(spec, kernelSets), createFusedOperators(kernelSets)]
      : [new OrtAttentionBackend({ pageSize: providerPageSize, hasFlashAttention, supportsSinks }), ORT_OPERATORS];
    const fusedOnlyOperators = kernelSets && {
      gatedDeltaNet: createFusedGatedDeltaNet(kernelSets),
      streamOperators: createFusedStreamOperators(kernelSets),
      mtpOperators: createFusedMtpOperators(kernelSets),
      ngramOperators: createFusedNgramOperators(kernelSets),
    };
    const { addTopK, createSampler, ...sampling } = selectSampler(spec, capabilities.selectSamplingKernels?.());
    const { batchLimits } = attention;
    const maxBatchTokens = Math.min(options.maxBatchTokens ?? batchLimits.maxBatchTokens, MAX_BATCH_TOKENS);
    const { vocabularySize, maxModelLength } = spec;
    const maxBatchSequences = Math.min(batchLimits.maxBatchSequences, maxBatchTokens);
    const maxLogitsRows = Math.min(Math.max(batchLimits.maxBatchSequences, MIN_LOGITS_ROWS), maxBatchTokens);
    // With the provider's attention, invariant GEMMs would cost time and gain nothing.
    const denseGemmSelector =
      isInvariant && kernelSets ? new DenseGemmSelector(capabilities.denseGemmSelfTests!) : undefined;
    const gemmOptions = { weightKernels, denseGemmSelector, maxBatchTokens, maxLogitsRows };
    const backend = new OrtGpuBackend(type, attention, { ...operators, ...fusedOnlyOperators, addTopK }, gemmOptions);
    const { onLoadProgress, reservedHostBytes: reservedBytes } = options;
    const decoderGraph = this.buildGraph(spec, backend, disabledReason);
    const varianceNote = describeBatchVariance(decoderGraph.graph, LOGITS, isInvariant);
    this.notes.push(...sampling.notes, ...(denseGemmSelector?.notes ?? []), ...(varianceNote ? [varianceNote] : []));
    const gemmKernels = [...weightKernels, ...(denseGemmSelector?.fallbackKernels ?? [])];
    // The GEMM kernels' packed weights change the fingerprint, but the provider's Gemm has cuBLASLt's constants.
    const gemmNames = denseGemmSelector?.usesProviderGemm ? ['provider-gemm'] : [];
    const fingerprint = options.computesFingerprint
      ? new Fingerprint(spec, [name, type, attention.variant, ...identifyBuilds(kernelSets, gemmKernels), ...gemmNames])
      : undefined;
    const constants = listConstants(decoderGraph);
    const weightBytes = getConstantBytes({ constants: constants.filter(({ isHostResident }) => isHostResident) });
    checkMinimumMemory(getHostMemory(), { weightBytes, loadBufferBytes: getLoadBufferBytes(constants), reservedBytes });
    if (weightBytes > 0) this.notes.push(`The n-gram embeddings take ${formatGibibytes(weightBytes)} of host memory.`);
    this.deviceWeightBytes = getConstantBytes({ constants }) - weightBytes;
    const pageSegments = getGpuPageSegments(spec, kvDtype);
    const draftLimits = getDraftLimits(spec, CPU_COST_MODEL);
    this.model = { ...decoderGraph, draftLimits, createSampler, fingerprint, onLoadProgress, attention, pageSegments };
    this.dtype = kvDtype ? `${type} weights, ${kvDtype} KV` : type;
    this.limits = {
      vocabularySize,
      maxModelLength,
      pageSize: attention.pageSize,
      cacheGroups: this.model.cacheLayout.cacheGroups,
      maxBatchTokens,
      maxBatchSequences,
      maxLogitsRows,
    };
    if (backend.activationType === 'f16' && spec.architecture.startsWith('gemma')) {
      this.notes.push("Gemma's activations can overflow f16, which fails the request. It is safer in bf16.");
    }
  }

  private selectWeightKernels(spec: ModelSpec, type: KernelTarget['type'], capabilities: GpuCapabilities) {
    const feature = findWeightKernelFeature(spec);
    if (!feature) return [];
    if (!capabilities.selectWeightKernels) {
      throw new SetupError(
        `This model has ${feature}, which ${capabilities.name} cannot run. Use --device cuda or cpu.`,
      );
    }
    const { kernelSets, notes } = capabilities.selectWeightKernels(type);
    this.notes.push(...notes);
    return kernelSets!;
  }

  /** If the model needs the fused kernels, the error also says why they are off. */
  private buildGraph(spec: ModelSpec, backend: OrtGpuBackend, disabledReason: string | undefined): DecoderGraph {
    try {
      return buildDecoderGraph(spec, backend);
    } catch (error) {
      if (!disabledReason || !(error instanceof SetupError)) throw error;
      throw new SetupError([error.message, ...this.notes, 'Use --device cpu.'].join(' '));
    }
  }

  createRunner(
    device: string,
    forwardPass: GpuForwardPass,
    budget: GpuMemoryBudget,
    capturesCudaGraphs: boolean,
  ): LoadedRunner {
    const { cacheLayout } = this.model;
    const { pool, pageBytes } = cacheLayout;
    const maxPageCount =
      pool.tensorCount > 1 ? Math.floor(budget.maxCacheBytes / pool.pageStride) - PADDING_PAGE_COUNT : undefined;
    const pageCount = computePageCount(this.options, cacheLayout, { ...budget, maxPageCount });
    const outOfMemoryHint = 'Lower --gpu-memory-fraction, --kv-memory or --kv-tokens.';
    const runner = withGpuErrorContext(
      'the KV cache',
      outOfMemoryHint,
      () => new GpuRunner(forwardPass, pageCount, capturesCudaGraphs),
    );
    const description = {
      device,
      dtype: this.dtype,
      kernels: forwardPass.attention.name,
      threads: 1,
      notes: this.notes,
    };
    const fingerprint = this.model.fingerprint?.computeDigest(forwardPass.pageLayout);
    return { runner, description: { ...description, kvBytes: pageCount * pageBytes }, fingerprint };
  }
}

/** Runs `callback`, and converts a GPU failure to a SetupError that names `subject`. */
export function withGpuErrorContext<Result>(subject: string, outOfMemoryHint: string, callback: () => Result): Result {
  try {
    return callback();
  } catch (error) {
    if (error instanceof SetupError) throw error;
    if (/out of memory|failed to allocate|ALLOC_FAILED/i.test((error as Error).message)) {
      throw new SetupError(`The GPU has too little free memory for ${subject}. ${outOfMemoryHint}`, { cause: error });
    }
    if ((error as Error).message.includes('Failed to get a WebGPU adapter')) {
      throw new SetupError("WebGPU found no GPU. Install your GPU's Vulkan driver and the Vulkan loader.");
    }
    throw new SetupError(`The GPU failed while preparing ${subject}: ${getErrorSummary(error)}`, { cause: error });
  }
}
