import { createHash } from 'node:crypto';
import { FORMAT_VERSION } from '../../common/storage/entry.ts';
import { parseScope } from '../scope.ts';
import type { CheckpointPart } from './checkpoint-parts.ts';
import type { Prefix } from './protocol.ts';

const TAG_DIGITS = 16;
const CHILD_LIST_SUFFIX = 'branches';
const MARKER_SUFFIX = 'checkpoints';

function computeSha256(...parts: (string | Int32Array)[]): string {
  return parts.reduce((hash, part) => hash.update(part), createHash('sha256')).digest('hex');
}

const toTag = (hash: string) => hash.slice(0, TAG_DIGITS);

/** Identifies a prefix's pages from one index on, without their tokens. Stored format, as part of a `Deletion`. */
export interface PageRange {
  readonly keyPrefix: string;
  /** The chain hash before the first page. */
  readonly parentHash: string;
  readonly pageTags: readonly string[];
  /** Present if the prefix ends inside the first page. */
  readonly tailTokenCount?: number;
  /** The leading tokens of the first page that are not deleted. Absent if there are none. */
  readonly retainedTokenCount?: number;
}

export function hashTokens(tokens: Int32Array): string {
  return computeSha256(tokens);
}

export function getTenantTag(tenant: string | null): string {
  return toTag(computeSha256(JSON.stringify(tenant)));
}

export function getPageTag(parentHash: string, tokens: readonly number[]): string {
  return toTag(computeSha256(parentHash, Int32Array.from(tokens)));
}

/** Returns the key of the child list that contains the range's first page. */
export function getChildListKey({ keyPrefix, parentHash }: PageRange): string {
  return `${keyPrefix}${toTag(parentHash)}-${CHILD_LIST_SUFFIX}`;
}

/** Returns the key that marks the range's first page as one in which a checkpoint ends. */
export function getMarkerKey({ keyPrefix, parentHash }: PageRange): string {
  return `${keyPrefix}${toTag(parentHash)}-${MARKER_SUFFIX}`;
}

/** Returns the prefix of every key of a model, or of one of its tenants. `tenant` is null for public prefixes. */
function getKeyPrefix(fingerprint: string, tenant?: string | null): string {
  const modelPrefix = `${toTag(computeSha256(JSON.stringify([FORMAT_VERSION, fingerprint])))}-`;
  return tenant === undefined ? modelPrefix : `${modelPrefix}${getTenantTag(tenant)}-`;
}

/** Returns the tags that link `key` to its parent page and to its children. */
export function parseKeyTags(key: string): { readonly parentTag: string; readonly pageTag: string } {
  const [, , parentTag = '', hash = ''] = key.split('-');
  return { parentTag, pageTag: toTag(hash) };
}

/** If `key` belongs to a checkpoint that ends inside a page, returns the number of its tokens in that page. */
export function parseSlotCount(key: string): number | undefined {
  return Number(key.split('-')[4]) || undefined;
}

/** A prefix's page keys. Hashes are chained, so each covers the model, the scope and all earlier tokens. */
export class PageKeys {
  private readonly pageSize: number;
  /** One key per page. The last page may be partial. */
  readonly pages: string[] = [];
  /** The prefix shared by all keys of this model and tenant. */
  readonly keyPrefix: string;
  private readonly chainHashes: string[];
  private readonly tokens: Int32Array;

  constructor(fingerprint: string, pageSize: number, { scope, tokens }: Prefix) {
    this.pageSize = pageSize;
    this.tokens = tokens;
    this.keyPrefix = getKeyPrefix(fingerprint, parseScope(scope).tenant ?? null);
    this.chainHashes = [computeSha256(JSON.stringify([FORMAT_VERSION, fingerprint, scope]))];
    for (let index = 0; index * pageSize < tokens.length; index++) {
      this.chainHashes.push(computeSha256(this.chainHashes[index]!, this.getPageTokens(index)));
      this.pages.push(this.buildKey(index, this.chainHashes[index + 1]!));
    }
  }

  getPageTokens(index: number): Int32Array {
    return this.tokens.subarray(index * this.pageSize, (index + 1) * this.pageSize);
  }

  /** Returns the key of a page that has the same parent as page `index` and contains `tokens`. */
  getSiblingKey(index: number, tokens: ArrayLike<number>): string {
    return this.buildKey(index, computeSha256(this.chainHashes[index]!, Int32Array.from(tokens)));
  }

  /** Returns the key of the child list that contains page `index` and its siblings. */
  getChildListKey(index: number): string {
    return this.buildKey(index, CHILD_LIST_SUFFIX);
  }

  /** Returns the key of the empty entry that shows that some checkpoint ends in page `index` or in a sibling. */
  getMarkerKey(index: number): string {
    return this.buildKey(index, MARKER_SUFFIX);
  }

  /** For a model with cache groups: the key of a `block` part that has the parent of page `index` and `tokens`. */
  getBlockKey(index: number, tokens: ArrayLike<number>): string {
    const key = this.getSiblingKey(index, tokens);
    return tokens.length < this.pageSize ? `${key}-${tokens.length}` : key;
  }

  /** Returns the key of `part` of the checkpoint at `position`. */
  getPartKey({ kind, index }: CheckpointPart, position: number): string {
    const { pageSize } = this;
    if (kind === 'full') return `${this.pages[index]}-full`;
    const blockIndex = kind === 'block' ? index : Math.floor((position - 1) / pageSize);
    const start = blockIndex * pageSize;
    const blockKey =
      position - start < pageSize
        ? this.getBlockKey(blockIndex, this.tokens.subarray(start, position))
        : this.pages[blockIndex]!;
    return kind === 'block' ? blockKey : `${blockKey}-state${index}`;
  }

  /** Returns the pages that contain the tokens after the first `retainedLength`. */
  getRange(retainedLength: number): PageRange {
    const firstIndex = Math.floor(retainedLength / this.pageSize);
    const { length } = this.getPageTokens(firstIndex);
    return {
      keyPrefix: this.keyPrefix,
      parentHash: this.chainHashes[firstIndex]!,
      pageTags: this.chainHashes.slice(firstIndex + 1).map(toTag),
      tailTokenCount: length < this.pageSize ? length : undefined,
      retainedTokenCount: retainedLength % this.pageSize || undefined,
    };
  }

  private buildKey(index: number, suffix: string): string {
    return `${this.keyPrefix}${toTag(this.chainHashes[index]!)}-${suffix}`;
  }
}
