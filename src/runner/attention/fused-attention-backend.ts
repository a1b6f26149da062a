import { isDeepStrictEqual } from 'node:util';
import type { Indexer, ModelSpec } from '../../model/model-spec.ts';
import {
  type AttentionArguments,
  AttentionModule,
  encodeAttentionArguments,
  getAttentionShape,
} from '../gpu/cuda/attention-module.ts';
import { type FusedKernels, filterKernels } from '../gpu/cuda/fused-kernels.ts';
import { encodeSparseArguments, getDenseLength, SparseAttentionModule } from '../gpu/cuda/sparse-attention-module.ts';
import { type CudaGraphBucket, getCaptureSizes } from '../gpu/cuda-graph-buckets.ts';
import { addFusedNode } from '../graph/fused-operators.ts';
import type { AttentionLayer } from '../graph/graph-backend.ts';
import { addIndexerNormConstant } from '../graph/indexer.ts';
import type { Graph } from '../graph/onnx/graph.ts';
import type { RunnerLimits, ScheduledSequence } from '../runner.ts';
import type { StepLimits } from '../step-tensors.ts';
import {
  type AttentionBackend,
  type AttentionMetadataBuilder,
  addMetadataInput,
  MAX_BATCH_TOKENS,
} from './attention-backend.ts';
import { getPlanInputNames, PlanBuilder, type PlanSpec } from './plan-builder.ts';

/** Up to about this many rows a GEMM is bound by reading its weights, so padding rows cost little. */
const MEMORY_BOUND_ROWS = 128;

/** The attention kernels in native/cuda: head norms, RoPE and the cache write, then cascade attention with split-KV. */
export class FusedAttentionBackend implements AttentionBackend {
  readonly name = 'fused';
  readonly variant: string;
  readonly pageSize: number;
  readonly kvDtype: AttentionBackend['kvDtype'];
  readonly supportsArena = true;
  readonly supportsQueryIndices = true;
  readonly batchLimits = { maxBatchTokens: 8192, maxBatchSequences: 512 };
  private readonly maxModelLength: number;
  /** One for each head shape. */
  private readonly kernelSets: readonly FusedKernels<AttentionModule>[];
  private readonly sparseKernels: FusedKernels<SparseAttentionModule> | undefined;
  private readonly planSpecs: PlanSpec[] = [];
  private workspace: string | undefined;
  private indexerWorkspace: string | undefined;

  constructor({ maxModelLength }: ModelSpec, kernelSets: readonly FusedKernels[]) {
    this.maxModelLength = maxModelLength;
    this.kernelSets = filterKernels(kernelSets, AttentionModule);
    [this.sparseKernels] = filterKernels(kernelSets, SparseAttentionModule);
    this.variant = this.kernelSets
      .map(({ module: { spec } }) => (spec.kvDtype ? `${spec.variant} ${spec.kvDtype}` : spec.variant))
      .join();
    this.pageSize = this.kernelSets[0]!.module.spec.pageSize;
    this.kvDtype = this.kernelSets[0]!.module.spec.kvDtype;
  }

  addNodes(graph: Graph, layer: AttentionLayer): string {
    const heads = getAttentionShape(layer);
    const kernels = this.kernelSets.find(({ module }) => isDeepStrictEqual(module.spec.heads, heads))!;
    const { module } = kernels;
    // Layers run one at a time, so they share the workspace.
    const workspaceWords = Math.max(...this.kernelSets.map((other) => other.module.getWorkspaceWords()));
    this.workspace ??= graph.addConstant('f32', [workspaceWords], () => {});
    const windowSize = Math.min(layer.slidingWindow ?? Infinity, this.maxModelLength);
    const usesWindowPages = layer.placement.windowPageIndex !== undefined;
    const usesLogitsRows = layer.queryIndices !== undefined;
    const [cosines, sines] = layer.ropeTables;
    const [queryWeights, keyWeights, valueWeights] = layer.headNormWeights;
    const denseLength = layer.indexer && getDenseLength(layer.indexer);
    const sparse = layer.indexer && this.addSparseConstants(graph, layer.indexer, { ...layer, windowSize });
    return addFusedNode(graph, kernels, {
      // The first kernel of each module writes its cache.
      launches: layer.isCacheOnly ? module.launches.slice(0, 1) : module.launches,
      trailingLaunches: sparse?.launches,
      inputs: [
        layer.qkv,
        ...layer.caches,
        ...[cosines, sines, queryWeights, keyWeights, valueWeights],
        ...(layer.sinks ? [layer.sinks] : []),
        layer.getStepInput(usesWindowPages ? 'windowPages' : 'pageTable'),
        ...this.getPlanInputs(graph, { module, windowSize, usesWindowPages, usesLogitsRows, denseLength }),
        this.workspace,
        sparse?.normWeights,
        sparse?.workspace,
      ],
      outputColumnCounts: [heads.headCount * heads.headSize],
      ...(sparse?.scalars ?? encodeAttentionArguments({ ...layer, windowSize })),
    });
  }

  /** Returns what the sparse kernels add to a layer's node. */
  private addSparseConstants(
    graph: Graph,
    indexer: Indexer,
    layer: AttentionArguments & Pick<AttentionLayer, 'isCacheOnly'>,
  ) {
    const kernels = this.sparseKernels!;
    const { module } = kernels;
    const shape = module.getWorkspaceShape(this.maxModelLength);
    const launches = module.listBatchLaunches(MAX_BATCH_TOKENS, shape);
    this.indexerWorkspace ??= graph.addConstant('f32', [module.getWorkspaceWords(shape)], () => {});
    return {
      launches: kernels.encodeLaunches(layer.isCacheOnly ? launches.slice(0, 1) : launches),
      normWeights: addIndexerNormConstant(graph, module.spec.type, indexer),
      workspace: this.indexerWorkspace,
      scalars: encodeSparseArguments(layer, shape),
    };
  }

  /** Adds the plan's inputs to the graph on first use. */
  private getPlanInputs(graph: Graph, spec: PlanSpec): readonly string[] {
    const index = this.planSpecs.findIndex((other) => isDeepStrictEqual(other, spec));
    if (index >= 0) return getPlanInputNames(index);
    this.planSpecs.push(spec);
    return getPlanInputNames(this.planSpecs.length - 1).map((name) => addMetadataInput(graph, name));
  }

  createMetadataBuilder(limits: StepLimits): AttentionMetadataBuilder {
    return new PlanBuilder(this.planSpecs, limits);
  }

  /** The kernels read all lengths from device memory. */
  bindHostInputs(): void {}

  /** A graph does not depend on sequence lengths, so it serves any step of its size, prefill included. */
  getCudaGraphBuckets(limits: RunnerLimits): CudaGraphBucket[] {
    const shapes = getCaptureSizes(limits).flatMap((tokenCount) => {
      // Prefill needs few logits rows, which saves time once the LM head's GEMM is compute-bound.
      const rowCounts = tokenCount > MEMORY_BOUND_ROWS ? [MEMORY_BOUND_ROWS / 2, tokenCount] : [tokenCount];
      return rowCounts.map((logitsRowCount) => ({ tokenCount, logitsRowCount }));
    });
    return shapes.map((shape, index) => ({
      graphId: index + 1,
      ...shape,
      maxQueryLength: shape.tokenCount,
      maxKvLength: limits.maxModelLength,
      minKvLength: 1,
    }));
  }

  /** `AttentionPlanner` already balances long and short queries. */
  prepareEagerBatch(sequences: readonly ScheduledSequence[]): readonly ScheduledSequence[] {
    return sequences;
  }
}
