const MAX_DRAFT_LENGTH = 6;

/**
 * Replaces `createMatcherClient` and the grammar worker: `constraint.getAllowedTokens` maps the output so far to the allowed
 * next tokens, and `constraint.isReady` is polled for each row of a request until it returns true.
 */
export function createMatcherClient({ getAllowedTokens, isReady = () => true }, choice) {
  const outputTokens = [];
  let draftTokens = [];
  let readyRowCount = 0;
  const listAllowedTokens = (row) => getAllowedTokens([...outputTokens, ...draftTokens.slice(0, row)], choice);
  return {
    maxDraftLength: MAX_DRAFT_LENGTH,
    requestMasks(tokens, start, draftLength) {
      draftTokens = [...tokens.subarray(start, start + Math.min(draftLength, MAX_DRAFT_LENGTH))];
      const rejectedIndex = draftTokens.findIndex(
        (token, row) => token === 31 || !listAllowedTokens(row).includes(token),
      );
      if (rejectedIndex >= 0) draftTokens.length = rejectedIndex;
      readyRowCount = Math.min(1, readyRowCount);
    },
    wakeWorker() {},
    waitForMasks(timeoutMs) {
      while (readyRowCount <= draftTokens.length && isReady(timeoutMs, readyRowCount)) readyRowCount++;
      return readyRowCount > draftTokens.length;
    },
    hasFirstMask: () => readyRowCount > 0,
    getMasks: () =>
      Array.from({ length: Math.max(1, readyRowCount) }, (_, row) =>
        fillBitmask(new Uint32Array(8), listAllowedTokens(row)),
      ),
    acceptToken(token) {
      outputTokens.push(token);
      [draftTokens, readyRowCount] = [[], 0];
    },
    isTerminated: () => outputTokens.at(-1) === 31,
  };
}

export function fillBitmask(mask, allowedTokens) {
  mask.fill(0);
  for (const token of allowedTokens) mask[token >>> 5] |= 1 << (token & 31);
  return mask;
}
