import { SetupError } from '../common/errors.ts';
import { DataDirectory } from '../common/storage/data-directory.ts';
import { DAY_MS } from '../common/time-units.ts';
import type { CacheAdmin, Engine } from '../engine/engine.ts';
import { type StartedEngine, startEngine } from '../engine/start-engine.ts';
import { loadEmbedder } from '../generation/embedding/load-embedder.ts';
import { withResponseCache } from '../generation/response-cache/caching-language-model.ts';
import { ResponseCaches } from '../generation/response-cache/response-caches.ts';
import { ServedModel } from '../generation/served-model.ts';
import { getSweepIntervalMs } from '../kv-cache/offload/tier.ts';
import { readCheckpointSummary } from '../model/checkpoint-summary.ts';
import { readGenerationDefaults } from '../model/generation-defaults.ts';
import { locateModel } from '../model/locate-model.ts';
import { requireAddon } from '../native/addon.ts';
import { readPrices } from '../observability/explain/prices.ts';
import { publishKvEvents } from '../observability/kv-events/publisher.ts';
import { Metrics } from '../observability/metrics/metrics.ts';
import { RejectionLog } from '../observability/metrics/rejection-log.ts';
import { TraceRecorder } from '../observability/trace/recorder.ts';
import { prepareCuda, prepareWeightKernels } from '../runner/gpu/cuda-install/prepare-cuda.ts';
import { EMBEDDER_BYTES } from '../runner/host-memory-budget.ts';
import type { RunnerDescription } from '../runner/runner-options.ts';
import { loadTokenizer } from '../tokenizer/tokenizer-client.ts';
import { createApp } from './app.ts';
import { SERVER_DEFAULTS, type ServerOptions } from './config/server-options.ts';
import { isLoopback } from './http/host-validation.ts';
import { KEEP_ALIVE_MS } from './http/send-response.ts';
import { listen } from './listener.ts';
import { readPreloads } from './preload.ts';
import { openResponseRecords } from './response-records.ts';
import { FILE_PIN_ID_PREFIX } from './routes/warming.ts';
import { startExplainer } from './start-explainer.ts';

export interface RunningServer {
  readonly url: string;
  readonly loopbackOnly: boolean;
  readonly model: ServedModel;
  readonly engine: Engine & CacheAdmin;
  readonly runnerDescription: RunnerDescription;
  /** Leases in the data directory that have not expired and could not be granted at this start. */
  readonly dormantLeaseCount: number;
  /** Lets open requests finish for up to `drainMs`, then releases everything. */
  close(drainMs?: number): Promise<void>;
}

async function closeResource(resource: { close(): PromiseLike<unknown> }): Promise<void> {
  await resource.close();
}

/** Downloads and loads a model and serves it. If that fails, nothing is left running. */
export async function startServer(options: ServerOptions = {}): Promise<RunningServer> {
  const { host = SERVER_DEFAULTS.host, port = SERVER_DEFAULTS.port, keepAliveMs = KEEP_ALIVE_MS } = options;
  const tenants = options.apiKeys?.length ? [...new Set(options.apiKeys.map(({ tenant }) => tenant))] : [''];
  validateBindAddress(host, options);
  const preloads = readPreloads(options, tenants);
  const prices = readPrices(options.pricesPath);
  const rejections = new RejectionLog(options);
  // Early, so that a port in use is reported before a long download.
  const listener = await listen(host, port, rejections, options.allowedOrigins);
  const resources = new AsyncDisposableStack();
  let closePromise: Promise<void> | undefined;
  function close(drainMs = 0): Promise<void> {
    closePromise ??= listener.close(drainMs).then(() => resources.disposeAsync());
    return closePromise;
  }

  try {
    const { runnerDescription, dataDirectory, restoreLeases, ...loaded } = await loadModel(options, resources);
    const { model, engine } = loaded;
    await preloads.pinPublicPrefixes(loaded);
    // `--warm` pins go first: if they exceed the lease quota start-up fails, whereas a stored lease only stays dormant.
    await preloads.pinWarmPrompts(loaded);
    const dormantLeaseCount = dataDirectory ? await restoreStoredLeases({ engine, restoreLeases }, model, tenants) : 0;
    const { languageModel, responseCaches, embedder } = await startResponseCaches(loaded, options, resources);
    const records = await openResponseRecords(dataDirectory, { ...options, now: () => model.now() }, resources);
    const explainer = startExplainer(loaded, options, { prices, tenantCount: tenants.length });
    resources.adopt(explainer, closeResource);
    engine.subscribeToRemoteResets((reset) => {
      model.applyRemoteReset(reset);
      responseCaches.reset(reset.tenant);
      void explainer.reset(reset.tenant);
    });
    resources.use(scheduleSweeps([records, model.namedCaches, explainer], getSweepIntervalMs(options.maxRetentionMs)));
    loaded.metrics.registerRejectionMetrics(rejections);
    const appState = {
      ...loaded,
      runnerDescription,
      rejections,
      languageModel,
      responseCaches,
      explainer,
      embedder,
      tenants,
      keepAliveMs,
      partitionByCacheKey: options.partitionByCacheKey,
      openRouterRoutes: options.openRouterRoutes,
      strictModelName: options.strictModelName,
      records,
      async resetCache() {
        responseCaches.reset();
        await explainer.reset();
        await model.resetPrefixCache(undefined, tenants).finally(() => preloads.pinPublicPrefixes(loaded));
      },
    };
    const validatesHostHeader = listener.loopbackOnly || options.allowedHosts !== undefined;
    const allowedHosts = validatesHostHeader ? [host, ...(options.allowedHosts ?? [])] : undefined;
    const app = await createApp(appState, options, allowedHosts, options.allowedOrigins);
    resources.adopt(app, closeResource);
    listener.serve(app.routing);
    return {
      url: listener.url,
      loopbackOnly: listener.loopbackOnly,
      model,
      engine,
      runnerDescription,
      dormantLeaseCount,
      close,
    };
  } catch (error) {
    await close();
    throw error;
  }
}

