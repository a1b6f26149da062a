import { randomUUID } from 'node:crypto';
import type { LeaseInfo } from '../leases/lease.ts';
import { parseScope } from '../scope.ts';
import { hashTokens, PageKeys, type PageRange } from './page-keys.ts';
import type { DeleteRequest, PrefixDeleteRequest } from './protocol.ts';

/** The parameters of one model configuration's page keys. Stored format, on disk and in Redis. */
export interface KeySpace {
  readonly fingerprint: string;
  /** The stored name of `pageSize`. */
  readonly pageTokens: number;
}

/** A tombstone. Stored format, on disk and in Redis. It contains hashes, never token ids. */
export interface Deletion {
  readonly id: string;
  readonly createdAtMs: number;
  /** Absent on a reset of every tenant. */
  readonly tenant?: string;
  /** Absent on a reset. */
  readonly prefix?: DeletedPrefix;
}

/** Covers every prompt in `scope` whose first `tokenCount` tokens hash to `digest`. */
export interface DeletedPrefix {
  readonly scope: string;
  readonly tokenCount: number;
  readonly digest: string;
  /** One for each key space that the deleting replica knew. */
  readonly ranges: readonly PageRange[];
}

/** Another replica's reset. It revokes leases that were created before `cutoffMs`. */
export interface RemoteReset {
  readonly tenant?: string;
  readonly cutoffMs: number;
}

/** A reset of every tenant is a routine KV flush, so it preserves other replicas' pins and named caches. */
export function isRevokedByReset(
  reset: RemoteReset,
  lease: Pick<LeaseInfo, 'tenant' | 'named' | 'createdAtMs'>,
): boolean {
  const isCovered = reset.tenant === undefined ? !lease.named : reset.tenant === lease.tenant;
  return isCovered && lease.createdAtMs < reset.cutoffMs;
}

/** The tokens up to the end of the first deleted page. A radix tree drops exactly the prompts that start with them. */
export function getDeletedHead({ tokens, retainedLength }: PrefixDeleteRequest, pageSize: number): Int32Array {
  return tokens.subarray(0, (Math.floor(retainedLength / pageSize) + 1) * pageSize);
}

/** `keySpaces[0]` must be this server's key space. */
export function createDeletion(
  deleteRequest: DeleteRequest,
  keySpaces: readonly KeySpace[],
  createdAtMs: number,
): Deletion {
  const header = { id: randomUUID(), createdAtMs };
  if (!('tokens' in deleteRequest)) return { ...header, tenant: deleteRequest.tenant };
  const { scope, retainedLength } = deleteRequest;
  const ranges = keySpaces.map(({ fingerprint, pageTokens: pageSize }) =>
    new PageKeys(fingerprint, pageSize, deleteRequest).getRange(retainedLength),
  );
  const head = getDeletedHead(deleteRequest, keySpaces[0]!.pageTokens);
  const prefix = { scope, tokenCount: head.length, digest: hashTokens(head), ranges };
  return { ...header, tenant: parseScope(scope).tenant, prefix };
}

/** Returns `undefined` for a malformed value: other programs can write to Redis too. */
export function parseDeletion(id: string, json: string): Deletion | undefined {
  try {
    const deletion: Deletion = JSON.parse(json);
    const { createdAtMs, tenant = '', prefix } = deletion;
    const hasHeader = deletion.id === id && Number.isFinite(createdAtMs) && typeof tenant === 'string';
    return hasHeader && (prefix === undefined || isDeletedPrefix(prefix, tenant)) ? deletion : undefined;
  } catch {
    return undefined;
  }
}

function isDeletedPrefix({ scope, tokenCount, digest, ranges }: DeletedPrefix, tenant: string): boolean {
  const isRange = ({ keyPrefix, parentHash, pageTags }: PageRange) =>
    [keyPrefix, parentHash, pageTags[0], ...pageTags].every((text) => typeof text === 'string');
  const hasDigest = Number.isInteger(tokenCount) && tokenCount > 0 && typeof digest === 'string';
  return parseScope(scope).tenant === tenant && hasDigest && ranges.every(isRange);
}
