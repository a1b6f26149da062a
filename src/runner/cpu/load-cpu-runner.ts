import { SetupError } from '../../common/errors.ts';
import { listAttentionMixers, type ModelSpec, type Projection } from '../../model/model-spec.ts';
import type { Addon } from '../../native/addon.ts';
import { Fingerprint } from '../fingerprint.ts';
import { type CpuBackendOptions, createCpuBackend } from '../graph/cpu-backend.ts';
import { buildDecoderGraph, listConstants } from '../graph/decoder-graph.ts';
import { getProjectionSize } from '../graph/packed-weights.ts';
import { getAvailableBytes, getHostPoolBounds } from '../host-memory-budget.ts';
import { getCoreCount, getHostMemory } from '../host-resources.ts';
import { computePageCount } from '../kv-memory-budget.ts';
import { identifyCpuBuilds } from '../library-builds.ts';
import type { DeviceLoadResult } from '../load-with-host-cache.ts';
import { getDraftLimits, omitMtpHead } from '../mtp-head.ts';
import type { RunnerOptions } from '../runner-options.ts';
import { CPU_COST_MODEL } from '../step-cost.ts';
import { createSynchronousRunner } from '../synchronous-runner.ts';
import { CpuRunner } from './cpu-runner.ts';
import { getConstantBytes, openCpuSessions } from './cpu-session.ts';
import { getCpuPageSegments } from './page-segments.ts';
import { findTiedEmbedding } from './tied-embedding.ts';

const STEP_LIMITS = { maxBatchTokens: 512, maxBatchSequences: 256, maxLogitsRows: 256 };

function resolveCpuOptions(addon: Addon, options: RunnerOptions): CpuBackendOptions {
  const { dtype = 'auto', kernels: requestedKernels = 'auto', kvDtype = 'auto' } = options;
  if (dtype === 'f16') throw new SetupError('The CPU cannot run --dtype f16. Use bf16 or f32.');
  const kernels = addon.kernelSets.find(({ name }) => requestedKernels === 'auto' || name === requestedKernels);
  if (!kernels) {
    const supported = addon.kernelSets.map(({ name }) => name).join(', ');
    throw new SetupError(`This processor cannot run --kernels ${requestedKernels}. Supported: ${supported}.`);
  }
  const format = dtype === 'auto' ? 'bf16' : dtype;
  const threads = options.threads ?? getCoreCount();
  return { addon, kernels, threads, weightFormat: format, kvFormat: kvDtype === 'auto' ? format : kvDtype };
}

/** An upper bound for the largest step: its logits, and one layer's activations in an arena that grows by doubling. */
function estimateActivationBytes(spec: ModelSpec): number {
  const { hiddenSize, vocabularySize, layers, perLayerEmbedding, finalConnection } = spec;
  const getWidth = (projection?: Projection) => (projection ? getProjectionSize(projection).outputSize : 0);
  const layerWidths = layers.map(({ mixer, feedForward }) => {
    const mixerInputs =
      mixer.kind === 'attention' ? [...mixer.qkv, mixer.indexer?.projection, mixer.outputGate] : mixer.inputs;
    const mixerWidth = mixerInputs.reduce((sum, projection) => sum + getWidth(projection), 0);
    const feedForwardWidth =
      feedForward.kind === 'dense'
        ? getWidth(feedForward.up)
        : feedForward.router.expertsPerToken * (getWidth(feedForward.experts[0]!.up) + hiddenSize);
    return mixerWidth + getProjectionSize(mixer.output).inputSize + 2 * feedForwardWidth;
  });
  const residualWidth = hiddenSize * (finalConnection?.streamCount ?? 1);
  const valuesPerToken = 4 * residualWidth + Math.max(...layerWidths) + 3 * getWidth(perLayerEmbedding?.projection);
  const { maxBatchTokens, maxLogitsRows } = STEP_LIMITS;
  // A draft pass has its own logits, with at most half the rows.
  const logitsRowCount = maxLogitsRows * (spec.mtpHead ? 1.5 : 1);
  return (2 * maxBatchTokens * valuesPerToken + logitsRowCount * vocabularySize) * Float32Array.BYTES_PER_ELEMENT;
}

function checkHeadSize({ headSizeAlignment, maxHeadSize }: Addon, name: string, headSize: number): void {
  if (headSize % headSizeAlignment === 0 && headSize <= maxHeadSize) return;
  const rule = `a multiple of ${headSizeAlignment}, up to ${maxHeadSize}`;
  throw new SetupError(`This model's ${name} is ${headSize}. The CPU kernels need ${rule}.`);
}

export function loadCpuRunner(addon: Addon, spec: ModelSpec, options: RunnerOptions): DeviceLoadResult {
  const { vocabularySize, maxModelLength } = spec;
  for (const { headSize, indexer } of listAttentionMixers(spec)) {
    checkHeadSize(addon, 'head size', headSize);
    if (indexer) checkHeadSize(addon, 'indexer head size', indexer.headSize);
  }
  const cpuOptions = resolveCpuOptions(addon, options);
  const { weightFormat, kvFormat, kernels, threads } = cpuOptions;
  const tiedEmbedding = findTiedEmbedding(omitMtpHead(spec), weightFormat);
  const decoderGraph = buildDecoderGraph(spec, createCpuBackend({ ...cpuOptions, tiedEmbedding }));

  const memory = getHostMemory();
  const demand = {
    weightBytes: getConstantBytes({ constants: listConstants(decoderGraph) }),
    activationBytes: estimateActivationBytes(spec),
    reservedBytes: options.reservedHostBytes,
  };
  const { cacheLayout } = decoderGraph;
  const { pageSize, cacheGroups, pageBytes } = cacheLayout;
  const pageCount = computePageCount(options, cacheLayout, getHostPoolBounds(memory, demand, options.hostCacheBytes));

  const limits = {
    vocabularySize,
    maxModelLength,
    pageSize,
    pageCount,
    cacheGroups,
    canCopySlots: !cacheGroups,
    ...STEP_LIMITS,
    isAsynchronous: false,
    ...getDraftLimits(spec, CPU_COST_MODEL),
  };
  const backendId = [process.arch, kernels.name, weightFormat, kvFormat];
  const fingerprint = options.computesFingerprint
    ? new Fingerprint(spec, [...backendId, ...identifyCpuBuilds(decoderGraph.graph)])
    : undefined;
  // Whether the table has its own constant, which would be the first, must not affect the fingerprint.
  if (tiedEmbedding) fingerprint?.addStoredTensor(tiedEmbedding);
  const graphs = [decoderGraph.graph, decoderGraph.draftGraph?.graph].filter((graph) => graph !== undefined);
  const sessions = openCpuSessions(addon, graphs, threads, {
    fingerprint,
    onLoadProgress: options.onLoadProgress,
  });
  const runner = createSynchronousRunner(
    new CpuRunner(addon, sessions, decoderGraph, limits, getCpuPageSegments(spec, kvFormat, kernels)),
  );
  const weightType = options.quantize ?? weightFormat;
  const dtype =
    weightType === weightFormat && weightType === kvFormat ? weightType : `${weightType} weights, ${kvFormat} KV`;
  const kvBytes = pageCount * pageBytes;
  const description = { device: 'cpu', dtype, kernels: kernels.name, threads, kvBytes, notes: [] };
  const availableHostBytes = getAvailableBytes(memory, demand) - kvBytes;
  return {
    runner,
    description,
    availableHostBytes,
    fingerprint: fingerprint?.computeDigest(runner.model.transfer.layout),
  };
}
