import { type CacheGroups, getFirstWindowBlock } from '../../common/cache-groups.ts';
import type { MatchResult } from '../prefix-match.ts';
import type { RadixTree } from '../radix-tree.ts';
import { findLastCheckpoint, type ResumePoint, SEQUENCE_START, type StateBlock } from './checkpoint.ts';

/** The longest prefix of `match` at which every cache group can resume. Has no side effects. */
export function findResumePoint(tree: RadixTree, groups: CacheGroups, match: MatchResult | undefined): ResumePoint {
  if (!match) return SEQUENCE_START;
  const checkpoint = findLastCheckpoint(match.node, match.length) ?? SEQUENCE_START;
  if (groups.recurrent || checkpoint.position === match.length) return checkpoint;
  return findCachedWindow(tree, groups.slidingWindow!.windowSize, match, checkpoint.position) ?? checkpoint;
}

/** The last position in `match` after `minPosition` whose whole window is attached to the tree's pages. */
function findCachedWindow(
  tree: RadixTree,
  windowSize: number,
  match: MatchResult,
  minPosition: number,
): ResumePoint | undefined {
  const { pageSize } = tree;
  const baseIndex = getFirstWindowBlock(windowSize, pageSize, minPosition);
  const pages = tree.getFullPages(match, baseIndex);
  if (match.length % pageSize !== 0) pages.push(tree.getPartialPage(match));
  for (let position = match.length; position > minPosition;) {
    const firstIndex = getFirstWindowBlock(windowSize, pageSize, position);
    const windowBlocks: StateBlock[] = [];
    let index = Math.ceil(position / pageSize) - 1;
    for (; index >= firstIndex; index--) {
      const block = tree.checkpoints!.getWindowBlock(pages[index - baseIndex]!);
      if (!block) break;
      windowBlocks.push(block);
    }
    if (index < firstIndex) return { position, windowBlocks: windowBlocks.reverse(), state: undefined };
    position = index * pageSize;
  }
  return undefined;
}
