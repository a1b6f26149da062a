import { countFullPages, countSequencePages, type PoolGeometry } from '../common/cache-groups.ts';
import { SetupError } from '../common/errors.ts';
import type { CacheLayout } from './cache-layout.ts';
import type { RunnerOptions } from './runner-options.ts';

export interface KvMemoryBudget {
  /** The pool's size if neither `kvTokens` nor `kvMemoryBytes` is set. */
  readonly defaultBytes: number;
  /** The maximum explicit size. */
  readonly limitBytes: number;
  /** The limit imposed by the maximum size of one tensor, if there is one. */
  readonly maxPageCount?: number;
  /** Appended to the error if `defaultBytes` is too small for one block. */
  readonly hint?: string;
}

export function formatGibibytes(bytes: number): string {
  return `${(Math.max(bytes, 0) / 2 ** 30).toFixed(2)} GiB`;
}

/** The KV of `tokenCount` tokens in every attention layer, and at least what one sequence of that length needs. */
export function countPagesForTokens(geometry: PoolGeometry, tokenCount: number): number {
  const pagesPerBlock = geometry.cacheGroups?.slidingWindow?.pagesPerBlock ?? 0;
  const kvPageCount = countFullPages(geometry, tokenCount) + Math.ceil(tokenCount / geometry.pageSize) * pagesPerBlock;
  return Math.max(kvPageCount, countSequencePages(geometry, tokenCount));
}

export function computePageCount(
  { kvTokens, kvMemoryBytes }: Pick<RunnerOptions, 'kvTokens' | 'kvMemoryBytes'>,
  layout: Pick<CacheLayout, 'pageSize' | 'cacheGroups' | 'pageBytes'>,
  {
    defaultBytes,
    limitBytes,
    maxPageCount = Infinity,
    hint = 'Use a smaller model or free some memory.',
  }: KvMemoryBudget,
): number {
  const { pageSize, pageBytes } = layout;
  const minBytes = countSequencePages(layout, pageSize) * pageBytes;
  if (kvTokens === undefined && kvMemoryBytes === undefined) {
    if (defaultBytes >= minBytes) return Math.min(Math.floor(defaultBytes / pageBytes), maxPageCount);
    throw new SetupError(`The weights leave no memory for the KV cache. ${hint}`);
  }
  const flag = kvTokens === undefined ? '--kv-memory' : '--kv-tokens';
  const pageCount =
    kvTokens === undefined ? Math.floor(kvMemoryBytes! / pageBytes) : countPagesForTokens(layout, kvTokens);
  if (pageCount * pageBytes < minBytes) {
    const minimum = `a sequence of ${pageSize} tokens takes ${minBytes} bytes of KV cache`;
    throw new SetupError(`${flag} is ${kvTokens ?? kvMemoryBytes}, and ${minimum}. Raise ${flag}.`);
  }
  const maxBytes = Math.min(limitBytes, maxPageCount * pageBytes);
  if (pageCount * pageBytes > maxBytes) {
    const sizes = `${formatGibibytes(pageCount * pageBytes)}, and the maximum is ${formatGibibytes(maxBytes)}`;
    throw new SetupError(`The KV cache would take ${sizes}. Lower ${flag}.`);
  }
  return pageCount;
}
