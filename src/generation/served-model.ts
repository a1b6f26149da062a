import { countSequencePages, getMaxSequenceLength } from '../common/cache-groups.ts';
import { RequestError } from '../common/errors.ts';
import type { RecordStore } from '../common/storage/record-store.ts';
import { TaskPool } from '../common/threads/task-pool.ts';
import { runInSlices } from '../common/threads/time-slices.ts';
import type { CacheAdmin, Engine } from '../engine/engine.ts';
import { type PrefillRequest, runPrefill } from '../engine/run-prefill.ts';
import type { RemoteReset } from '../kv-cache/offload/deletion.ts';
import type { GenerationDefaults } from '../model/generation-defaults.ts';
import { StopStringMatcher } from '../tokenizer/stop-string-matcher.ts';
import type { TokenizerClient } from '../tokenizer/tokenizer-client.ts';
import type { TokenizerMetadata } from '../tokenizer/tokenizer-worker.ts';
import { getMaxTokensForLogprobs, type ModelDefaults, resolveEngineSettings } from './engine-settings.ts';
import type { CacheNamespace, Generation, GenerationRequest, Prompt } from './generation.ts';
import type { ChatLayout, Conversation } from './input/conversation.ts';
import { InputProcessor } from './input/input-processor.ts';
import { packTokenIds } from './input/token-ids.ts';
import type { GenerateOptions, LanguageModel } from './language-model.ts';
import { decodeRawText, decodeText } from './output/detokenizer.ts';
import { OutputConstraintBuilder } from './output/output-constraint-builder.ts';
import type { PreloadedPrefix } from './prompt-cache/checkpoint-positions.ts';
import type { NamedCache } from './prompt-cache/named-cache.ts';
import { NamedCacheRegistry } from './prompt-cache/named-cache-registry.ts';
import { PromptBreakpoints } from './prompt-cache/prompt-breakpoints.ts';
import { VendorUsageEmulator } from './prompt-cache/vendor-usage-emulator.ts';
import {
  CompositeRequestObserver,
  createObservedSubmit,
  type RequestObserver,
  type SubmitToEngine,
} from './request-observer.ts';
import { RunningGeneration } from './running-generation.ts';
import { createSeedSource } from './seed-source.ts';

export interface ServedModelOptions {
  readonly name: string;
  /** Other names that requests may use. */
  readonly aliases?: readonly string[];
  readonly engine: Engine & CacheAdmin;
  readonly tokenizer: TokenizerClient;
  readonly defaults: GenerationDefaults;
  /** Milliseconds since the Unix epoch. */
  readonly now: () => number;
  /** `--usage vendor`: reports usage by each vendor's rules instead of by actual reuse. */
  readonly emulatesVendorUsage: boolean;
  readonly namedCacheStore?: RecordStore<NamedCache>;
  readonly maxRetentionMs?: number;
  readonly templateDate?: string;
  /** Makes the seeds of unseeded requests reproducible. */
  readonly seed?: number;
  readonly ignoresPriority?: boolean;
}

/** The engine's frontend, which all dialects share: it tokenizes requests, submits them and decodes their output. */
export class ServedModel implements LanguageModel {
  private readonly options: ServedModelOptions;
  readonly name: string;
  /** `name` and its aliases. */
  readonly names: readonly string[];
  /** The context window or the KV pool's capacity, whichever is smaller. */
  readonly maxModelLength: number;
  readonly namedCaches: NamedCacheRegistry;
  /** Parses large bodies and renders large conversations. */
  readonly taskPool = new TaskPool();
  private readonly observers = new CompositeRequestObserver();
  private readonly submitToEngine: SubmitToEngine;
  private readonly modelDefaults: ModelDefaults;
  private readonly inputProcessor: InputProcessor;
  private readonly constraintBuilder: OutputConstraintBuilder;
  private readonly usageEmulator: VendorUsageEmulator | undefined;

