/** Random `CacheGroups` for the fake runner. */
export function createRandomGroups(random) {
  const slidingWindow = { windowSize: random.pick([4, 5, 9, 17]), pagesPerBlock: random.pick([1, 2, 3]) };
  const recurrent = { pagesPerState: random.pick([1, 2, 3]) };
  return random.pick([
    { hasFullAttention: true, recurrent },
    { hasFullAttention: true, recurrent },
    { hasFullAttention: true, slidingWindow },
    { hasFullAttention: false, slidingWindow },
    { hasFullAttention: true, slidingWindow, recurrent },
  ]);
}
