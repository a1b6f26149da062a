import { SEGMENT_KINDS, type Segment } from './access-record.ts';
import { AGE_BUCKET_COUNT, getAgeBucket, getBucketFraction, getBucketWidthMs } from './age-buckets.ts';
import { FeatureVector, PRIOR_MEANS, PRIOR_VARIANCES } from './feature-vector.ts';
import { getRisk, getSurvivalFraction } from './hazard-math.ts';

/** Pseudo-counts of each bucket. Equal hazards in buckets of growing width order segments by age, as LRU does. */
const PRIOR_REUSES = 0.1;
const PRIOR_EXPOSURE = 6;
/** The exposure that halves `PRIOR_REUSES`. In the short first buckets, a lasting prior would protect every prompt of a burst. */
const PRIOR_FADE_EXPOSURE = 100;
/** The weight of the two adjacent buckets' counts in a bucket's baseline. */
const SMOOTHING_WEIGHT = 0.35;
/** Each reuse decays its bucket's counts by this fraction. */
const DECAY_PER_REUSE = 0.002;
/** Survival at a lower baseline is expected for any features, so it does not update the weights. */
const MIN_INFORMATIVE_HAZARD = 0.0002;
/** Each reuse moves its weights this fraction back to their prior, so that they never stop adapting. */
const DRIFT_PER_REUSE = 0.00005;
/** An immediate reuse still counts as this fraction of a bucket, which bounds the hazard. */
const MIN_EXPOSURE = 0.05;
/** Shared prefixes, first prompts and sessions have one baseline each. */
export const BASELINE_COUNT = 3;
/** Each baseline has an unused entry at both ends, for the smoothing. */
const BASELINE_LENGTH = AGE_BUCKET_COUNT + 2;

/**
 * Predicts when a segment is reused, with a proportional-hazards model. The hazard, in reuses per age bucket, is that
 * bucket's baseline times exp(weights · features). Each weight is a Gaussian that every observation updates, so the
 * model needs no learning rate. It stores no prompt data.
 */
export class ReuseModel {
  private readonly weights = Float64Array.from(PRIOR_MEANS);
  private readonly variances = Float64Array.from(PRIOR_VARIANCES);
  /** A baseline is `reuseCounts / exposures`. */
  private readonly reuseCounts = new Float64Array(BASELINE_COUNT * BASELINE_LENGTH);
  private readonly exposures = new Float64Array(BASELINE_COUNT * BASELINE_LENGTH);
  private readonly features = new FeatureVector();
  /** Well beyond it, the baselines are their constant prior. */
  private maxObservedBucket = 0;

  /** Returns false, with no side effects, unless the baseline is so low that the features are irrelevant. */
  tryRecordExpectedSurvival(group: number, bucket: number, exposure: number): boolean {
    const index = getBaselineIndex(group, bucket);
    if (this.getBaseline(index) >= MIN_INFORMATIVE_HAZARD) return false;
    this.exposures[index] = Math.max(0, this.exposures[index]! + exposure);
    return true;
  }

  /** The idle blocks of `segment` were not reused in `bucket`. */
  recordSurvival(segment: Segment, bucket: number): void {
    this.update(segment, bucket, 0, segment.idleBlockCount * segment.blockWeight);
  }

  /**
   * Reuse is reported when the request ends, but `ageMs` is the age at its start. The survival that was recorded in
   * between, up to `reportedBucketCount` buckets, is subtracted.
   */
  recordReuse(segment: Segment, blockCount: number, ageMs: number, reportedBucketCount: number): void {
    const weight = blockCount * segment.blockWeight;
    const reuseBucket = getAgeBucket(ageMs);
    for (let bucket = reportedBucketCount; bucket < reuseBucket; bucket++) this.update(segment, bucket, 0, weight);
    for (let bucket = reuseBucket; bucket < reportedBucketCount; bucket++) this.update(segment, bucket, 0, -weight);
    const exposure = Math.max(MIN_EXPOSURE, getBucketFraction(reuseBucket, ageMs));
    this.update(segment, reuseBucket, weight, weight * exposure);
  }

