import type { PageCopy } from '../../common/page-layout.ts';
import type { CopySource } from './page-packer.ts';

/**
 * Allocates a page, and queues the copies of `sources` to its first `slotCount` slots. `allocatePage` may evict or move
 * `sources`, or a full pool could not serve its own hits. If it reuses their slots, they go through `scratchPage`.
 */
export function gatherSlots(
  pageCopies: PageCopy[],
  scratchPage: number,
  sources: readonly CopySource[],
  slotCount: number,
  allocatePage: () => number,
): number {
  const firstIndex = pageCopies.length;
  const to = allocatePage();
  const evacuations = pageCopies.slice(firstIndex);
  const isInPlace = ({ from, slots }: CopySource) => from === to && slots?.from === slots?.to;
  const isOverwritten = (source: CopySource) =>
    (source.from === to && !isInPlace(source)) || evacuations.some((copy) => overwrites(copy, source, slotCount));
  if (sources.some(isOverwritten)) {
    pageCopies.splice(firstIndex, 0, ...sources.map((source) => ({ ...source, to: scratchPage })));
    pageCopies.push({ from: scratchPage, to, slots: { from: 0, to: 0, count: slotCount } });
  } else {
    for (const source of sources) if (!isInPlace(source)) pageCopies.push({ ...source, to });
  }
  return to;
}

/** Of a whole page as `source`, only the first `slotCount` slots matter. */
function overwrites({ to, slots }: PageCopy, source: CopySource, slotCount: number): boolean {
  const { from = 0, count = slotCount } = source.slots ?? {};
  return to === source.from && slots!.to < from + count && from < slots!.to + slots!.count;
}
