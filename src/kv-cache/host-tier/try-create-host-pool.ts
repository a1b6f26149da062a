import type { PageTransfer } from '../../common/page-layout.ts';

/** Reserving the addresses fails under strict overcommit or `ulimit -v`. The server then starts without a host tier. */
export function tryCreateHostPool(transfer: PageTransfer, capacityBytes: number | undefined) {
  try {
    return { hostPool: capacityBytes ? transfer.createHostPool(capacityBytes) : undefined, notes: [] };
  } catch (error) {
    const note = `The host tier is off (${(error as Error).message}). Set a smaller --host-cache.`;
    return { hostPool: undefined, notes: [note] };
  }
}
