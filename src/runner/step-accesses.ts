import type { ModelRunnerInput } from './runner.ts';

/** The pages that one operation accesses, in lists that may overlap. */
export interface PageAccesses {
  readonly reads: readonly (readonly number[])[];
  readonly writes: readonly (readonly number[])[];
}

/** A superset of the pages that a step accesses. Its padding sequences may write `scratchPages`. */
export function listStepAccesses(
  { pageCopies, sequences }: ModelRunnerInput,
  pageSize: number,
  scratchPages: readonly number[],
): PageAccesses {
  const reads: (readonly number[])[] = [pageCopies.map(({ from }) => from)];
  const writes: (readonly number[])[] = [pageCopies.map(({ to }) => to), scratchPages];
  for (const { tokens, position, pages, window, recurrent } of sequences) {
    const firstWrittenBlock = Math.floor(position / pageSize);
    reads.push(pages);
    writes.push(pages.slice(firstWrittenBlock, Math.ceil((position + tokens.length) / pageSize)));
    for (const [offset, block] of window?.blocks.entries() ?? []) {
      (window!.firstBlockIndex + offset < firstWrittenBlock ? reads : writes).push(block.pages);
    }
    if (recurrent?.initialPages) reads.push(recurrent.initialPages);
    for (const output of recurrent?.outputs ?? []) writes.push(output.pages);
  }
  return { reads, writes };
}
