import { RequestError } from '../common/errors.ts';
import type { EndReason } from '../kv-cache/kv-allocation.ts';
import type { KvCacheManager } from '../kv-cache/kv-cache-manager.ts';
import { NO_ALLOWED_TOKEN, type SamplerOutput } from '../runner/runner.ts';
import type { PromptScorer } from './prompt-scorer.ts';
import type { EngineOutputBuffer } from './protocol.ts';
import type { RequestState } from './request-state.ts';
import type { Batch, BatchEntry, Rejection } from './scheduler/batch.ts';
import type { Scheduler } from './scheduler/scheduler.ts';
import { Sequence } from './sequence.ts';
import type { GrammarMask } from './structured-output/grammar-mask.ts';

/**
 * Tracks the open requests and turns the runner's output into their events: it commits KV, emits prompt logprobs,
 * forks choices, verifies draft tokens and finishes requests.
 */
export class OutputProcessor {
  private readonly scheduler: Scheduler;
  private readonly kvCache: KvCacheManager;
  private readonly outputs: EngineOutputBuffer;
  private readonly openRequests = new Map<number, RequestState>();

  constructor(scheduler: Scheduler, kvCache: KvCacheManager, outputs: EngineOutputBuffer) {
    this.scheduler = scheduler;
    this.kvCache = kvCache;
    this.outputs = outputs;
  }

  /** The open requests, by id. */
  get requests(): ReadonlyMap<number, RequestState> {
    return this.openRequests;
  }

  /** Queues and returns the sequence that will prefill the prompt. */
  addRequest(request: RequestState): Sequence {
    this.openRequests.set(request.id, request);
    return this.addSequence(request);
  }

  /** Stops one choice, or all of them, without emitting an event. */
  abortRequest(id: number, choice: number | undefined): void {
    const request = this.openRequests.get(id);
    if (!request) return;
    if (choice === undefined) this.closeRequest(request);
    else this.closeChoice(request, choice);
  }

  failRequest(request: RequestState, cause: string | RequestError): void {
    if (!this.openRequests.has(request.id)) return;
    const details = typeof cause === 'string' ? { message: cause } : { message: cause.message, code: cause.code };
    this.outputs.addEvent(request.id, { type: 'failed', ...details });
    this.closeRequest(request);
  }

  /** A rejected sequence that already has output finishes with reason `length`. Any other fails its request. */
  finishRejected(rejections: readonly Rejection[]): void {
    for (const { sequence, error } of rejections) {
      if (sequence.hasOutputTokens) this.finishChoice(sequence.request, sequence.choice, 'length');
      else this.failRequest(sequence.request, error);
    }
  }

  /** The next step may already be in flight. */
  processOutputs(batch: Batch, output: SamplerOutput): void {
    for (const entry of batch.entries) {
      const { sequence } = entry;
      if (sequence.inFlightEntry === entry) sequence.inFlightEntry = undefined;
      try {
        // The sequence may have finished since the step was submitted, or an earlier entry may have failed its request.
        if (sequence.status === 'running') this.processEntry(entry, output);
      } catch (error) {
        if (!(error instanceof RequestError)) throw error;
        this.failRequest(sequence.request, error);
      }
      this.kvCache.finishStep(sequence.allocation);
    }
  }

  /** Finishes the requests whose whole prompt was loaded from a tier, which leaves nothing to schedule. */
  finishLoadedPrefills(): void {
    const isLoaded = ({ status, allocation, length }: Sequence) => status === 'running' && allocation.length === length;
    for (const { request } of this.scheduler.running.filter(isLoaded)) this.finishOpenChoices(request);
  }

  /** Skips sequences that are loading KV: they cannot use their mask, so polling it would spin until the load ends. */
  findLateMask(): GrammarMask | undefined {
    return this.scheduler.running.find(({ mask, status }) => mask?.isLate && status === 'running')?.mask;
  }

  private processEntry(entry: BatchEntry, output: SamplerOutput): void {
    const { sequence, start, end, firstSample, sampleCount } = entry;
    const { request, length, allocation, hasOutputTokens } = sequence;
    // KV that produced invalid logits is never committed. A draft token's row matters only if that token is accepted.
    const nextSample = firstSample + entry.promptSampleCount;
    for (let index = firstSample; index < nextSample + Math.min(1, sampleCount); index++) readToken(output, index);

    // If the mask is late, the last position is recomputed when it arrives, so a slow grammar delays no other request.
    const committedLength = Math.min(end, entry.isMaskLate ? length - 1 : length);
    const prefillTokenCount =
      entry.sampledInputCount > 0 ? 0 : Math.min(end, hasOutputTokens ? length - 1 : length) - start;
    this.outputs.totals.computedTokens += prefillTokenCount;
    if (prefillTokenCount > 0) this.scheduler.waiting.invalidateRanking(request.tenant);
    this.kvCache.commit(allocation, sequence.tokens, committedLength);
    if (!hasOutputTokens) {
      this.kvCache.leases.extendLeases(request);
      if (request.promptScorer) this.addPromptLogprobs(request.promptScorer, entry, output);
    }
    if (entry.error) throw entry.error;
    if (committedLength < length) return;
    this.outputs.totals.draftedTokens += entry.draftLength;
    if (hasOutputTokens) this.appendSamples(sequence, output, nextSample, sampleCount);
    else this.forkChoices(sequence, output, nextSample);
  }

