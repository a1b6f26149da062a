export interface BucketItem {
  /** Belongs to the `SizeBuckets` that contains the item. */
  bucketIndex: number;
}

/** A set of items with sizes from 0 to `maxSize`. No operation depends on the number of items. */
export class SizeBuckets<Item extends BucketItem> {
  private readonly buckets: Item[][];

  constructor(maxSize: number) {
    this.buckets = Array.from({ length: maxSize + 1 }, () => []);
  }

  add(item: Item, size: number): void {
    item.bucketIndex = this.buckets[size]!.push(item) - 1;
  }

  /** `size` is the one that `item` was added with. */
  delete(item: Item, size: number): void {
    const bucket = this.buckets[size]!;
    const last = bucket.pop()!;
    if (last === item) return;
    bucket[item.bucketIndex] = last;
    last.bucketIndex = item.bucketIndex;
  }

  /** The smallest item of at least `minSize` or, if there is none, the largest item. */
  findBestFit(minSize: number): Item | undefined {
    const { buckets } = this;
    let size = minSize;
    while (buckets[size]?.length === 0) size++;
    return (buckets[size] ?? buckets.findLast((bucket) => bucket.length > 0))?.at(-1);
  }
}
