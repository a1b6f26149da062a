import { SEGMENT_KINDS, type Segment } from './access-record.ts';
import { AGE_BUCKET_COUNT } from './age-buckets.ts';

/** A numeric feature is piecewise linear, with a knot at every third unit, plus a linear term. */
const KNOT_COUNT = 12;
const KNOT_SPACING = 3;
const LINEAR_SCALE = 0.4;
/** The effect of a category is piecewise linear in the age, with a knot at every fourth bucket. */
const AGE_KNOT_SPACING = 4;
const AGE_KNOT_COUNT = AGE_BUCKET_COUNT / AGE_KNOT_SPACING + 1;
/** The age is compared with the session's earlier gaps, up to this many buckets away. */
const MAX_GAP_OFFSET = 8;
const MAX_FEATURE_COUNT = 32;

const LINEAR_VARIANCE = 0.05;
const KNOT_VARIANCE = 0.3;
const CATEGORY_VARIANCE = 0.5;
const AGE_KNOT_VARIANCE = 0.2;
const GAP_VARIANCE = 0.03;

/** The prior variance of each weight. */
export const PRIOR_VARIANCES: number[] = [];

/** Returns the index of the first new weight. */
function allocateWeights(count: number, priorVariance: number): number {
  return PRIOR_VARIANCES.push(...Array<number>(count).fill(priorVariance)) - count;
}

/** `center` is a typical value, at which the linear term is 0. */
function defineNumericFeature(center: number) {
  return {
    center,
    linearIndex: allocateWeights(1, LINEAR_VARIANCE),
    knotIndex: allocateWeights(KNOT_COUNT, KNOT_VARIANCE),
  };
}

function defineCategory() {
  return {
    index: allocateWeights(1, CATEGORY_VARIANCE),
    ageKnotIndex: allocateWeights(AGE_KNOT_COUNT, AGE_KNOT_VARIANCE),
  };
}

type NumericFeature = ReturnType<typeof defineNumericFeature>;
type Category = ReturnType<typeof defineCategory>;

const KINDS = Object.values(SEGMENT_KINDS).map(defineCategory);
const END_REASONS: Partial<Record<string, Category>> = { toolCall: defineCategory(), cancelled: defineCategory() };
const ACCESS_COUNT = defineNumericFeature(4);
const FIRST_PROMPT_LENGTH = defineNumericFeature(9);
const FIRST_OUTPUT_LENGTH = defineNumericFeature(7);
const PROMPT_LENGTH = defineNumericFeature(9);
const NEW_LENGTH = defineNumericFeature(5);
const OUTPUT_LENGTH = defineNumericFeature(7);
const MEAN_OUTPUT_LENGTH = defineNumericFeature(7);
const GAP_INDEX = allocateWeights(2 * MAX_GAP_OFFSET + 1, GAP_VARIANCE) + MAX_GAP_OFFSET;
const MEAN_GAP_INDEX = allocateWeights(2 * MAX_GAP_OFFSET + 1, GAP_VARIANCE) + MAX_GAP_OFFSET;

/** Until the traffic shows otherwise, reuse predicts more reuse, and a long addition predicts less. */
const PRIOR_COUNT_WEIGHT = 0.5;
const PRIOR_NEW_WEIGHT = -0.6;
export const PRIOR_MEANS = new Float64Array(PRIOR_VARIANCES.length);
PRIOR_MEANS[ACCESS_COUNT.linearIndex] = PRIOR_COUNT_WEIGHT;
PRIOR_MEANS[NEW_LENGTH.linearIndex] = PRIOR_NEW_WEIGHT;

/** The sparse features of a segment at one age. It is reused, so that encoding allocates nothing. */
export class FeatureVector {
  readonly indices = new Int32Array(MAX_FEATURE_COUNT);
  readonly values = new Float64Array(MAX_FEATURE_COUNT);
  length = 0;
  /** The features before this index do not depend on the age. */
  staticLength = 0;
  private endReason: Category | undefined;

  setSegment({ record, kind, accessCount }: Segment): void {
    this.length = 0;
    this.add(KINDS[kind]!.index, 1);
    // The request that last used a shared prefix says nothing about the next one.
    this.endReason = kind === SEGMENT_KINDS.sharedPrefix ? undefined : END_REASONS[record.endReason];
    if (this.endReason) this.add(this.endReason.index, 1);
    if (kind === SEGMENT_KINDS.firstPrompt) {
      this.addNumeric(FIRST_PROMPT_LENGTH, record.logPromptLength);
      this.addNumeric(FIRST_OUTPUT_LENGTH, record.logOutputLength);
    } else {
      this.addNumeric(ACCESS_COUNT, 2 * Math.log2(1 + accessCount));
      if (kind !== SEGMENT_KINDS.sharedPrefix) {
        this.addNumeric(PROMPT_LENGTH, record.logPromptLength);
        this.addNumeric(NEW_LENGTH, record.logNewLength);
        this.addNumeric(OUTPUT_LENGTH, record.logOutputLength);
        this.addNumeric(MEAN_OUTPUT_LENGTH, record.logMeanOutputLength);
      }
    }
    this.staticLength = this.length;
  }

  /** `segment` must be that of the last `setSegment`. */
  setAgeBucket({ kind, gapBucket, meanGapBucket }: Segment, bucket: number): void {
    this.length = this.staticLength;
    this.addInterpolated(KINDS[kind]!.ageKnotIndex, bucket / AGE_KNOT_SPACING);
    if (this.endReason) this.addInterpolated(this.endReason.ageKnotIndex, bucket / AGE_KNOT_SPACING);
    if (gapBucket < 0) return;
    this.add(GAP_INDEX + clampGapOffset(bucket - gapBucket), 1);
    this.add(MEAN_GAP_INDEX + clampGapOffset(Math.round(bucket - meanGapBucket)), 1);
  }

  /** The dot product of `weights` and the features from `start` on. */
  computeDotProduct(weights: Float64Array, start: number): number {
    let sum = 0;
    for (let index = start; index < this.length; index++) sum += weights[this.indices[index]!]! * this.values[index]!;
    return sum;
  }

  private addNumeric({ center, linearIndex, knotIndex }: NumericFeature, unclampedValue: number): void {
    const value = Math.min(unclampedValue, (KNOT_COUNT - 2) * KNOT_SPACING);
    this.add(linearIndex, LINEAR_SCALE * (value - center));
    this.addInterpolated(knotIndex, value / KNOT_SPACING);
  }

  private addInterpolated(firstIndex: number, position: number): void {
    const knot = Math.floor(position);
    this.add(firstIndex + knot, 1 - (position - knot));
    this.add(firstIndex + knot + 1, position - knot);
  }

  private add(index: number, value: number): void {
    this.indices[this.length] = index;
    this.values[this.length++] = value;
  }
}

function clampGapOffset(offset: number): number {
  return Math.max(-MAX_GAP_OFFSET, Math.min(MAX_GAP_OFFSET, offset));
}
