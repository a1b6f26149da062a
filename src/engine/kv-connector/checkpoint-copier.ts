import type { PageTransfer } from '../../common/page-layout.ts';
import type { CheckpointLoad } from '../../kv-cache/checkpoints/checkpoint-load.ts';
import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';
import type { CheckpointPart } from '../../kv-cache/offload/checkpoint-parts.ts';
import type { CopyInRequest, Prefix } from '../../kv-cache/offload/protocol.ts';
import type { Sequence } from '../sequence.ts';

interface PendingLoad {
  readonly load: CheckpointLoad;
  readonly firstBlockIndex: number;
}

/** Copies the parts of checkpoints between the pool and staging memory. Its methods return whether they did. */
export class CheckpointCopier {
  private readonly kvCache: KvCacheManager;
  private readonly transfer: PageTransfer;
  private readonly pendingLoads = new WeakMap<Sequence, PendingLoad>();

  constructor(kvCache: KvCacheManager, transfer: PageTransfer) {
    this.kvCache = kvCache;
    this.transfer = transfer;
  }

  /** `prefix` ends at the checkpoint. */
  copyOut(prefix: Prefix, { kind, index }: CheckpointPart, target: Uint8Array): boolean {
    const { transfer } = this;
    const pages = this.kvCache.checkpoints!.findPages(prefix);
    if (!pages) return false;
    if (kind === 'state') transfer.groups!.readState(pages.statePages[index]!, index, target);
    else if (kind === 'block') transfer.groups!.readBlock(pages.getBlockPages(index), target);
    else transfer.read(pages.getBlockPages(index).fullPage, target);
    return true;
  }

  /** The last part advances `sequence.allocation` to the checkpoint. */
  copyIn(sequence: Sequence, request: CopyInRequest, source: Uint8Array): boolean {
    const { kvCache, pendingLoads } = this;
    const { kind, index } = request.part!;
    if (request.isFirstPart) {
      const load = kvCache.checkpoints!.startLoad(sequence.allocation, request.end);
      const firstBlockIndex = kind === 'state' ? Math.floor(request.end / kvCache.pageSize) : index;
      if (load) pendingLoads.set(sequence, { load, firstBlockIndex });
      else pendingLoads.delete(sequence);
    }
    const { load, firstBlockIndex = 0 } = pendingLoads.get(sequence) ?? {};
    if (!load) return false;
    this.writePart(load, request.part!, source);
    if (!request.isLastPart) return true;
    pendingLoads.delete(sequence);
    if (!load.commit(sequence.tokens, firstBlockIndex)) return false;
    kvCache.leases.extendLeases(sequence.request);
    return true;
  }

  private writePart(load: CheckpointLoad, { kind, index }: CheckpointPart, source: Uint8Array): void {
    const { transfer, kvCache } = this;
    if (kind === 'state') {
      const page = load.point.state!.pages[index]!;
      kvCache.pages.prepareWrites(() => [page]);
      transfer.groups!.writeState(page, index, source);
      return;
    }
    const block = load.getBlockPages(index);
    kvCache.pages.prepareWrites(() => [block.fullPage, ...(block.windowPages ?? [])]);
    if (kind === 'block') transfer.groups!.writeBlock(block, source);
    else transfer.write(block.fullPage, source);
  }
}
