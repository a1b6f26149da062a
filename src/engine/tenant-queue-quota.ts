import { RequestError } from '../common/errors.ts';

/**
 * Counts the requests that have not started. A full queue rejects only tenants with at least an equal fraction of it.
 */
export class TenantQueueQuota {
  private readonly maxQueue: number;
  private readonly tenantsByRequestId = new Map<number, string>();
  private readonly countsByTenant = new Map<string, number>();

  constructor(maxQueue: number) {
    this.maxQueue = maxQueue;
  }

  /** Throws `queue_full` if `tenant` is at its quota. */
  acquire(requestId: number, tenant: string): void {
    const count = this.countsByTenant.get(tenant) ?? 0;
    const tenantCount = this.countsByTenant.size + Number(count === 0);
    if (this.tenantsByRequestId.size >= this.maxQueue && count >= this.maxQueue / tenantCount) {
      const message = `The queue is full: ${count} of your requests are waiting, and the server's limit is ${this.maxQueue}.`;
      throw new RequestError('queue_full', `${message} Try again shortly.`);
    }
    this.tenantsByRequestId.set(requestId, tenant);
    this.countsByTenant.set(tenant, count + 1);
  }

  /** Idempotent. */
  release(requestId: number): void {
    const tenant = this.tenantsByRequestId.get(requestId);
    if (tenant === undefined) return;
    this.tenantsByRequestId.delete(requestId);
    const count = this.countsByTenant.get(tenant)! - 1;
    if (count > 0) this.countsByTenant.set(tenant, count);
    else this.countsByTenant.delete(tenant);
  }
}
