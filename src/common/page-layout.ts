/** `rows` consecutive rows of a page. Each row has one slot per token of the page, in position order. */
export interface PageSegment {
  readonly rows: number;
  readonly slotBytes: number;
  /** Present if pairs of adjacent slots are interleaved, in units of this many bytes. */
  readonly interleavedBytes?: number;
}

/** The byte layout of one block's KV in host memory: contiguous segments, for all attention layers in layer order. */
export interface PageLayout {
  /** Tokens per page. */
  readonly pageSize: number;
  readonly segments: readonly PageSegment[];
  /** Present if the model has cache groups. */
  readonly groups?: GroupLayout;
}

export interface GroupLayout {
  /** One block of the full-attention layers. 0 if the model has none. */
  readonly fullPageBytes: number;
  /** Present if the model has sliding-window layers. */
  readonly windowSize?: number;
  /** The bytes in use in each page of a recurrent state. Present if the model has recurrent layers. */
  readonly statePageBytes?: readonly number[];
}

/** `count` consecutive slots, which start at slot `from` of the source page and at slot `to` of the target page. */
export interface SlotRange {
  readonly from: number;
  readonly to: number;
  readonly count: number;
}

/** A copy between two pages, by page number. */
export interface PageCopy {
  readonly from: number;
  readonly to: number;
  /** The whole page if absent. Requires `RunnerLimits.canCopySlots`. */
  readonly slots?: SlotRange;
}

/** The pool pages of one block. */
export interface BlockPages {
  readonly fullPage: number;
  /** If absent, `writeBlock` skips the sliding-window layers. */
  readonly windowPages?: readonly number[];
}

/** Copies the pages of cache groups. Like `PageTransfer`, it never exposes the unused bytes of a pool page. */
export interface GroupTransfer {
  /** `to` and `from` have the layout `PageLayout.segments`. */
  readBlock(block: BlockPages, to: Uint8Array): void;
  writeBlock(block: BlockPages, from: Uint8Array): void;
  /** `page` is page `index` of a recurrent state. */
  readState(page: number, index: number, to: Uint8Array): void;
  writeState(page: number, index: number, from: Uint8Array): void;
}

/** Tells whether the copies that were started before its creation have ended. */
export interface CopyFence {
  /** Never blocks. */
  isComplete(): boolean;
}

/** For a device whose copies are synchronous. */
export const COMPLETED_FENCE: CopyFence = { isComplete: () => true };

/**
 * Copies full pages between the KV pool and host memory. In the pool, copies and steps take effect in the order of their
 * calls, so a page can be reused at once. A copy may access its host memory until a later fence is complete.
 */
export interface PageTransfer {
  readonly layout: PageLayout;
  /** Called once, before the first step. Every later `to` and `from` is a view of `staging`. */
  prepare(staging: Uint8Array): void;
  /** `page` is a page of the full-attention layers. */
  read(page: number, to: Uint8Array): void;
  write(page: number, from: Uint8Array): void;
  createFence(): CopyFence;
  /** Present if `layout.groups` is. */
  readonly groups?: GroupTransfer;
  /** Called at most once, before the first step. */
  createHostPool(capacityBytes: number): HostPool;
}

/**
 * The host tier's pages, which hold pages of the KV pool as they are. Its copies are ordered as those of `PageTransfer`
 * are, and may access only committed pages.
 */
export interface HostPool {
  readonly pageCount: number;
  readonly pageBytes: number;
  /** From the KV pool to these pages. */
  save(copies: readonly PageCopy[]): void;
  load(copies: readonly PageCopy[]): void;
  createFence(): CopyFence;
  /** Starts to commit or to release the memory of `page` in the background. */
  submit(page: number, shouldCommit: boolean): void;
  /** The pages whose change has ended since the previous call. A commit can fail. */
  takeResults(): readonly { readonly slot: number; readonly isCommitted: boolean }[];
  /** No copy may be pending. */
  close(): void;
}

export function getPageBytes({ pageSize, segments }: PageLayout): number {
  return pageSize * segments.reduce((sum, { rows, slotBytes }) => sum + rows * slotBytes, 0);
}
