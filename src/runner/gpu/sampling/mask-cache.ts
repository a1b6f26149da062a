import { copySharedWords } from '../../../common/copy-shared.ts';
import type { SamplingRequest } from '../../runner.ts';

/** The cache's capacity, in full batches. */
const BATCH_CAPACITY = 8;

/**
 * Keeps grammar masks on the device by id, because a response passes through the same few masks again and again. Slots
 * are filled in order, so a batch's new masks are one upload. Once a batch might not fit, the cache starts empty again.
 */
export class MaskCache {
  /** The size of the device memory, which offsets index. */
  readonly deviceWordCount: number;
  private readonly maskWordCount: number;
  private readonly staging: Int32Array;
  private readonly offsetsById = new Map<number, number>();
  private batchOffset = 0;
  private stagedWordCount = 0;

  constructor(vocabularySize: number, maxJobCount: number, allocate: (bytes: number) => ArrayBuffer) {
    this.maskWordCount = Math.ceil(vocabularySize / 32);
    this.staging = new Int32Array(allocate(4 * maxJobCount * this.maskWordCount));
    this.deviceWordCount = BATCH_CAPACITY * this.staging.length;
  }

  /** The previous batch must be complete. */
  startBatch(): void {
    this.batchOffset += this.stagedWordCount;
    this.stagedWordCount = 0;
    if (this.batchOffset + this.staging.length > this.deviceWordCount) this.clear();
  }

  /** Returns the device offset of the mask of sample `index`, which is valid after the batch's upload. */
  acquireMask({ masks, maskIds }: SamplingRequest, index: number): number {
    const id = maskIds?.[index] ?? Number.NaN;
    const cachedOffset = this.offsetsById.get(id);
    if (cachedOffset !== undefined) return cachedOffset;
    const offset = this.batchOffset + this.stagedWordCount;
    copySharedWords(masks![index]!, this.staging, this.stagedWordCount);
    this.stagedWordCount += this.maskWordCount;
    if (maskIds?.[index] === id) this.offsetsById.set(id, offset);
    return offset;
  }

  /** The batch's new masks, and their device offset. */
  getUpload(): { offset: number; words: Int32Array } {
    return { offset: this.batchOffset, words: this.staging.subarray(0, this.stagedWordCount) };
  }

  clear(): void {
    this.offsetsById.clear();
    this.batchOffset = this.stagedWordCount = 0;
  }
}