  private addPromptLogprobs(scorer: PromptScorer, entry: BatchEntry, output: SamplerOutput): void {
    const { sequence, logitsRowCount, firstSample, promptSampleCount } = entry;
    const { request, allocation, tokens } = sequence;
    for (let index = 0; index < promptSampleCount; index++) scorer.append(output.getLogprobs(firstSample + index));
    this.kvCache.storeLogprobs(allocation, tokens, scorer.logprobs);
    if (logitsRowCount === promptSampleCount) return;
    this.outputs.addEvent(request.id, { type: 'promptLogprobs', logprobs: scorer.logprobs });
    request.promptScorer = undefined;
  }

  /**
   * Appends the first token of every choice. `prefillSequence` continues as the first choice; the others are queued,
   * and hit the prompt in the prefix cache.
   */
  private forkChoices(prefillSequence: Sequence, output: SamplerOutput, firstSample: number): void {
    const { request } = prefillSequence;
    if (request.params.maxTokens === 0) this.finishOpenChoices(request);
    for (const [index, choice] of [...request.openChoices].entries()) {
      const sequence = index === 0 ? prefillSequence : this.addSequence(request);
      const { params, mask } = request.choiceSamplers[choice]!;
      sequence.choice = choice;
      sequence.samplingParams = params;
      sequence.mask = mask;
      this.appendSamples(sequence, output, firstSample + index, 1);
    }
  }

  private finishOpenChoices(request: RequestState): void {
    for (const choice of [...request.openChoices]) this.finishChoice(request, choice, 'length');
  }

  /** Appends one token, plus one per accepted draft token. A draft token is accepted if it equals the sampled token. */
  private appendSamples(sequence: Sequence, output: SamplerOutput, firstSample: number, sampleCount: number): void {
    const { request, requestId, choice, mask, topLogprobs, stopTokenIds, inFlightEntry: nextEntry } = sequence;
    const { totals } = this.outputs;
    const endSample = firstSample + sampleCount;
    for (let index = firstSample; index < endSample; index++) {
      const token = readToken(output, index);
      const isStopToken = stopTokenIds.includes(token);
      if (index > firstSample) {
        totals.acceptedDraftTokens++;
        // A step in flight rewrites the KV of accepted tokens, so it commits them. It also samples a stop token again,
        // because stopping now would leave them out of the cache.
        if (!nextEntry) this.kvCache.commit(sequence.allocation, sequence.tokens, sequence.length);
        else if (isStopToken) break;
      }
      const isDraftAccepted = index + 1 < endSample && token === sequence.tokens[sequence.length];
      mask?.advance(token);
      sequence.appendToken(token);
      totals.generatedTokens++;
      const logprobs = topLogprobs === undefined ? undefined : output.getLogprobs(index);
      this.outputs.addToken(requestId, choice, token, logprobs);

      const isStop = isStopToken || mask?.isTerminated;
      if (isStop || sequence.remainingOutputTokens === 0) {
        this.finishChoice(request, choice, isStop ? 'stop' : 'length');
        return;
      }
      if (!isDraftAccepted) break;
    }
    // The next step's later rows follow a sample that was not appended.
    if (nextEntry && sequence.length < nextEntry.start + sampleCount) {
      nextEntry.end = Math.min(nextEntry.end, sequence.length);
    }
  }

  private addSequence(request: RequestState): Sequence {
    const sequence = new Sequence(request);
    request.sequences.push(sequence);
    this.scheduler.addSequence(sequence);
    return sequence;
  }

  private finishChoice(request: RequestState, choice: number, reason: 'stop' | 'length'): void {
    this.outputs.addEvent(request.id, { type: 'finished', choice, reason });
    this.closeChoice(request, choice, 'finished');
  }

  private closeChoice(request: RequestState, choice: number, endReason: EndReason = 'cancelled'): void {
    request.openChoices.delete(choice);
    const index = request.sequences.findIndex((sequence) => sequence.hasOutputTokens && sequence.choice === choice);
    if (index >= 0) this.scheduler.finishSequence(request.sequences.splice(index, 1)[0]!, endReason);
    if (request.openChoices.size === 0) this.closeRequest(request);
  }

  private closeRequest(request: RequestState): void {
    const { kvCache } = this;
    for (const sequence of request.sequences) this.scheduler.finishSequence(sequence, 'cancelled');
    this.openRequests.delete(request.id);
    kvCache.leases.finalizeLeases(request);
    for (const prefix of request.deletedPrefixes) kvCache.deletePrefix(prefix);
    if (!kvCache.isPrefixCachingEnabled && request.scope !== undefined) kvCache.deleteScope(request.scope);
  }
}

/** Throws a `RequestError` if the sample is an error code. */
function readToken(output: SamplerOutput, sampleIndex: number): number {
  const token = output.tokens[sampleIndex]!;
  if (token >= 0) return token;
  throw token === NO_ALLOWED_TOKEN
    ? new RequestError('invalid_request', 'No token is allowed by both the schema and the sampling options.')
    : new RequestError('engine_failed', 'The model produced logits that are not finite.');
}
