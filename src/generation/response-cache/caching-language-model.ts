import type { Embedder } from '../embedding/embedder.ts';
import type { Generation, GenerationEvent, GenerationRequest } from '../generation.ts';
import { countChoices, countLogprobs } from '../generation.ts';
import type { GenerateOptions, LanguageModel } from '../language-model.ts';
import { computeRequestFingerprint, isDeterministic, splitLastUserMessage } from './request-fingerprint.ts';
import type { ResponseCaches } from './response-caches.ts';
import type { LookupMetadata, ResponseStore } from './response-store.ts';
import { computeSemanticKey } from './semantic-key.ts';
import { RESPONSE_CACHE_DEFAULTS, type ResponseCacheSettings } from './settings.ts';

/** The approximate heap size of an event, and of each logprob in it, while its response is in flight. */
const EVENT_BYTES = 256;

/** Wraps `model` in the exact and semantic response caches. Returns `model` itself if both are disabled. */
export function withResponseCache(
  model: LanguageModel,
  caches: ResponseCaches,
  settings: ResponseCacheSettings,
  embedder?: Embedder,
): LanguageModel {
  const isEnabled = settings.responseCache || settings.semanticCache;
  return isEnabled ? new CachingLanguageModel(model, caches, settings, embedder) : model;
}

/** Replays the generation of an identical or similar request. A hit never reaches the engine or its observers. */
class CachingLanguageModel implements LanguageModel {
  private readonly model: LanguageModel;
  private readonly caches: ResponseCaches;
  private readonly settings: ResponseCacheSettings;
  private readonly embedder: Embedder | undefined;

  constructor(model: LanguageModel, caches: ResponseCaches, settings: ResponseCacheSettings, embedder?: Embedder) {
    this.model = model;
    this.caches = caches;
    this.settings = settings;
    this.embedder = embedder;
  }

  async generate(request: GenerationRequest, options: GenerateOptions = {}): Promise<Generation> {
    const { model, caches, settings } = this;
    const { responseCache: context, signal } = options;
    const { tenant = '', namedCacheId, maxTokens, breakpoints = [] } = request;
    // A named cache may have been deleted, and `maxTokens` 0 is sent for its side effect on the prefix cache.
    if (!context || context.bypassCache || namedCacheId !== undefined || maxTokens === 0) {
      return model.generate(request, options);
    }
    // A request with breakpoints must reach the engine to renew its leases.
    const usesExact = settings.responseCache && isDeterministic(request) && breakpoints.length === 0;
    const usesSemantic = settings.semanticCache && context.allowSemanticMatch;
    if (!usesExact && !usesSemantic) return model.generate(request, options);

    const key = await computeRequestFingerprint(request);
    const store = caches.getStore(tenant);
    const needsEmbedding = usesSemantic && !(usesExact && store.find(key));
    const metadata = needsEmbedding ? await this.computeSemanticMetadata(request) : undefined;
    if (!usesExact && !metadata) return model.generate(request, options);
    let cached = usesExact ? store.find<GenerationEvent>(key) : undefined;
    if (usesExact) caches.recordLookup(tenant, context, { layer: 'exact', isHit: cached !== undefined });
    if (!cached && metadata) {
      const nearest = store.findNearest(metadata, settings.semanticThreshold ?? RESPONSE_CACHE_DEFAULTS.threshold);
      cached = nearest && store.find(nearest.key);
      const similarity = cached && nearest?.similarity;
      caches.recordLookup(tenant, context, { layer: 'semantic', isHit: cached !== undefined, similarity });
    }
    if (!cached) return this.generateAndStore(request, options, { store, key, metadata });
    return { choiceCount: countChoices(request), events: reportAsCached(await cached.subscribe(signal)) };
  }

  private async generateAndStore(
    request: GenerationRequest,
    options: GenerateOptions,
    { store, key, metadata }: { store: ResponseStore; key: string; metadata: LookupMetadata | undefined },
  ): Promise<Generation> {
    let generation!: Generation;
    const response = store.add<GenerationEvent>(key, metadata ?? { fingerprint: key }, {
      start: async (signal) => {
        generation = await this.model.generate(request, { ...options, signal });
        return generation.events;
      },
      memory: options.responseCache?.memory,
      outlivesSubscribers: false,
      getSize: estimateEventBytes,
    });
    const events = await response.subscribe(options.signal);
    return { events, choiceCount: generation.choiceCount, trace: generation.trace };
  }

  private async computeSemanticMetadata(request: GenerationRequest): Promise<Required<LookupMetadata> | undefined> {
    const split = splitLastUserMessage(request);
    // An embedder failure skips the lookup and does not fail the request.
    const semanticKey = split && (await computeSemanticKey(split.question, this.embedder!).catch(() => undefined));
    return semanticKey && { fingerprint: await computeRequestFingerprint(split.rest), semanticKey };
  }
}

function estimateEventBytes(event: GenerationEvent): number {
  if (event.type !== 'text') return EVENT_BYTES;
  return event.text.length + EVENT_BYTES * (1 + countLogprobs(event.logprobs));
}

/** Rewrites each event's usage, since a replay computes no prompt tokens and takes no lease. */
async function* reportAsCached(events: AsyncIterable<GenerationEvent>): AsyncIterable<GenerationEvent> {
  for await (const { usage, ...event } of events) {
    yield {
      ...event,
      usage: { ...usage, cachedTokens: usage.promptTokens, cacheWriteTokens: 0, cacheWriteTokensByTtlMs: {} },
    };
  }
}
