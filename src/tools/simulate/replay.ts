import { type CacheGroups, getMaxSequenceLength, type PoolGeometry } from '../../common/cache-groups.ts';
import type { EvictionPolicyName } from '../../kv-cache/eviction/create-eviction-policy.ts';
import type { AllocationRequest, SequenceSummary } from '../../kv-cache/kv-allocation.ts';
import { createRawPageLayout } from '../../kv-cache/offload/select-checkpoints.ts';
import { FINE_BLOCK_TOKENS, TRACE_BLOCK_TOKENS, type TraceRequest } from '../../observability/trace/mooncake.ts';
import { simulateAccess } from './access.ts';
import { simulateGroupedAccess } from './grouped-access.ts';
import { TieredCache } from './tiered-cache.ts';

/** The CPU runner's page size. */
export const PAGE_SIZE = 128;
/** Trace tokens per symbol, the unit that the radix tree stores here. Traces have no finer detail, and it is faster. */
const SYMBOL_TOKENS = FINE_BLOCK_TOKENS;
const PAGE_SYMBOLS = PAGE_SIZE / SYMBOL_TOKENS;
const BLOCK_SYMBOLS = TRACE_BLOCK_TOKENS / SYMBOL_TOKENS;
/** The CPU runner's step size. */
const STEP_SYMBOLS = 512 / SYMBOL_TOKENS;
const MAX_SEQUENCE_SYMBOLS = 2 ** 30;
/** A bound on a request's recurrent states, other than those at intervals and at its `checkpointPositions`. */
const MAX_OTHER_STATES = 8;

/** Fastest first. */
export const SIMULATED_TIER_NAMES = ['host', 'disk'] as const;
export type SimulatedTierName = (typeof SIMULATED_TIER_NAMES)[number];
/** In tokens. */
export type TierSizes = Partial<Record<SimulatedTierName, number>>;
/** Prompt tokens, by where they hit. */
export type HitTokens = Record<'total' | 'pool' | SimulatedTierName, number>;

/** A model's cache layout, with pages of `PAGE_SIZE` tokens. */
export interface SimulatedModel {
  readonly name: string;
  readonly cacheGroups: CacheGroups | undefined;
  readonly pageBytes: number;
  /** The pool size that the server's `--kv-tokens` gives. */
  countPages(kvTokens: number): number;
}

/** Replays a trace sequentially through the server's prefix cache, eviction policy and tiers. */
export class TraceReplay {
  readonly requests: readonly TraceRequest[];
  /** Without it, every layer has full attention. */
  readonly model: SimulatedModel | undefined;
  readonly promptTokens: number = 0;
  /** In symbols. */
  private readonly geometry: PoolGeometry;
  /** The symbols of each request: its prompt, followed by its output if the trace records it. */
  private readonly sequences: Int32Array[] = [];
  /** An upper bound on the pages that the trace can fill. It caps the pool size to save memory. */
  private readonly maxPageCount: number = 1;

  constructor(requests: readonly TraceRequest[], model?: SimulatedModel) {
    this.requests = requests;
    this.model = model;
    this.geometry = { pageSize: PAGE_SYMBOLS, cacheGroups: model?.cacheGroups && toSymbolGroups(model.cacheGroups) };
    // Block ids can exceed int32, so they are remapped to dense indices.
    const symbols = new Map<number, number>();
    for (const request of requests) {
      const { promptTokens, blockIds, fineIds } = request;
      const sequence = new Int32Array(fineIds?.length ?? Math.ceil(promptTokens / SYMBOL_TOKENS));
      const symbolsPerId = fineIds ? 1 : BLOCK_SYMBOLS;
      for (const [index, id] of (fineIds ?? blockIds).entries()) {
        if (!symbols.has(id)) symbols.set(id, symbols.size);
        sequence.fill(symbols.get(id)!, index * symbolsPerId, (index + 1) * symbolsPerId);
      }
      this.sequences.push(sequence);
      this.promptTokens += promptTokens;
      this.maxPageCount += this.countMaxPages(request, sequence.length);
    }
  }

  /** The pages of a pool of `kvTokens`. */
  countPages(kvTokens: number): number {
    return this.model?.countPages(kvTokens) ?? Math.floor(kvTokens / PAGE_SIZE);
  }

  /** The length of the longest sequence that fits in a pool of `kvTokens`. */
  getMaxSequenceTokens(kvTokens: number): number {
    return SYMBOL_TOKENS * getMaxSequenceLength(this.geometry, this.countPages(kvTokens), MAX_SEQUENCE_SYMBOLS);
  }

  /** The most tokens whose pages fit in `bytes`. It needs a model. */
  convertBytesToTokens(bytes: number): number {
    const pageCount = Math.floor(bytes / this.model!.pageBytes);
    let [minBlockCount, maxBlockCount] = [0, pageCount];
    while (minBlockCount < maxBlockCount) {
      const blockCount = Math.ceil((minBlockCount + maxBlockCount) / 2);
      if (this.countPages(blockCount * PAGE_SIZE) <= pageCount) minBlockCount = blockCount;
      else maxBlockCount = blockCount - 1;
    }
    return minBlockCount * PAGE_SIZE;
  }

