import type { Sequence } from '../sequence.ts';
import type { Batch } from './batch.ts';
import { estimateRemainingCost } from './cost-model.ts';
import { FairQueue } from './fair-queue.ts';
import type { Tenant } from './waiting-queue.ts';

const PRIORITIES = ['shortest', 'oldest'] as const;
type Priority = (typeof PRIORITIES)[number];

/**
 * Divides prefill time equally between tenants, and each tenant's time between its oldest and its shortest prefill.
 * It divides time rather than tokens, because a token late in a long prompt costs many times as much as an early one.
 */
export class PrefillFairQueue {
  private readonly tenantQueue = new FairQueue<Tenant>();
  private readonly priorityQueues = new Map<Tenant, FairQueue<Priority>>();
  private readonly queuesWithPendingCosts = new Set<FairQueue<Priority>>();

  sortTenants(tenants: Iterable<Tenant>): Tenant[] {
    return this.tenantQueue.sortFlows(tenants);
  }

  addPendingCost(batch: Batch, tenant: Tenant, cost: number): void {
    this.tenantQueue.addPendingCost(batch, tenant, cost);
  }

  /**
   * Calls `addChunk`, which returns the chunk's cost, on each of `prefills` by priority. They are given oldest first.
   */
  scheduleChunks(
    batch: Batch,
    tenant: Tenant,
    prefills: readonly Sequence[],
    addChunk: (sequence: Sequence) => number,
  ): void {
    const runnable = prefills.filter(({ status }) => status === 'running');
    const queue = this.priorityQueues.getOrInsertComputed(tenant, () => new FairQueue());
    const ordered =
      queue.sortFlows(PRIORITIES)[0] === 'oldest'
        ? runnable
        : runnable.toSorted((first, second) => estimateRemainingCost(first) - estimateRemainingCost(second));
    for (const sequence of ordered) {
      queue.addPendingCost(batch, sequence === runnable[0] ? 'oldest' : 'shortest', addChunk(sequence));
    }
    this.queuesWithPendingCosts.add(queue);
  }

  chargePendingCosts(batch: Batch, msPerCostUnit: number): void {
    this.tenantQueue.chargePendingCosts(batch, msPerCostUnit);
    for (const queue of this.queuesWithPendingCosts) {
      queue.chargePendingCosts(batch, msPerCostUnit);
      if (!queue.hasPendingCosts) this.queuesWithPendingCosts.delete(queue);
    }
  }

  discardPendingCosts(): void {
    for (const queue of [this.tenantQueue, ...this.queuesWithPendingCosts]) queue.discardPendingCosts();
  }
}
