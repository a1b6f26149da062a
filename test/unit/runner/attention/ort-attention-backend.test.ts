import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { OrtAttentionBackend } from '../../../../src/runner/attention/ort-attention-backend.ts';
import { splitLongSequences } from '../../../../src/runner/attention/split-sequences.ts';
import { findBucket } from '../../../../src/runner/gpu/cuda-graph-buckets.ts';

const LIMITS = { maxModelLength: 40_000, pageSize: 128, pageCount: 1000, maxBatchTokens: 8192, maxLogitsRows: 256 };
const backend = new OrtAttentionBackend({}, { pageSize: LIMITS.pageSize, hasFlashAttention: true });
const createSequence = (tokenCount, position, logitsRowCount = 1) => {
  const tokens = Int32Array.from({ length: tokenCount }, (_, index) => position + index);
  return { tokens, position, pages: [position], logitsRowCount, temperature: 1 };
};

test('every decode step has a bucket whose bounds contain it', async () => {
  const boundaryLengths = fc.constantFrom(1, 512, 513, 1024, 1025, 2048, 2049, 32_768, 32_769, 40_000);
  const counts = fc.integer({ min: 1, max: 256 });
  const check = (count, maxBatchSequences, maxKvLength) => {
    const buckets = backend.getCudaGraphBuckets({ ...LIMITS, maxBatchSequences: Math.max(count, maxBatchSequences) });
    const bucket = findBucket(buckets, [
      ...Array(count - 1).fill(createSequence(1, 0)),
      createSequence(1, maxKvLength - 1),
    ]);
    expect(bucket.tokenCount).toBeGreaterThanOrEqual(count);
    expect(bucket.tokenCount).toBeLessThanOrEqual(Math.min(2 * count, Math.max(count, maxBatchSequences)));
    expect(bucket.minKvLength).toBeLessThanOrEqual(maxKvLength);
    expect(bucket.maxKvLength).toBeGreaterThanOrEqual(maxKvLength);
    expect(bucket.pageTableWidth * LIMITS.pageSize).toBeGreaterThanOrEqual(bucket.maxKvLength);
    expect(bucket.pageTableWidth).toBeLessThanOrEqual(Math.ceil(LIMITS.maxModelLength / LIMITS.pageSize));
    expect(bucket.minKvLength > 512).toBe(maxKvLength > 512);
  };
  await fc.assert(fc.property(counts, counts, fc.oneof(boundaryLengths, fc.integer({ min: 1, max: 40_000 })), check), {
    seed: 1,
  });
});

test('a multi-token query has no bucket, and a decode without logits has one', () => {
  const buckets = backend.getCudaGraphBuckets({ ...LIMITS, maxBatchSequences: 256 });
  expect(findBucket(buckets, [createSequence(1, 5), createSequence(2, 5)])).toBeUndefined();
  expect(findBucket(buckets, [createSequence(1, 5), createSequence(1, 5, 0)]).tokenCount).toBe(2);
});

test('splitting keeps each token, its position, its pages and whether it needs logits', async () => {
  const listRows = (sequences) =>
    sequences.flatMap(({ tokens, position, pages, logitsRowCount }) =>
      Array.from(tokens, (token, i) => `${token} ${position + i} ${pages} ${i >= tokens.length - logitsRowCount}`),
    );
  const sequence = fc
    .tuple(fc.integer({ min: 1, max: 400 }), fc.nat(1000), fc.nat(200))
    .map(([length, position, rowCount]) => createSequence(length, position, Math.min(rowCount, length)));
  const check = (sequences, extraCount) => {
    const chunks = splitLongSequences(sequences, sequences.length + extraCount);
    expect(chunks.length).toBeLessThanOrEqual(sequences.length + extraCount);
    expect(listRows(chunks)).toEqual(listRows(sequences));
  };
  await fc.assert(fc.property(fc.array(sequence, { minLength: 1, maxLength: 5 }), fc.nat(20), check), { seed: 1 });
});

test('a long prefill in a decode batch is split into the smallest chunks that the sequence limit allows', () => {
  const chunks = splitLongSequences([...Array(200).fill(createSequence(1, 9)), createSequence(4096, 0)], 256);
  expect(chunks.slice(200).map(({ tokens }) => tokens.length)).toEqual(Array(32).fill(128));
});
