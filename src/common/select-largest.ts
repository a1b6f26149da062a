/**
 * The indices of the `maxCount` largest positive `scores`, in descending order of score, and for equal scores in
 * ascending order of index. It takes O(n log maxCount) time.
 */
export function selectLargest(scores: ArrayLike<number>, maxCount: number): number[] {
  if (maxCount <= 0) return [];
  let candidates: number[] = [];
  let minScore = 0;
  const rankCandidates = () => candidates.sort((first, second) => scores[second]! - scores[first]!).slice(0, maxCount);
  for (let index = 0; index < scores.length; index++) {
    if (scores[index]! <= minScore || candidates.push(index) < 2 * maxCount) continue;
    candidates = rankCandidates();
    minScore = scores[candidates.at(-1)!]!;
  }
  return rankCandidates();
}
