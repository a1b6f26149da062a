import type { Batch } from './batch.ts';

/**
 * Start-time fair queueing: backlogged flows get equal fractions of the measured step time. A flow that was idle is
 * served first, with a credit of at most one step.
 */
export class FairQueue<Flow> {
  private readonly finishTimesMs = new Map<Flow, number>();
  /** The costs in the batches that have not been timed yet. */
  private readonly pendingCosts = new Map<Batch, Map<Flow, number>>();
  private virtualTimeMs = 0;
  private lastMsPerCostUnit = 1;

  get hasPendingCosts(): boolean {
    return this.pendingCosts.size > 0;
  }

  /** A stable sort by virtual finish time, which puts the least served flow first. */
  sortFlows(flows: Iterable<Flow>): Flow[] {
    return [...flows].sort((first, second) => this.estimateFinishTimeMs(first) - this.estimateFinishTimeMs(second));
  }

  addPendingCost(batch: Batch, flow: Flow, cost: number): void {
    if (cost <= 0) return;
    const costs = this.pendingCosts.getOrInsertComputed(batch, () => new Map());
    costs.set(flow, (costs.get(flow) ?? 0) + cost);
  }

  /** Converts the costs in `batch` to virtual time, once it has run and `msPerCostUnit` is known. */
  chargePendingCosts(batch: Batch, msPerCostUnit: number): void {
    const { virtualTimeMs } = this;
    const costs = this.pendingCosts.get(batch);
    if (!costs) return;
    this.pendingCosts.delete(batch);
    this.lastMsPerCostUnit = msPerCostUnit;
    for (const [flow, cost] of costs) {
      const startMs = Math.max(this.getFinishTimeMs(flow), virtualTimeMs);
      this.finishTimesMs.set(flow, startMs + cost * msPerCostUnit);
      // A flow is served only if the flows before it have no more demand, so those lose their credit.
      this.virtualTimeMs = Math.max(this.virtualTimeMs, startMs);
    }
  }

  discardPendingCosts(): void {
    this.pendingCosts.clear();
  }

  /** Includes the step in flight, or a flow would be served twice in a row. */
  private estimateFinishTimeMs(flow: Flow): number {
    let finishTimeMs = this.getFinishTimeMs(flow);
    for (const costs of this.pendingCosts.values()) {
      const cost = costs.get(flow);
      if (cost) finishTimeMs = Math.max(finishTimeMs, this.virtualTimeMs) + cost * this.lastMsPerCostUnit;
    }
    return finishTimeMs;
  }

  private getFinishTimeMs(flow: Flow): number {
    return this.finishTimesMs.get(flow) ?? 0;
  }
}
