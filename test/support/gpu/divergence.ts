// Compares next-token distributions by the top logprobs that the API returns. A row maps token text to logprob.

/** The API's maximum. */
export const TOP_LOGPROB_COUNT = 20;

/** `unlistedLimit` bounds the logprob of every token that the row omits. A null, sent for NaN, becomes NaN again. */
function parseRow(row) {
  const logprobs = new Map(Object.entries(row).map(([token, logprob]) => [token, logprob ?? Number.NaN]));
  const topLogprobs = [...logprobs.values()].sort((a, b) => b - a).slice(0, TOP_LOGPROB_COUNT);
  return { logprobs, unlistedLimit: topLogprobs.at(-1) };
}

/** [expected, actual] logprobs of each listed token. A row that omits one gets the closest value that it could have. */
function pairLogprobs(expectedRow, actualRow) {
  const [expected, actual] = [expectedRow, actualRow].map(parseRow);
  const getLogprob = (row, other, token) =>
    row.logprobs.get(token) ?? Math.min(other.logprobs.get(token), row.unlistedLimit);
  const tokens = new Set([...expected.logprobs.keys(), ...actual.logprobs.keys()]);
  return Array.from(tokens, (token) => [getLogprob(expected, actual, token), getLogprob(actual, expected, token)]);
}

/**
 * A lower bound on KL(expected || actual), in nats. Over the vocabulary, the terms p log(p / q) - p + q are never
 * negative and sum to the KL. This sums those of the listed tokens.
 */
export function computeTopKl(expectedRow, actualRow) {
  const addTerm = (sum, [logP, logQ]) => sum + Math.exp(logP) * (logP - logQ - 1) + Math.exp(logQ);
  return pairLogprobs(expectedRow, actualRow).reduce(addTerm, 0);
}

export function computeMaxDifference(expectedRow, actualRow) {
  return Math.max(...pairLogprobs(expectedRow, actualRow).map(([expected, actual]) => Math.abs(expected - actual)));
}

/** Pairs the rows of two generations for as long as their contexts agree: up to and including the first other token. */
export function pairGeneratedRows(expected, actual) {
  const mismatchIndex = expected.tokens.findIndex((token, index) => token !== actual.tokens[index]);
  const rows = mismatchIndex < 0 ? expected.rows : expected.rows.slice(0, mismatchIndex + 1);
  return rows.map((row, index) => [row, actual.rows[index]]);
}
