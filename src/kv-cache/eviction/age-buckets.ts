/** The last bucket starts at 37 hours. */
export const AGE_BUCKET_COUNT = 56;

/** Bucket 0 is the first millisecond, and later boundaries grow by √2. The last entry ends the last bucket. */
export const AGE_BUCKET_STARTS_MS = Float64Array.from({ length: AGE_BUCKET_COUNT + 1 }, (_, bucket) =>
  bucket === 0 ? 0 : 2 ** ((bucket - 1) / 2),
);

export function getAgeBucket(ageMs: number): number {
  if (ageMs < 1) return 0;
  if (ageMs >= AGE_BUCKET_STARTS_MS[AGE_BUCKET_COUNT - 1]!) return AGE_BUCKET_COUNT - 1;
  const bucket = 1 + 2 * (31 - Math.clz32(ageMs));
  return ageMs < AGE_BUCKET_STARTS_MS[bucket + 1]! ? bucket : bucket + 1;
}

export function getBucketWidthMs(bucket: number): number {
  return AGE_BUCKET_STARTS_MS[bucket + 1]! - AGE_BUCKET_STARTS_MS[bucket]!;
}

/** The fraction of `bucket` that precedes `ageMs`, clamped to [0, 1]. */
export function getBucketFraction(bucket: number, ageMs: number): number {
  return Math.min(1, Math.max(0, (ageMs - AGE_BUCKET_STARTS_MS[bucket]!) / getBucketWidthMs(bucket)));
}
