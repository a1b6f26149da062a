import type { Lease } from './lease.ts';

/** Leases sorted by expiry, earliest first. A lease must be removed before its `expiresAtMs` changes. */
export class ExpiryQueue {
  private readonly leases: Lease[] = [];

  get size(): number {
    return this.leases.length;
  }

  get first(): Lease | undefined {
    return this.leases[0];
  }

  add(lease: Lease): void {
    this.leases.splice(this.findLowerBound(lease.expiresAtMs), 0, lease);
  }

  remove(lease: Lease): void {
    this.leases.splice(this.leases.indexOf(lease, this.findLowerBound(lease.expiresAtMs)), 1);
  }

  private findLowerBound(timeMs: number): number {
    let low = 0;
    for (let high = this.leases.length; low < high;) {
      const middle = (low + high) >>> 1;
      if (this.leases[middle]!.expiresAtMs < timeMs) low = middle + 1;
      else high = middle;
    }
    return low;
  }
}
