import { createPackedLogprobs, type PackedLogprobs, writeTokenLogprobs } from '../common/packed-logprobs.ts';
import type { TokenLogprobs } from '../common/sampling-options.ts';
import type { KvCacheManager } from '../kv-cache/kv-cache-manager.ts';

/** Collects the logprobs of one prompt, from the cache and from its prefill. */
export class PromptScorer {
  /** By position. The first token's entry is unused. */
  readonly logprobs: PackedLogprobs;
  /** The first position whose logits are needed. They give the logprobs of the token after it. */
  nextPosition = 0;
  /** The tokens from `nextPosition` on that have cached KV, as of the latest `loadCached`. */
  missingTokenCount = 0;
  private readonly tokens: Int32Array;

  constructor(tokens: Int32Array, topCount: number) {
    this.tokens = tokens;
    this.logprobs = createPackedLogprobs(tokens.length, topCount);
  }

  loadCached(kvCache: KvCacheManager, scope: string | undefined): void {
    if (scope === undefined) return;
    const { tokens } = this;
    this.nextPosition = kvCache.loadLogprobs(scope, tokens, this.nextPosition + 1, this.logprobs) - 1;
    this.missingTokenCount = Math.max(0, kvCache.getMatchLength(scope, tokens, tokens.length - 1) - this.nextPosition);
  }

  append(entry: TokenLogprobs): void {
    writeTokenLogprobs(this.logprobs, ++this.nextPosition, entry);
  }

  /** Whether the logprobs that `other` caches will serve this prompt too. */
  canReuse(other: PromptScorer | undefined): boolean {
    return other !== undefined && other.logprobs.topCount >= this.logprobs.topCount;
  }
}
