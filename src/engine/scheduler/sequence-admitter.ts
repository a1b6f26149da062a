import type { RequestError } from '../../common/errors.ts';
import type { AllocationRequest } from '../../kv-cache/kv-allocation.ts';
import { getRequiredLeases, listLeasePositions } from '../../kv-cache/leases/lease.ts';
import type { Sequence } from '../sequence.ts';
import { getHeadroomPageCount } from './admission-policy.ts';
import { estimateCost } from './cost-model.ts';
import type { SchedulerState } from './scheduler-state.ts';
import type { WorkingSetController } from './working-set-controller.ts';

/** Moves a waiting sequence to the running ones, if the pool and the leases leave pages for it. */
export class SequenceAdmitter {
  private readonly state: SchedulerState;
  private readonly workingSet: WorkingSetController | undefined;
  /** Preempted sequences that then waited for a load that added nothing. Waiting again could repeat that forever. */
  private readonly sequencesWithEmptyLoad = new WeakSet<Sequence>();

  constructor(state: SchedulerState, workingSet: WorkingSetController | undefined) {
    this.state = state;
    this.workingSet = workingSet;
  }

  /** Returns an error if leases leave too few pages for `sequence`, or if one of its required leases does not fit. */
  checkAdmission(sequence: Sequence): RequestError | undefined {
    return this.state.kvCache.leases.checkAdmission(
      sequence.request,
      sequence.toAllocationRequest(),
      this.iterateUnallocatedRequests(),
    );
  }

  /** Returns whether a waiting sequence can be allocated, after reclaiming pages from longer prefills if necessary. */
  ensurePagesAvailable(sequence: Sequence): boolean {
    const request = sequence.toAllocationRequest();
    const headroom = getHeadroomPageCount(this.state.running, this.state.limits);
    const missingPageCount = this.state.kvCache.getMissingPageCount(request, headroom);
    if (missingPageCount === 0) return true;
    // A lease would pin the reclaimed pages, which the prefill that they come from needs later.
    if (getRequiredLeases(sequence.request).length > 0 || this.state.kvCache.leases.hasPendingLeases(sequence.request))
      return false;
    // If `sequence` does not fit beside the pending leases, it could not resume once they are pinned.
    if (!this.state.kvCache.leases.fitsWithLeases(request)) return false;
    const cost = estimateCost(this.state.waiting.getMatchLength(sequence), sequence.length);
    return this.state.pageReclaimer.reclaimPages(missingPageCount, cost);
  }

  /** Matches the prefix, allocates pages, grants leases and starts any KV load. Returns false if pages are missing. */
  admitSequence(sequence: Sequence): boolean {
    const { kvCache, limits, connector, outputs, getTimeMs } = this.state;
    const { request } = sequence;
    const allocationRequest = sequence.toAllocationRequest();
    // A pending lease could take pages that it needs in order to resume. With cache groups, `checkAdmission` counts them.
    const mustFitWithLeases = !request.hasStarted && !kvCache.cacheGroups && this.state.running.length > 0;
    if (mustFitWithLeases && !kvCache.leases.fitsWithLeases(allocationRequest)) return false;
    const allocate = () => kvCache.allocate(allocationRequest, getHeadroomPageCount(this.state.running, limits));
    const allocation = allocate() ?? (this.ensurePagesAvailable(sequence) && allocate());
    if (!allocation) return false;
    const wasPreempted = sequence.status === 'preempted';
    this.state.waiting.admit(sequence);
    this.state.running.push(sequence);
    sequence.allocation = allocation;
    sequence.status = 'loadingKv';
    const grant =
      !request.hasStarted && kvCache.leases.grantLeases(request, allocationRequest, this.iterateUnallocatedRequests());
    request.hasStarted = true;
    if (grant)
      request.leasePositions = request.leaseRequests
        .filter((_, index) => grant.grantedLeases[index])
        .flatMap(listLeasePositions);
    // Another request may have taken a pending lease's checkpoint while this sequence was preempted.
    else if (allocation.groups) kvCache.leases.extendLeases(request);

    const hasRunningSequences = this.state.running.some(({ status }) => status === 'running');
    const { prefillMsPerToken } = this.state.tokenBudget;
    const poolLength = allocation.length;
    const mayLoad = !this.sequencesWithEmptyLoad.delete(sequence);
    let hasWaited = false;
    connector.onSequenceAdmitted(sequence, { mayLoad, hasRunningSequences, prefillMsPerToken }, (loadedTokens) => {
      sequence.status = 'running';
      // A load can end after the step has been scheduled.
      this.state.clearStall();
      if (wasPreempted && hasWaited && allocation.length === poolLength) this.sequencesWithEmptyLoad.add(sequence);
      if (grant) this.workingSet?.onSequenceLoaded(sequence, poolLength);
      if (grant) outputs.addStartedEvent(sequence, grant, loadedTokens, getTimeMs());
    });
    hasWaited = true;
    return true;
  }

  /** The sequences of started requests that lack pages for some of their tokens. A new lease must not starve them. */
  private *iterateUnallocatedRequests(): Iterable<AllocationRequest> {
    for (const sequence of this.state.waiting.startedSequences) yield sequence.toAllocationRequest();
    for (const sequence of this.state.running) {
      const { pages, groups } = sequence.allocation;
      // Window blocks and recurrent states are allocated step by step.
      const lacksPages = groups
        ? !sequence.hasOutputTokens
        : sequence.length - sequence.allocation.length > 1 &&
          pages.length * this.state.kvCache.pageSize < sequence.length;
      if (lacksPages) yield sequence.toAllocationRequest();
    }
  }
}