/** Resolves to the number of leases that stay dormant. */
async function restoreStoredLeases(
  { engine, restoreLeases }: Omit<StartedEngine, 'description'>,
  { namedCaches }: ServedModel,
  tenants: readonly string[],
): Promise<number> {
  const isFilePin = ({ id }: { id: string }) => id.startsWith(FILE_PIN_ID_PREFIX);
  for (const { tenant, id } of (await engine.listDormantLeases()).filter(isFilePin)) {
    // The `--warm` file no longer lists it. A failure is counted, and the next start tries again.
    await engine.releaseLease(tenant, id).catch(() => {});
  }
  const leases = await restoreLeases?.((lease) => tenants.includes(lease.tenant) && !isFilePin(lease));
  for (const { id, tokens } of leases ?? []) await namedCaches.migrateRecord(id, tokens);
  return (await engine.listDormantLeases()).length;
}

function validateBindAddress(host: string, { apiKeys, allowUnauthenticated }: ServerOptions): void {
  if (isLoopback(host.toLowerCase()) || apiKeys?.length || allowUnauthenticated) return;
  throw new SetupError(
    `With --host ${host}, anyone who can reach the port could use this server. ` +
      'Set REPRISE_API_KEY, REPRISE_API_KEYS=tenant:key or --api-keys FILE, or pass --allow-unauthenticated.',
  );
}

/** Expired entries are unreachable at once. This frees their memory, even on an idle server. */
function scheduleSweeps(stores: readonly { sweep(): void }[], intervalMs: number): Disposable {
  return setInterval(() => {
    for (const store of stores) store.sweep();
  }, intervalMs);
}

async function startResponseCaches(
  { model, metrics }: { model: ServedModel; metrics: Metrics },
  options: ServerOptions,
  resources: AsyncDisposableStack,
) {
  const needsEmbedder = options.embeddings || options.semanticCache;
  const embedder = needsEmbedder ? await (options.loadEmbedder ?? loadEmbedder)(options.onProgress) : undefined;
  const responseCaches = new ResponseCaches(options);
  resources.adopt(responseCaches, closeResource);
  if (embedder) resources.adopt(embedder, closeResource);
  metrics.registerResponseCacheMetrics(responseCaches);
  return { languageModel: withResponseCache(model, responseCaches, options, embedder), responseCaches, embedder };
}

/** Fetches the checkpoint and the CUDA libraries that it needs. */
async function downloadModel(options: ServerOptions) {
  const { onProgress, revision, downloadDirectory, runner = {} } = options;
  // Before the model's download, so that an unusable GPU is reported early.
  const usesRealRunner = !options.runnerModule && !options.startEngine;
  const cudaNotes = usesRealRunner ? await prepareCuda(runner, onProgress) : [];
  const located = await locateModel(options.model ?? SERVER_DEFAULTS.model, {
    onProgress,
    revision,
    configOverrides: runner.configOverrides,
    env: { ...process.env, ...(downloadDirectory && { HF_HUB_CACHE: downloadDirectory }) },
  });
  if (usesRealRunner) await prepareWeightKernels({ ...runner, directory: located.directory }, onProgress);
  return { ...located, cudaNotes };
}

