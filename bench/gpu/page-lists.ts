import type { PageCopy } from '../../src/common/page-layout.ts';
import type { Runner } from '../../src/runner/runner.ts';
import { getPageListLayout } from '../support/drive-runner.ts';

export interface ForkOptions {
  /** The tokens that `source` has computed. Its recurrent state must be at this position. */
  readonly cachedTokens: number;
  /** The whole blocks below this position are shared with `source`, and the others are copied. */
  readonly sharedTokens?: number;
  /** The capacity of the new list. */
  readonly totalTokens: number;
}

/** Returns a page list that continues `source`, after copying the pages that it cannot share. */
export function forkPageList(
  runner: Runner,
  allocatePages: (tokenCount: number) => number[],
  source: readonly number[],
  { cachedTokens, sharedTokens = cachedTokens, totalTokens }: ForkOptions,
): number[] {
  const { statePageCount, countPages } = getPageListLayout(runner.limits);
  const sharedLength = sharedTokens - (sharedTokens % runner.limits.pageSize);
  const pages = allocatePages(totalTokens - sharedLength);
  pages.splice(statePageCount, 0, ...source.slice(statePageCount, countPages(sharedLength)));
  const pageCopies = source
    .slice(0, countPages(cachedTokens))
    .map((from, index): PageCopy => ({ from, to: pages[index]! }))
    .filter(({ from, to }) => from !== to);
  runner.copyPages(pageCopies);
  return pages;
}
