import { HOUR_MS, MINUTE_MS } from '../../common/time-units.ts';
import type { Breakpoint, PromptLocation } from '../../generation/input/conversation.ts';
import { ApiError, createFieldError } from '../http/api-error.ts';
import type { TextLikeBlock } from './body.ts';

export const TTLS_MS = { '5m': 5 * MINUTE_MS, '1h': HOUR_MS } as const;
export const MAX_BREAKPOINTS = 4;

/** A cacheable block, and the location of its end in the `Conversation`. */
export interface CacheableBlock {
  readonly type: string;
  readonly end: PromptLocation;
  /** Present if the block ends at a breakpoint. */
  readonly cacheControl: TextLikeBlock['cache_control'];
}

/** `blocks` must be in prompt order. `requestCacheControl`, the top-level `cache_control`, applies to the last block. */
export function readBreakpoints(
  blocks: readonly CacheableBlock[],
  requestCacheControl: TextLikeBlock['cache_control'],
): Breakpoint[] {
  const getTtlMs = (cacheControl: typeof requestCacheControl) => TTLS_MS[cacheControl?.ttl ?? '5m'];
  const breakpointBlocks = blocks.filter(({ cacheControl }) => cacheControl);
  const last = blocks.at(-1);
  if (requestCacheControl && last) {
    if (!last.cacheControl) breakpointBlocks.push({ ...last, cacheControl: requestCacheControl });
    else if (getTtlMs(last.cacheControl) !== getTtlMs(requestCacheControl)) {
      throw createFieldError(
        'cache_control',
        `has the ttl ${requestCacheControl.ttl ?? '5m'}, which differs from the last block's cache_control ttl ${last.cacheControl.ttl ?? '5m'}`,
      );
    }
  }
  if (breakpointBlocks.length > MAX_BREAKPOINTS) {
    throw createCacheControlError(
      `A maximum of ${MAX_BREAKPOINTS} blocks with cache_control may be provided. Found ${breakpointBlocks.length}.`,
    );
  }
  const breakpoints = breakpointBlocks.map(({ end, cacheControl }) => ({ ...end, ttlMs: getTtlMs(cacheControl) }));
  if (breakpoints.some(({ ttlMs }, index) => index > 0 && ttlMs > breakpoints[index - 1]!.ttlMs)) {
    throw createCacheControlError("a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block");
  }
  return breakpoints;
}

/** Anthropic's lookback window counts consecutive tool calls, or consecutive results, as one block. */
export function getLookbackLocations(blocks: readonly CacheableBlock[]): PromptLocation[] {
  const continuesRun = ({ type }: CacheableBlock, index: number) =>
    (type === 'tool_use' || type === 'tool_result') && blocks[index + 1]?.type === type;
  return blocks.filter((block, index) => !continuesRun(block, index)).map(({ end }) => end);
}

function createCacheControlError(message: string): ApiError {
  return new ApiError('invalid_request', message, 'cache_control');
}
