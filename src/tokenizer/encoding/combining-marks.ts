import type { Coroutine } from '../../common/threads/time-slices.ts';

const LONG_COMBINING_RUN = /(\p{M}{64,})/u;
const LOWEST_CLASS_MARK = '\u0334';
const HIGHEST_CLASS_MARK = '\u0345';
const MARKS_PER_STEP = 4096;

/** NFC sorts combining marks by insertion, which is quadratic, so long runs are sorted before normalization. */
export function* sortLongCombiningRuns(text: string): Coroutine<string> {
  const parts = text.split(LONG_COMBINING_RUN);
  for (let index = 1; index < parts.length; index += 2) parts[index] = yield* sortCombiningMarks(parts[index]!);
  return parts.join('');
}

/** A stable bucket sort by canonical combining class, between starters (class 0), which never move. */
function* sortCombiningMarks(run: string): Coroutine<string> {
  const decompositions = new Map<string, string[]>();
  let markCount = 0;
  for (const mark of run) {
    if (!decompositions.has(mark)) decompositions.set(mark, [...mark.normalize('NFD')]);
    if (++markCount % MARKS_PER_STEP === 0) yield;
  }
  const classRanks = rankCombiningClasses(new Set([...decompositions.values()].flat()));
  const ordered: string[] = [];
  const buckets: string[][] = [];
  const drainBuckets = () => buckets.splice(0).map((bucket) => bucket.join(''));
  for (const character of run) {
    for (const mark of decompositions.get(character)!) {
      const rank = classRanks.get(mark);
      if (rank === undefined) ordered.push(drainBuckets().join('') + mark);
      else if (buckets[rank]) buckets[rank].push(mark);
      else buckets[rank] = [mark];
    }
    if (++markCount % MARKS_PER_STEP === 0) yield;
  }
  return ordered.join('') + drainBuckets().join('');
}

/** JavaScript does not expose a mark's combining class, but normalizing two marks reveals which class is higher. */
function rankCombiningClasses(marks: Iterable<string>): Map<string, number> {
  const nonStarters = [...marks]
    .filter((mark) => isReorderedByNfd(mark, LOWEST_CLASS_MARK) || isReorderedByNfd(HIGHEST_CLASS_MARK, mark))
    .sort((left, right) => Number(isReorderedByNfd(left, right)) - Number(isReorderedByNfd(right, left)));
  let rank = 0;
  return new Map(
    nonStarters.map((mark, index) => [
      mark,
      index > 0 && isReorderedByNfd(mark, nonStarters[index - 1]!) ? ++rank : rank,
    ]),
  );
}

function isReorderedByNfd(first: string, second: string): boolean {
  return (first + second).normalize('NFD') !== first + second;
}