  constructor(options: ServedModelOptions) {
    const { engine, tokenizer, defaults } = options;
    const { maxModelLength, pageCount, vocabularySize } = engine.limits;
    this.options = options;
    this.name = options.name;
    this.names = [...new Set([options.name, ...(options.aliases ?? [])])];
    this.maxModelLength = getMaxSequenceLength(engine.limits, pageCount, maxModelLength);
    this.submitToEngine = createObservedSubmit(engine, this.observers);
    const eosTokenIds = [...new Set([...defaults.eosTokenIds, ...tokenizer.eosTokenIds])];
    const { seed, ignoresPriority } = options;
    this.modelDefaults = { defaults, eosTokenIds, vocabularySize, drawSeed: createSeedSource(seed), ignoresPriority };
    this.inputProcessor = new InputProcessor(tokenizer, this.taskPool, engine.limits);
    // Only a GPU serves bursts that need several grammar threads, and leaves the cores to them.
    const prestartsThreads = engine.limits.isAsynchronous;
    this.constraintBuilder = new OutputConstraintBuilder(
      tokenizer,
      vocabularySize,
      eosTokenIds,
      this.taskPool,
      prestartsThreads,
    );
    this.usageEmulator = options.emulatesVendorUsage ? new VendorUsageEmulator(options.now) : undefined;
    this.namedCaches = new NamedCacheRegistry({
      engine,
      prefill: (request, signal) => this.prefill(request, signal),
      detokenize: (tokens) => this.decodeRawText(tokens),
      now: options.now,
      encodePrefix: ({ chat, tenant, templateTime }) =>
        this.inputProcessor.encodeChatPrefix({ ...chat, templateTime }, { tenant }),
      templateDate: options.templateDate,
      enforcesMinTokens: options.emulatesVendorUsage,
      store: options.namedCacheStore,
      maxRetentionMs: options.maxRetentionMs,
    });
  }

  get tokenizerMetadata(): TokenizerMetadata {
    return this.options.tokenizer;
  }

  addObserver(observer: RequestObserver): void {
    this.observers.add(observer);
  }

  async generate(clientRequest: GenerationRequest, { signal, labels }: GenerateOptions = {}): Promise<Generation> {
    const arrivalMs = performance.now();
    const { engine, tokenizer, defaults } = this.options;
    const { request, cache } = this.namedCaches.expandRequest(clientRequest);
    const infillFormat = request.prompts[0]?.kind === 'infill' ? tokenizer.infillFormat : undefined;
    const eosTokenIds = [...this.modelDefaults.eosTokenIds, ...(infillFormat?.stopTokenIds ?? [])];
    const settings = resolveEngineSettings(request, { ...this.modelDefaults, eosTokenIds });
    const stopMatcher = new StopStringMatcher(request.stopStrings ?? []);
    const prompts = await Promise.all(request.prompts.map((prompt) => this.preparePrompt(request, prompt, cache)));
    const maxTokens = Math.min(
      request.maxTokens ?? this.maxModelLength,
      defaults.maxTokens ?? Infinity,
      getMaxTokensForLogprobs(request, prompts),
    );
    const { constraintsByPrompt, release } = await this.constraintBuilder.build(request, prompts, signal);
    const { submitToEngine, observers: observer } = this;
    const generation = new RunningGeneration({ submitToEngine, observer, arrivalMs, labels, signal });
    generation.events.once('close', release);
    try {
      // Throws if the named cache was deleted during tokenization, since its KV must not be computed again.
      if (cache) this.namedCaches.expandRequest(clientRequest);
      const sharedConfig = { tokenizer, request, stopMatcher, stopTokenIds: settings.stopTokenIds };
      for (const [
        index,
        { prompt, promptTokenIds, leases, checkpointPositions, countCacheUsage },
      ] of prompts.entries()) {
        const constraints = constraintsByPrompt[index]!;
        const constraint = constraints.grammar?.constraint;
        const config = { ...sharedConfig, prompt, promptTokenIds, leases, constraints };
        const engineRequest = { ...settings, maxTokens, promptTokenIds, leases, checkpointPositions, constraint };
        generation.submit(engineRequest, config, countCacheUsage);
      }
      // Only the scheduler knows whether a prompt longer than the unleased capacity fits, and a rejection must precede
      // the first byte of a stream.
      const mayNotFit = prompts.some(({ promptTokenIds }) => !fitsInUnleasedPages(engine, promptTokenIds.length));
      if (mayNotFit) await engine.waitForPendingCommands();
      if (generation.events.errored) throw generation.events.errored;
    } catch (error) {
      generation.events.destroy();
      const isContextOverflow = error instanceof RequestError && error.code === 'context_length_exceeded';
      throw isContextOverflow
        ? new RequestError(error.code, error.message, getPromptField(request.prompts[0]!))
        : error;
    }
    generation.markAccepted();
    return generation;
  }

  /**
   * Computes a prompt's KV and takes its leases, with no output. Resolves to the number of tokens that were already
   * cached. If it rejects, the leases cover only the tokens that were computed.
   */
  prefill(request: PrefillRequest, signal?: AbortSignal): Promise<number> {
    return runPrefill(this.submitToEngine, request, signal);
  }

  /** Returns the `promptTokens` that `generate` would report, and the named cache's part of it. It computes no KV. */
  async countTokens(clientRequest: Pick<GenerationRequest, 'prompts' | 'tenant' | 'cacheScope' | 'namedCacheId'>) {
    const { request, cache } = this.namedCaches.expandRequest(clientRequest);
    const prompts = await Promise.all(request.prompts.map((prompt) => this.tokenize(prompt, request)));
    const promptTokens = prompts.reduce((sum, { length }) => sum + length, 0);
    return { promptTokens, namedCacheTokens: cache?.tokenCount ?? 0 };
  }

