import pLimit, { type LimitFunction } from 'p-limit';

/** Limits each tenant's concurrent jobs on a shared resource, so that its backlog does not delay other tenants. */
export class TenantLimiter {
  private readonly concurrency: number;
  private readonly limits = new Map<string, LimitFunction>();

  /** Without API keys every client is the tenant `''`, whose limit is `anonymousConcurrency`. */
  constructor(concurrency: number, anonymousConcurrency = Infinity) {
    this.concurrency = concurrency;
    this.limits.set('', pLimit(anonymousConcurrency));
  }

  run<Result>(tenant: string, job: () => Promise<Result>): Promise<Result> {
    return this.limits.getOrInsertComputed(tenant, () => pLimit(this.concurrency))(job);
  }
}
