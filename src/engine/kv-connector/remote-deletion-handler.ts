import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';
import type { DeletedPrefix, RemoteReset } from '../../kv-cache/offload/deletion.ts';
import { hashTokens } from '../../kv-cache/offload/page-keys.ts';
import type { Prefix, RemoteDeletion } from '../../kv-cache/offload/protocol.ts';
import { isTenantScope } from '../../kv-cache/scope.ts';
import type { RequestState } from '../request-state.ts';

/** A request that arrives this soon after a deletion may have been sent before it, and delayed by a router. */
const IN_FLIGHT_WINDOW_MS = 1000;
/** No request from before a deletion is still in flight if the deletion is older than this on arrival. */
const MAX_DELETION_AGE_MS = 10_000;

type RequestPredicate = (request: RequestState) => boolean;

interface AppliedDeletion {
  /** Whether the deletion covers the prompt of a request. */
  readonly coversRequest: RequestPredicate;
  readonly leasedPrefixes: Prefix[];
}

/** Applies other replicas' deletions to the KV cache, and marks the affected requests as stale. */
export class RemoteDeletionHandler {
  private readonly kvCache: KvCacheManager;
  /** One per deletion that was applied within `IN_FLIGHT_WINDOW_MS`. */
  private readonly recentDeletions = new Set<RequestPredicate>();

  constructor(kvCache: KvCacheManager) {
    this.kvCache = kvCache;
  }

  /** Returns the leased prefixes that remain in the pool although the deletion will remove them from the tiers. */
  applyDeletion({ deletion, cutoffMs }: RemoteDeletion, openRequests: Iterable<RequestState>): Prefix[] {
    const { tenant, prefix, createdAtMs } = deletion;
    const { coversRequest, leasedPrefixes } = prefix
      ? this.deletePrefix(prefix, openRequests)
      : this.applyReset({ tenant, cutoffMs }, openRequests);
    if (Date.now() - createdAtMs < MAX_DELETION_AGE_MS) {
      this.recentDeletions.add(coversRequest);
      setTimeout(() => this.recentDeletions.delete(coversRequest), IN_FLIGHT_WINDOW_MS).unref();
    }
    return leasedPrefixes;
  }

  /** Prevents a new request from saving a prompt that was just deleted. */
  checkNewRequest(request: RequestState): void {
    for (const coversRequest of this.recentDeletions) if (coversRequest(request)) request.markStale();
  }

  private deletePrefix(deleted: DeletedPrefix, openRequests: Iterable<RequestState>): AppliedDeletion {
    const { scope, tokenCount, digest } = deleted;
    const getPrefix = ({ promptTokenIds }: RequestState) => ({ scope, tokens: promptTokenIds.subarray(0, tokenCount) });
    const coversRequest = (request: RequestState) =>
      request.scope === scope && hashTokens(getPrefix(request).tokens) === digest;
    for (const request of openRequests) if (coversRequest(request)) request.markStale(getPrefix(request));
    const prefix = this.kvCache.findPrefixByDigest(scope, tokenCount, digest);
    if (prefix) this.kvCache.deletePrefix(prefix);
    return { coversRequest, leasedPrefixes: prefix ? this.kvCache.listLeasedPrefixes(prefix) : [] };
  }

  private applyReset(reset: RemoteReset, openRequests: Iterable<RequestState>): AppliedDeletion {
    const { leasedPrefixes, wasDeleted } = this.kvCache.applyRemoteReset(reset);
    for (const request of openRequests) {
      const { scope, hasStarted, promptTokenIds } = request;
      if (hasStarted && scope && isTenantScope(scope, reset.tenant))
        request.markStale({ scope, tokens: promptTokenIds });
    }
    return { coversRequest: ({ scope = '', promptTokenIds }) => wasDeleted(scope, promptTokenIds), leasedPrefixes };
  }
}