  async tokenize(prompt: Prompt, namespace: CacheNamespace = {}): Promise<Int32Array> {
    return (await this.inputProcessor.encodePrompt(prompt, [], namespace)).tokens;
  }

  /** Tokenizes a prompt for `prefill`. */
  encodePreloadedPrompt(prompt: Prompt, namespace: CacheNamespace): Promise<PreloadedPrefix> {
    return this.inputProcessor.encodePreloadedPrompt(prompt, namespace);
  }

  getChatLayout(chat: Conversation, namespace: CacheNamespace = {}): Promise<ChatLayout> {
    return this.inputProcessor.getChatLayout(chat, namespace);
  }

  /** Pins a prompt, or a chat up to its next user message, for all tenants to reuse. Resolves to its token count. */
  async pinPublicPrefix(prompt: Prompt): Promise<number> {
    const { promptTokenIds, leasedPositions } = await (prompt.kind === 'chat'
      ? this.inputProcessor.encodeChatPrefix(prompt.chat, {})
      : this.encodePreloadedPrompt(prompt, {}));
    await this.options.engine.pinPublicPrefix(promptTokenIds, leasedPositions);
    return promptTokenIds.length;
  }

  async close(): Promise<void> {
    await Promise.all([this.constraintBuilder.close(), this.taskPool.close()]);
  }

  /** The injected clock, in milliseconds since the Unix epoch. */
  now(): number {
    return this.options.now();
  }

  async detokenize(ids: ArrayLike<unknown>): Promise<string> {
    const { tokenizer, engine } = this.options;
    return runInSlices(decodeText(tokenizer, packTokenIds(ids, engine.limits.vocabularySize, 'tokens')));
  }

  decodeRawText(tokens: Int32Array): string {
    return decodeRawText(this.options.tokenizer, tokens);
  }

  getTokenBytes(token: number): Uint8Array {
    return this.options.tokenizer.getTokenBytes(token);
  }

  /**
   * Resets the cache of `tenant`, or of all tenants. It also clears the tokenizer's cache, so that the next request is
   * cold end to end. With `servedTenants`, the named caches and dormant leases of other tenants are kept.
   */
  async resetPrefixCache(tenant?: string, servedTenants?: readonly string[]): Promise<void> {
    const affectedTenants = tenant === undefined ? servedTenants : [tenant];
    this.options.tokenizer.clearCache();
    this.usageEmulator?.clear(tenant);
    await Promise.all([
      this.namedCaches.clear(affectedTenants),
      this.options.engine.resetCache(tenant, affectedTenants),
    ]);
  }

  /** The part of `resetPrefixCache` that runs on this thread, for a reset on another replica. */
  applyRemoteReset(reset: RemoteReset): void {
    this.options.tokenizer.clearCache();
    this.usageEmulator?.clear(reset.tenant);
    this.namedCaches.applyRemoteReset(reset);
  }

  /** Tokenizes one prompt, and resolves its breakpoints to lease requests and checkpoint positions. */
  private async preparePrompt(request: GenerationRequest, prompt: Prompt, cache: NamedCache | undefined) {
    const { inputProcessor } = this;
    const breakpoints = new PromptBreakpoints(request, prompt, this.usageEmulator, cache);
    const { locations, breakpointCount } = breakpoints;
    const input = await inputProcessor.encodePrompt(prompt, locations, request, { breakpointCount });
    const promptTokenIds = input.tokens;
    if (promptTokenIds.length === 0 || (prompt.kind === 'text' && prompt.text === '')) {
      const field = getPromptField(prompt);
      throw new RequestError('invalid_request', `'${field}' must not be empty.`, field);
    }
    if (cache) {
      const encodePrefix = () => inputProcessor.encodeNamedCachePrefix(prompt, cache, request);
      await this.namedCaches.trackPrompt(cache, promptTokenIds, encodePrefix);
    }
    const leases = breakpoints.createLeaseRequests(input);
    const checkpointPositions = breakpoints.listCheckpointPositions(input);
    const countCacheUsage = await breakpoints.createUsageCounter(input);
    return { prompt, promptTokenIds, leases, checkpointPositions, countCacheUsage };
  }
}

function fitsInUnleasedPages(engine: Engine, tokenCount: number): boolean {
  return countSequencePages(engine.limits, tokenCount) <= engine.limits.pageCount - engine.getStats().leasedPages;
}

function getPromptField(prompt: Prompt): string {
  return prompt.kind === 'chat' ? 'messages' : 'prompt';
}
