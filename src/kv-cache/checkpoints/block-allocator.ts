import type { RadixTree } from '../radix-tree.ts';
import type { StateBlock } from './checkpoint.ts';
import type { CheckpointStore } from './checkpoint-store.ts';

/** Allocates `StateBlock`s from the pool, evicting as needed. Each starts with one reference. */
export interface BlockAllocator {
  readonly tree: RadixTree;
  readonly store: CheckpointStore;
  readonly availablePageCount: number;
  /** Returns undefined, with no side effects, if fewer than `pageCount` pages are available. */
  tryAllocate(pageCount: number): StateBlock | undefined;
  /** `source` must be referenced, and the pages available. The copy is executed before the next forward pass. */
  copy(source: StateBlock): StateBlock;
}
