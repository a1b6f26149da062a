export interface KvCacheStats {
  /** Pages that a running sequence references. With `cachedPages` and `freePages`, they add up to the pool. */
  readonly activePages: number;
  /** Pages that only the radix tree references. */
  readonly cachedPages: number;
  readonly freePages: number;
  /** The `cachedPages` that several short branches share, and the tokens in them. */
  readonly packedPages: number;
  readonly packedTokens: number;
  /** Pages that leases and public prefixes pin, whether active or cached. */
  readonly leasedPages: number;
  readonly liveLeases: number;
  /** Total since start-up. */
  readonly evictedTokens: number;
  /** These three stay 0 unless the model has cache groups. `checkpointPages` counts window and state pages. */
  readonly checkpointCount: number;
  readonly checkpointPages: number;
  readonly evictedCheckpoints: number;
}
