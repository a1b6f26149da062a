import type { LeaseRequest } from '../../engine/engine.ts';
import type { GenerationRequest, Prompt } from '../generation.ts';
import type { PromptLocation } from '../input/conversation.ts';
import { listItemEnds } from '../input/conversation.ts';
import type { EncodedInput } from '../input/input-processor.ts';
import { type CacheUsageCounter, countActualUsage, EMPTY_CACHE_USAGE } from './cache-usage.ts';
import { normalizePositions } from './checkpoint-positions.ts';
import type { NamedCache } from './named-cache.ts';
import type { VendorUsageEmulator } from './vendor-usage-emulator.ts';

/** Converts one prompt's breakpoints to lease requests, checkpoint positions and usage. */
export class PromptBreakpoints {
  private readonly request: GenerationRequest;
  /** Set only with `--usage vendor`. */
  private readonly usageEmulator: VendorUsageEmulator | undefined;
  private readonly namedCache: NamedCache | undefined;
  /** The locations with which the methods' `EncodedInput` must be encoded. The breakpoints come first. */
  readonly locations: readonly PromptLocation[];
  readonly breakpointCount: number;

  constructor(
    request: GenerationRequest,
    prompt: Prompt,
    usageEmulator: VendorUsageEmulator | undefined,
    namedCache: NamedCache | undefined,
  ) {
    this.request = request;
    this.usageEmulator = usageEmulator;
    this.namedCache = namedCache;
    const { breakpoints = [], lookupLocations = [], blockEnds, vendorRules } = request;
    const usesLookback = usageEmulator && vendorRules?.lookbackBlocks && breakpoints.length > 0;
    this.breakpointCount = breakpoints.length;
    this.locations = [
      ...breakpoints,
      ...(usesLookback ? [...lookupLocations, ...(blockEnds ?? getDefaultBlockEnds(prompt))] : []),
    ];
  }

  createLeaseRequests({ tokens, tokenCounts, forks }: EncodedInput): LeaseRequest[] {
    const { breakpoints = [] } = this.request;
    return breakpoints.map(({ ttlMs }, index) => {
      const lease = { tokenCount: tokenCounts[index]!, ttlMs };
      if (!forks) return lease;
      // A repeated prompt resumes before its last token, even if the breakpoint is after it.
      const positions = [forks.stableTokenCounts[index]!, tokens.length - 1];
      return { ...lease, checkpointPositions: normalizePositions(positions, lease.tokenCount - 1) };
    });
  }

  /** Includes the breakpoints, since their leases may be denied. Undefined for a model without cache groups. */
  listCheckpointPositions({ tokens, tokenCounts, forks }: EncodedInput): number[] | undefined {
    if (!forks) return undefined;
    const breakpointPositions = [...tokenCounts.slice(0, this.breakpointCount), ...forks.stableTokenCounts];
    return normalizePositions([...forks.positions, ...breakpointPositions], tokens.length);
  }

  async createUsageCounter(input: EncodedInput): Promise<CacheUsageCounter> {
    const { tokens: promptTokenIds, tokenCounts } = input;
    const { request, usageEmulator, namedCache } = this;
    if (!usageEmulator || !request.vendorRules) return countActualUsage;
    if (namedCache) return () => ({ ...EMPTY_CACHE_USAGE, cachedTokens: namedCache.tokenCount });
    const breakpoints = this.createLeaseRequests(input);
    const blockEnds = tokenCounts.slice(breakpoints.length);
    const lookupPositions = blockEnds.splice(0, request.lookupLocations?.length ?? 0);
    blockEnds.sort((first, second) => first - second);
    return usageEmulator.createUsageCounter(
      request.vendorRules,
      { promptTokenIds, breakpoints, lookupPositions, blockEnds },
      request,
    );
  }
}

function getDefaultBlockEnds(prompt: Prompt): PromptLocation[] {
  return prompt.kind === 'chat' ? listItemEnds(prompt.chat) : [];
}
