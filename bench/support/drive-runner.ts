// Drives a runner directly, without a scheduler, and compares logits.
import type { PoolGeometry } from '../../src/common/cache-groups.ts';
import type { ModelRunnerInput, Runner, ScheduledSequence } from '../../src/runner/runner.ts';

type Logits = ArrayLike<number>;

/**
 * A sequence's pages are one list: its recurrent state, and then for each block the full-attention page and the
 * sliding-window pages. Without cache groups, that is its page table.
 */
export function getPageListLayout({ pageSize, cacheGroups }: PoolGeometry) {
  const statePageCount = cacheGroups?.recurrent?.pagesPerState ?? 0;
  const fullPageCount = cacheGroups?.hasFullAttention === false ? 0 : 1;
  const blockPageCount = fullPageCount + (cacheGroups?.slidingWindow?.pagesPerBlock ?? 0);
  const countPages = (tokenCount: number) => statePageCount + Math.ceil(tokenCount / pageSize) * blockPageCount;
  return { statePageCount, fullPageCount, blockPageCount, countPages };
}

/** Allocates page lists in a shuffled order, so that no code can rely on a sequence's pages being contiguous. */
export function createPageAllocator(runner: Runner): (tokenCount: number) => number[] {
  const freePages = [...Array(runner.limits.pageCount).keys()].sort((a, b) => ((a * 37) % 101) - ((b * 37) % 101));
  const { countPages } = getPageListLayout(runner.limits);
  return (tokenCount) => freePages.splice(0, countPages(tokenCount));
}

/** The page tables of a step that runs `tokens` from `position`, and updates the recurrent state in place. */
export function scheduleSequence(
  geometry: PoolGeometry,
  pageList: readonly number[],
  tokens: Int32Array,
  position: number,
  logitsRowCount = tokens.length,
): ScheduledSequence {
  const { pageSize, cacheGroups } = geometry;
  const { statePageCount, fullPageCount, blockPageCount } = getPageListLayout(geometry);
  const endPosition = position + tokens.length;
  const statePages = pageList.slice(0, statePageCount);
  const blocks = Array.from({ length: Math.ceil(endPosition / pageSize) }, (_, index) =>
    pageList.slice(statePageCount + index * blockPageCount, statePageCount + (index + 1) * blockPageCount),
  );
  const windowStart = Math.max(0, position + 1 - (cacheGroups?.slidingWindow?.windowSize ?? Infinity));
  const firstBlockIndex = Math.floor(windowStart / pageSize);
  return {
    tokens,
    position,
    pages: blocks.map((pages) => pages[0]!),
    window: cacheGroups?.slidingWindow && {
      firstBlockIndex,
      blocks: blocks.slice(firstBlockIndex).map((pages) => ({ pages: pages.slice(fullPageCount) })),
    },
    recurrent: cacheGroups?.recurrent && {
      initialPages: position > 0 ? statePages : undefined,
      outputs: [{ position: endPosition, pages: statePages }],
    },
    logitsRowCount,
    temperature: 1,
  };
}

/** Runs one step to completion without sampling. `runner.readLogits` then returns its rows. */
export function runStep(runner: Runner, input: ModelRunnerInput): void {
  runner.submit(input);
  runner.sample([]);
  runner.collect();
}

/** Runs `tokens` from position `from` in chunks, and returns the logits at each position. */
export function computeLogits(
  runner: Runner,
  tokens: Int32Array,
  pageList: readonly number[],
  { from = 0, chunkTokens = runner.limits.maxLogitsRows } = {},
): Float32Array[] {
  const logits: Float32Array[] = [];
  for (let position = from; position < tokens.length; position += chunkTokens) {
    const chunk = tokens.subarray(position, position + chunkTokens);
    const sequence = scheduleSequence(runner.limits, pageList, chunk, position);
    runStep(runner, { pageCopies: [], sequences: [sequence] });
    for (let row = 0; row < chunk.length; row++) logits[position + row] = runner.readLogits(row).slice();
  }
  return logits;
}

// The functions below use indexed loops: over a real vocabulary, `reduce` and `from` are several times slower.

export function computeMaxAbsDifference(a: Logits, b: Logits): number {
  let max = 0;
  for (let i = 0; i < a.length; i++) max = Math.max(max, Math.abs(a[i]! - b[i]!));
  return max;
}

export function argmax(logits: Logits): number {
  let best = 0;
  for (let i = 1; i < logits.length; i++) if (logits[i]! > logits[best]!) best = i;
  return best;
}

function computeLogSumExp(logits: Logits): number {
  const best = logits[argmax(logits)]!;
  let sum = 0;
  for (let i = 0; i < logits.length; i++) sum += Math.exp(logits[i]! - best);
  return best + Math.log(sum);
}

export function logSoftmax(logits: Logits): Float64Array {
  const logSumExp = computeLogSumExp(logits);
  return new Float64Array(logits).map((logit) => logit - logSumExp);
}

/** The mean over rows of KL(reference || other), in nats. */
export function computeMeanKl(referenceRows: readonly Logits[], otherRows: readonly Logits[]): number {
  const divergences = referenceRows.map((reference, index) => {
    const other = otherRows[index]!;
    const [referenceLse, otherLse] = [computeLogSumExp(reference), computeLogSumExp(other)];
    let sum = 0;
    for (let i = 0; i < reference.length; i++) {
      const logprob = reference[i]! - referenceLse;
      sum += Math.exp(logprob) * (logprob - (other[i]! - otherLse));
    }
    return sum;
  });
  return divergences.reduce((a, b) => a + b) / divergences.length;
}