/** The default context length shrinks to fit the KV cache, but one that the operator set must not. */
function validateCapacity({ maxModelLength: capacity }: ServedModel, { runner }: ServerOptions): void {
  if (capacity >= (runner?.maxModelLength ?? 0)) return;
  throw new SetupError(
    `--max-model-len is ${runner!.maxModelLength}, but the KV cache holds a sequence of at most ${capacity} tokens. ` +
      'Lower it or set it to auto, or enlarge the cache with --kv-tokens, --gpu-memory-fraction or --kv-dtype fp8.',
  );
}

/** Adds everything that it starts to `resources`, even if it then fails. */
export async function loadModel(options: ServerOptions, resources: AsyncDisposableStack) {
  const { templateDate } = options;
  const { hostCacheBytes, diskCacheBytes, remoteCacheUrl, maxRetentionMs } = options;
  if (diskCacheBytes && !options.dataDirectory) throw new SetupError('--disk-cache requires --data-dir.');
  const dataDirectory = options.dataDirectory
    ? new DataDirectory(options.dataDirectory, (fd) => requireAddon().tryLock(fd), maxRetentionMs)
    : undefined;
  if (dataDirectory) resources.adopt(dataDirectory, closeResource);
  const recorder = options.tracePath ? await TraceRecorder.open(options.tracePath) : undefined;
  if (recorder) resources.adopt(recorder, closeResource);
  const { name, directory, commit, cudaNotes } = await downloadModel(options);
  const { engine, description, restoreLeases } = await (options.startEngine ?? startEngine)({
    runner: {
      ...options.runner,
      directory,
      commit,
      publishesKvEvents: Boolean(options.kvEvents || options.kvEventsTo),
      reservedHostBytes: options.embeddings || options.semanticCache ? EMBEDDER_BYTES : 0,
    },
    runnerModule: options.runnerModule,
    onLoadProgress: options.onLoadProgress,
    prefixCache: options.prefixCache ?? true,
    eviction: options.eviction,
    admission: options.admission,
    speculation: options.speculation ?? true,
    maxQueue: options.maxQueue ?? SERVER_DEFAULTS.maxQueue,
    maxBatchTokens: options.maxBatchTokens,
    maxBatchSequences: options.maxBatchSequences,
    leaseShare: options.leaseShare,
    tenantLeaseShare: options.tenantLeaseShare,
    tiers: {
      hostCacheBytes,
      dataDirectory: options.dataDirectory,
      diskCacheBytes,
      remoteCacheUrl,
      loadMarginMs: options.loadMarginMs,
    },
    maxRetentionMs,
  });
  resources.adopt(engine, closeResource);
  const { maxModelLength, vocabularySize } = engine.limits;
  const tokenizer = await loadTokenizer(directory, { ...options, maxModelLength, vocabularySize });
  resources.adopt(tokenizer, closeResource);
  // Cached encodings have no timestamp, so `maxRetentionMs` clears them all periodically.
  if (maxRetentionMs)
    resources.use(scheduleSweeps([{ sweep: () => tokenizer.clearCache() }], Math.min(maxRetentionMs, DAY_MS)));
  const [servedName = name, ...aliases] = [options.servedModelName ?? []].flat();
  const metrics = new Metrics(engine, servedName);
  metrics.registerTierMetrics(engine, () => dataDirectory?.recordFailureCount ?? 0);
  const defaults = readGenerationDefaults(directory, { ...options, configOverrides: options.runner?.configOverrides });
  const model = new ServedModel({
    name: servedName,
    aliases,
    seed: options.seed,
    ignoresPriority: options.schedulingPolicy === 'fcfs',
    engine,
    tokenizer,
    defaults,
    now: options.now ?? Date.now,
    emulatesVendorUsage: options.usage === 'vendor',
    namedCacheStore: dataDirectory?.openRecordStore('named-caches'),
    templateDate,
    maxRetentionMs,
  });
  resources.adopt(model, closeResource);
  validateCapacity(model, options);
  model.addObserver(metrics);
  if (recorder) model.addObserver(recorder);
  const publisher = await publishKvEvents(engine, model.name, options);
  if (publisher) resources.adopt(publisher, closeResource);
  const runnerDescription = { ...description, notes: [...description.notes, ...cudaNotes] };
  const checkpoint = readCheckpointSummary(directory);
  return { model, checkpoint, engine, metrics, dataDirectory, restoreLeases, runnerDescription };
}
