import { getFirstWindowBlock } from '../../common/cache-groups.ts';
import { getPageBytes, type PageLayout } from '../../common/page-layout.ts';

/** One tier entry of a checkpoint. */
export interface CheckpointPart {
  /**
   * - `block`: all attention layers of block `index`.
   * - `full`: the full-attention layers of block `index`, which precedes the sliding window.
   * - `state`: page `index` of the recurrent state.
   */
  readonly kind: 'block' | 'full' | 'state';
  readonly index: number;
}

/** The parts that a sequence with `startPosition` computed tokens needs in order to resume at `position`. */
export function listCheckpointParts(layout: PageLayout, position: number, startPosition = 0): CheckpointPart[] {
  const { pageSize, groups } = layout;
  const firstWindowIndex = groups?.windowSize ? getFirstWindowBlock(groups.windowSize, pageSize, position) : 0;
  const parts: CheckpointPart[] = [];
  for (let index = Math.floor(startPosition / pageSize); index * pageSize < position; index++) {
    parts.push({ kind: index < firstWindowIndex ? 'full' : 'block', index });
  }
  for (const index of groups?.statePageBytes?.keys() ?? []) parts.push({ kind: 'state', index });
  return parts;
}

/** The size of `part` in staging memory. A partial block is smaller in a tier. */
export function getPartBytes(layout: PageLayout, { kind, index }: CheckpointPart): number {
  if (kind === 'block') return getPageBytes(layout);
  return kind === 'full' ? layout.groups!.fullPageBytes : layout.groups!.statePageBytes![index]!;
}

/** The number of leading blocks from which the checkpoint at `position` needs only whole full-attention pages. */
export function countFullOnlyBlocks({ pageSize, groups }: PageLayout, position: number): number {
  return getFirstWindowBlock(groups?.windowSize ?? 1, pageSize, position);
}
