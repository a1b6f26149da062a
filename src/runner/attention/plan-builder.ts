import type { AttentionModule } from '../gpu/cuda/attention-module.ts';
import type { ScheduledSequence } from '../runner.ts';
import { orderBySharedPages, type StepLimits } from '../step-tensors.ts';
import type { AttentionMetadataBuilder, MetadataInput, PackedStep } from './attention-backend.ts';
import {
  AttentionPlanner,
  type AttentionQuery,
  isLongQuery,
  TOKEN_METADATA_WORDS,
  WORK_TILE_WORDS,
} from './attention-planner.ts';

/** Layers that agree in these fields share a plan. */
export interface PlanSpec {
  readonly module: AttentionModule;
  readonly windowSize: number;
  /** Whether the page table is `windowPages`, rather than `pageTable`. */
  readonly usesWindowPages: boolean;
  /** Whether the queries are the logits rows, rather than all tokens. */
  readonly usesLogitsRows: boolean;
  /** In a sparse layer, the first position that the sparse kernels attend for. */
  readonly denseLength?: number;
}

export function getPlanInputNames(planIndex: number) {
  return [`tokenMetadata.${planIndex}`, `workTiles.${planIndex}`] as const;
}

function listTokenQueries({ sequences, shape, arrays }: PackedStep, usesWindowPages: boolean): AttentionQuery[] {
  return sequences.map(({ position, tokens, pages }, index) => ({
    position,
    tokenCount: tokens.length,
    pages,
    pageTableOffset: usesWindowPages ? arrays.windowRowOffsets![index]! : index * shape.pageTableWidth,
  }));
}

/** One query for each run of logits rows that are consecutive tokens of one of `tokenQueries`. */
function listLogitsQueries({ shape, arrays }: PackedStep, tokenQueries: readonly AttentionQuery[]): AttentionQuery[] {
  const { logitsIndices, cuSeqlensQ, positions } = arrays;
  const sequenceIndices = new Int32Array(shape.tokenCount);
  for (const index of tokenQueries.keys()) sequenceIndices.fill(index, cuSeqlensQ[index], cuSeqlensQ[index + 1]);
  const queries: AttentionQuery[] = [];
  for (let row = 0, tokenCount = 0; row < shape.logitsRowCount; row += tokenCount) {
    const firstToken = logitsIndices[row]!;
    const sequenceIndex = sequenceIndices[firstToken]!;
    const maxTokenCount = Math.min(shape.logitsRowCount - row, cuSeqlensQ[sequenceIndex + 1]! - firstToken);
    tokenCount = 1;
    while (tokenCount < maxTokenCount && logitsIndices[row + tokenCount] === firstToken + tokenCount) tokenCount++;
    queries.push({ ...tokenQueries[sequenceIndex]!, position: positions[firstToken]!, tokenCount });
  }
  return queries;
}

/** Builds the fused attention kernels' step inputs: the token metadata and the work tiles of each plan. */
export class PlanBuilder implements AttentionMetadataBuilder {
  readonly plans;
  readonly inputs: readonly MetadataInput[];

  constructor(specs: readonly PlanSpec[], { maxBatchTokens, maxLogitsRows }: StepLimits) {
    this.plans = specs.map((spec, index) => {
      const planner = new AttentionPlanner(
        spec.module,
        spec.windowSize,
        spec.usesLogitsRows ? maxLogitsRows : maxBatchTokens,
        spec.denseLength,
      );
      const [tokenMetadataName, workTilesName] = getPlanInputNames(index);
      const tokenMetadata: MetadataInput = { name: tokenMetadataName, array: planner.tokenMetadata, shape: [0, 0] };
      const workTiles: MetadataInput = { name: workTilesName, array: planner.workTiles, shape: [0, 0] };
      return { ...spec, planner, tokenMetadata, workTiles };
    });
    this.inputs = this.plans.flatMap(({ tokenMetadata, workTiles }) => [tokenMetadata, workTiles]);
  }

  /** Makes the sequences that can share work tiles adjacent, and puts long queries last. */
  orderSequences(sequences: readonly ScheduledSequence[]): number[] {
    const ranks = sequences.map(({ tokens }) => Number(isLongQuery(tokens.length)));
    return orderBySharedPages(sequences).sort((a, b) => ranks[a]! - ranks[b]!);
  }

  buildMetadata(step: PackedStep): void {
    for (const { planner, usesWindowPages, usesLogitsRows, tokenMetadata, workTiles } of this.plans) {
      const queries = listTokenQueries(step, usesWindowPages);
      const tileRowCount = planner.buildPlan(usesLogitsRows ? listLogitsQueries(step, queries) : queries);
      tokenMetadata.shape = [usesLogitsRows ? step.shape.logitsRowCount : step.shape.tokenCount, TOKEN_METADATA_WORDS];
      workTiles.shape = [tileRowCount, WORK_TILE_WORDS];
    }
  }
}