  /**
   * The hit density at both ends of `firstBucket`, in hits per token and millisecond in the pool. It is the Gittins
   * index: the maximum of hits over residency across eviction ages.
   */
  computeDensities(segment: Segment, firstBucket: number): { startDensity: number; endDensity: number } {
    const { features, weights } = this;
    features.setSegment(segment);
    const staticLogRisk = features.computeDotProduct(weights, 0);
    let startDensity = 0;
    let endDensity = 0;
    let firstSurvival = 1;
    let firstResidencyMs = 0;
    // These two count from the end of `firstBucket`.
    let survival = 1;
    let residencyMs = 0;
    // Once even a certain hit cannot raise the density, later buckets are irrelevant.
    for (let bucket = firstBucket; bucket <= AGE_BUCKET_COUNT && endDensity * residencyMs < 1; bucket++) {
      const modelBucket = Math.min(bucket, AGE_BUCKET_COUNT - 1);
      features.setAgeBucket(segment, modelBucket);
      const logRisk = staticLogRisk + features.computeDotProduct(weights, features.staticLength);
      const hazard = getRisk(logRisk) * this.getBaseline(getBaselineIndex(getBaselineGroup(segment), modelBucket));
      const survivalFraction = getSurvivalFraction(hazard);
      const reuseProbability = hazard * survivalFraction;
      const widthMs = getBucketWidthMs(modelBucket);
      const bucketResidencyMs = widthMs * survivalFraction;
      if (bucket === firstBucket) {
        firstSurvival = 1 - reuseProbability;
        firstResidencyMs = bucketResidencyMs;
      } else {
        residencyMs += survival * bucketResidencyMs;
        survival *= 1 - reuseProbability;
        if (1 - survival > endDensity * residencyMs) endDensity = (1 - survival) / residencyMs;
      }
      const density = (1 - firstSurvival * survival) / (firstResidencyMs + firstSurvival * residencyMs);
      startDensity = Math.max(startDensity, density);
      if (bucket > this.maxObservedBucket + 2 && hazard / widthMs < endDensity) break;
    }
    return { startDensity, endDensity };
  }

  /** One Newton step on the Poisson likelihood of `reuseCount` in `exposure` buckets, with a diagonal covariance. */
  private update(segment: Segment, bucket: number, reuseCount: number, exposure: number): void {
    if (reuseCount === 0 && this.tryRecordExpectedSurvival(getBaselineGroup(segment), bucket, exposure)) return;
    this.maxObservedBucket = Math.max(this.maxObservedBucket, bucket);
    const { features, weights, variances, reuseCounts, exposures } = this;
    const baselineIndex = getBaselineIndex(getBaselineGroup(segment), bucket);
    const baseline = this.getBaseline(baselineIndex);
    features.setSegment(segment);
    features.setAgeBucket(segment, bucket);
    const { indices, values, length } = features;
    const riskExposure = getRisk(features.computeDotProduct(weights, 0)) * exposure;
    // The first term is the baseline's own uncertainty.
    let logRiskVariance = 1 / (getPriorReuseCount(exposures[baselineIndex]!) + reuseCounts[baselineIndex]!);
    const decayFactor = 1 / (1 + DECAY_PER_REUSE * reuseCount);
    reuseCounts[baselineIndex] = reuseCounts[baselineIndex]! * decayFactor + reuseCount;
    exposures[baselineIndex] = Math.max(0, exposures[baselineIndex]! * decayFactor + riskExposure);

    for (let index = 0; index < length; index++) logRiskVariance += variances[indices[index]!]! * values[index]! ** 2;
    const expectedCount = baseline * riskExposure;
    // The step moves the expected count toward `reuseCount`, so their mean is its curvature.
    const curvature = (Math.abs(expectedCount) + reuseCount) / 2;
    const gain = 1 / (1 + curvature * logRiskVariance);
    const drift = DRIFT_PER_REUSE * reuseCount;
    for (let index = 0; index < length; index++) {
      const weightIndex = indices[index]!;
      const covariance = variances[weightIndex]! * values[index]!;
      weights[weightIndex]! +=
        covariance * gain * (reuseCount - expectedCount) + drift * (PRIOR_MEANS[weightIndex]! - weights[weightIndex]!);
      variances[weightIndex]! +=
        2 * drift * (PRIOR_VARIANCES[weightIndex]! - variances[weightIndex]!) - covariance ** 2 * gain * curvature;
    }
  }

  private getBaseline(index: number): number {
    const exposure = getSmoothedCount(this.exposures, index);
    return (getPriorReuseCount(exposure) + getSmoothedCount(this.reuseCounts, index)) / (PRIOR_EXPOSURE + exposure);
  }
}

function getPriorReuseCount(exposure: number): number {
  return (PRIOR_REUSES * PRIOR_FADE_EXPOSURE) / (PRIOR_FADE_EXPOSURE + exposure);
}

function getSmoothedCount(counts: Float64Array, index: number): number {
  return counts[index]! + SMOOTHING_WEIGHT * (counts[index - 1]! + counts[index + 1]!);
}

export function getBaselineGroup({ kind }: Segment): number {
  return kind === SEGMENT_KINDS.sharedPrefix ? 0 : kind === SEGMENT_KINDS.firstPrompt ? 1 : 2;
}

function getBaselineIndex(group: number, bucket: number): number {
  return group * BASELINE_LENGTH + 1 + bucket;
}