  /** The fraction of prompt tokens that hit in a pool of `kvTokens`, without tiers. */
  computeHitRate(kvTokens: number, eviction: EvictionPolicyName): number {
    return this.countHitTokens(kvTokens, eviction, {}).total / this.promptTokens;
  }

  /** Requests that are longer than a pool of `kvTokens` are truncated to its size. */
  countHitTokens(
    kvTokens: number,
    eviction: EvictionPolicyName,
    tierSizes: TierSizes,
    onRequest?: () => void,
  ): HitTokens {
    const { geometry, model } = this;
    const toPageCount = (tokens: number) =>
      Math.min(tokens === Infinity ? Infinity : this.countPages(tokens), this.maxPageCount);
    const pageCount = toPageCount(kvTokens);
    const tierNames = SIMULATED_TIER_NAMES.filter((name) => tierSizes[name]);
    const tiers = tierNames.map((name) => ({ name, pageCount: toPageCount(tierSizes[name]!) }));
    const layout = model?.cacheGroups && createRawPageLayout({ ...model, pageSize: PAGE_SIZE }, model.pageBytes);
    let clockMs = 0;
    const cache = new TieredCache(
      { ...geometry, pageCount, canCopySlots: true },
      { eviction, tiers, layout, getTimeMs: () => clockMs },
    );
    const maxSymbols = getMaxSequenceLength(geometry, pageCount, MAX_SEQUENCE_SYMBOLS);
    const hits = { total: 0, pool: 0, host: 0, disk: 0 };
    const sourceNames = ['pool', ...tierNames] as const;
    for (const [index, request] of this.requests.entries()) {
      const sequence = this.sequences[index]!.subarray(0, maxSymbols);
      const summary = createSummary(request);
      clockMs = request.arrivalMs;
      cache.expire();
      if (cache.cacheGroups)
        simulateGroupedAccess(cache, createAllocationRequest(request, sequence), STEP_SYMBOLS, summary);
      else simulateAccess(cache, '', sequence, summary);
      let hitTokens = 0;
      for (const [sourceIndex, name] of sourceNames.entries()) {
        const end = Math.min(request.promptTokens, cache.hitLengths[sourceIndex]! * SYMBOL_TOKENS);
        hits[name] += end - hitTokens;
        hitTokens = end;
      }
      hits.total += hitTokens;
      onRequest?.();
    }
    return hits;
  }

  /** A window is counted in whole, since it is cached wherever memory allows. */
  private countMaxPages({ checkpointPositions = [] }: TraceRequest, symbolCount: number): number {
    const { slidingWindow, recurrent } = this.geometry.cacheGroups ?? {};
    const blockCount = Math.ceil(symbolCount / PAGE_SYMBOLS);
    const stateCount = Math.ceil(symbolCount / BLOCK_SYMBOLS) + checkpointPositions.length + MAX_OTHER_STATES;
    // A block that is resumed in its middle is copied.
    const windowPageCount = (blockCount + 1) * (slidingWindow?.pagesPerBlock ?? 0);
    return blockCount + windowPageCount + stateCount * (recurrent?.pagesPerState ?? 0);
  }
}

function createSummary({ promptTokens, outputTokens, endsInToolCall }: TraceRequest): SequenceSummary {
  return {
    promptLength: Math.ceil(promptTokens / SYMBOL_TOKENS),
    outputTokenCount: outputTokens,
    endReason: endsInToolCall ? 'toolCall' : 'finished',
  };
}

function toSymbolGroups(cacheGroups: CacheGroups): CacheGroups {
  const { slidingWindow } = cacheGroups;
  if (!slidingWindow) return cacheGroups;
  const windowSize = Math.ceil((slidingWindow.windowSize - 1) / SYMBOL_TOKENS) + 1;
  return { ...cacheGroups, slidingWindow: { ...slidingWindow, windowSize } };
}

/**
 * A trace's block that a prompt or an output ends in has another id once text is appended, so the checkpoints at those
 * ends move back to the start of the block.
 */
function createAllocationRequest(request: TraceRequest, sequence: Int32Array): AllocationRequest {
  const { promptTokens, outputTokens, fineIds, checkpointPositions = [] } = request;
  const idTokens = fineIds ? FINE_BLOCK_TOKENS : TRACE_BLOCK_TOKENS;
  const toSymbolPosition = (position: number) => (position - (position % idTokens)) / SYMBOL_TOKENS;
  const tokenCount = Math.min(sequence.length, Math.ceil(promptTokens / SYMBOL_TOKENS));
  return {
    scope: '',
    tokens: sequence.subarray(0, Math.max(tokenCount, toSymbolPosition(promptTokens + outputTokens))),
    tokenCount,
    maxMatchLength: tokenCount,
    checkpointPositions: [...checkpointPositions, promptTokens].map(toSymbolPosition),
    tokensPerSymbol: SYMBOL_TOKENS,
  };
}
