// Every setting of `reprise serve` and of the library. `npm run docs:flags` writes docs/configuration.md's table from it.
import { formatBytes } from '../../common/format.ts';
import { ADMISSION_POLICY_NAMES, DEFAULT_ADMISSION_POLICY } from '../../engine/scheduler/admission-policy.ts';
import { RESPONSE_CACHE_DEFAULTS } from '../../generation/response-cache/settings.ts';
import { DEFAULT_EVICTION_POLICY, EVICTION_POLICY_NAMES } from '../../kv-cache/eviction/create-eviction-policy.ts';
import { DEFAULT_LEASE_SHARE } from '../../kv-cache/leases/lease-admission-controller.ts';
import { DEFAULT_DISK_CACHE_BYTES } from '../../kv-cache/offload/tier.ts';
import { RUNNER_SCHEMA } from './runner-schema.ts';
import { SCHEDULING_POLICIES, SERVER_DEFAULTS, type ServerSettings, USAGE_MODES } from './server-options.ts';
import type { ConfigSchema, Setting } from './setting.ts';
import {
  booleanSwitch,
  byteSize,
  byteSizeOrOff,
  directoryPath,
  duration,
  existingFile,
  fraction,
  generationConfigSource,
  gitRevision,
  hostNames,
  integerInRange,
  isoDate,
  jsonObject,
  nonEmptyString,
  oneOf,
  origins,
  redisUrl,
  tokenCount,
  zeroMqAddress,
} from './value-types.ts';

export const SERVER_SCHEMA: ConfigSchema<ServerSettings> = {
  host: {
    flag: '--host <address>',
    description: 'address to listen on',
    type: nonEmptyString,
    defaultText: SERVER_DEFAULTS.host,
    isHttpOnly: true,
  },
  port: {
    flag: '--port <number>',
    description: 'port to listen on, or 0 for any free port',
    type: integerInRange(0, 65_535),
    defaultText: SERVER_DEFAULTS.port,
    isHttpOnly: true,
  },
  allowedHosts: {
    flag: '--allowed-hosts <names>',
    description: 'comma-separated host names, besides loopback, to accept in Host and Origin headers',
    type: hostNames,
    isHttpOnly: true,
  },
  allowedOrigins: {
    flag: '--allowed-origins <origins>',
    description: 'origins whose web pages may call the server (CORS), comma-separated or in a JSON list, or *',
    type: origins,
    docsLink: '#network-access',
    isHttpOnly: true,
  },
  allowUnauthenticated: {
    flag: '--allow-unauthenticated',
    description: 'listen beyond loopback without API keys',
    type: booleanSwitch,
    isHttpOnly: true,
  },
  servedModelName: {
    flag: '--served-model-name <name...>',
    description: 'model names in /v1/models; responses have the first',
    type: nonEmptyString,
    defaultText: "the model's own",
  },
  strictModelName: {
    flag: '--strict-model-name',
    description: 'respond with 404 to a request that names another model',
    type: booleanSwitch,
    docsLink: '#model-names',
    isHttpOnly: true,
  },
  revision: {
    flag: '--revision <name>',
    description: 'branch, tag or commit of a Hub model',
    type: gitRevision,
    defaultText: 'main',
    docsLink: '#revisions',
  },
  downloadDirectory: {
    flag: '--download-dir <directory>',
    description: "cache directory for the model, in Hugging Face's layout",
    type: directoryPath,
    defaultText: "the Hub client's cache",
  },
  generationConfig: {
    flag: '--generation-config <source>',
    description: 'source of the sampling defaults: auto (the checkpoint), vllm (none) or a directory',
    type: generationConfigSource,
    defaultText: 'auto',
  },
  generationOverrides: {
    flag: '--override-generation-config <json>',
    description: 'sampling defaults, and max_new_tokens as a limit for every request',
    type: jsonObject,
    docsLink: '#sampling-defaults',
  },
  seed: {
    flag: '--seed <number>',
    description: 'make the samples of requests without a seed repeat at each start',
    type: integerInRange(0, 2 ** 32 - 1),
    docsLink: '#sampling-defaults',
  },
  defaultTemplateArguments: {
    flag: '--default-chat-template-kwargs <json>',
    description: 'chat template variables, for requests that do not set them',
    type: jsonObject,
  },
  chatTemplatePath: {
    flag: '--chat-template <file>',
    description: 'Jinja chat template',
    type: existingFile,
    defaultText: "the model's own",
    docsLink: 'prompts.md',
  },
  templateDate: {
    flag: '--template-date <date>',
    description: 'date, as YYYY-MM-DD, that chat templates print; a fixed one keeps prefixes valid past midnight',
    type: isoDate,
    defaultText: 'today',
  },
  maxQueue: {
    flag: '--max-queue <count>',
    description: 'maximum waiting requests before the next gets 429; each prompt of a list counts',
    type: integerInRange(1),
    defaultText: SERVER_DEFAULTS.maxQueue,
  },
  maxBatchTokens: {
    flag: '--step-tokens <count>',
    description: 'maximum tokens in one forward pass; fewer lowers inter-token latency during a long prefill',
    type: tokenCount(1),
    defaultText: 'set by the device',
    docsLink: 'scheduling.md',
  },
  maxBatchSequences: {
    flag: '--max-num-seqs <count>',
    description: "maximum sequences that run at once, up to the device's limit",
    type: integerInRange(1),
    defaultText: 'set by the device',
  },
  schedulingPolicy: {
    flag: '--scheduling-policy <name>',
    description: "priority orders a tenant's requests by their priority field, and fcfs ignores it",
    type: oneOf(SCHEDULING_POLICIES),
    defaultText: 'priority',
    docsLink: 'scheduling.md#priority',
  },
  admission: {
    flag: '--admission <name>',
    description:
      "working-set favors cached sessions and prevents thrashing, and arrival admits a tenant's requests in order",
    type: oneOf(ADMISSION_POLICY_NAMES),
    defaultText: DEFAULT_ADMISSION_POLICY,
    docsLink: 'scheduling.md#working-set-admission',
  },
  prefixCache: {
    flag: '--no-prefix-cache',
    description: 'disable prefix caching',
    type: booleanSwitch,
    enableDescription: 'enable prefix caching, as by default',
  },
  eviction: {
    flag: '--eviction <name>',
    description: `eviction policy: ${EVICTION_POLICY_NAMES.join(', ')}`,
    type: oneOf(EVICTION_POLICY_NAMES),
    defaultText: DEFAULT_EVICTION_POLICY,
    docsLink: 'eviction.md',
  },
  tracePath: {
    flag: '--trace-file <file>',
    description: 'append a text-free line for each request, for `reprise simulate`',
    type: nonEmptyString,
    docsLink: 'eviction.md',
  },
  speculation: {
    flag: '--no-speculation',
    description: 'disable speculative decoding',
    type: booleanSwitch,
    docsLink: 'scheduling.md',
  },
  hostCacheBytes: {
    flag: '--host-cache <size>',
    description: 'host memory for KV pages evicted from a GPU, such as 32GiB, or off',
    type: byteSizeOrOff,
    defaultText: 'from the free memory on CUDA, otherwise off',
    docsLink: 'tiers.md',
  },
  dataDirectory: {
    flag: '--data-dir <directory>',
    description: 'persist prefixes, leases, named caches and stored responses here',
    type: directoryPath,
    docsLink: 'tiers.md',
  },
  diskCacheBytes: {
    flag: '--disk-cache <size>',
    description: 'capacity for prefixes in the data directory',
    type: byteSize,
    defaultText: formatBytes(DEFAULT_DISK_CACHE_BYTES),
    docsLink: 'tiers.md',
  },
  remoteCacheUrl: {
    flag: '--remote-cache <url>',
    description: 'Redis or Valkey server that replicas share',
    type: redisUrl,
    docsLink: 'tiers.md',
  },
  maxRetentionMs: {
    flag: '--max-retention <time>',
    description: "maximum time that a prompt's state is kept after its last use, such as 24h",
    type: duration,
    docsLink: 'tiers.md',
  },
  responseCache: {
    flag: '--response-cache',
    description: 'replay responses to identical deterministic requests',
    type: booleanSwitch,
    docsLink: 'response-caches.md',
  },
  semanticCache: {
    flag: '--semantic-cache',
    description: 'let a request opt in to the response to a similar question; implies --embeddings',
    type: booleanSwitch,
    docsLink: 'response-caches.md',
  },
  semanticThreshold: {
    flag: '--semantic-threshold <cosine>',
    description: 'minimum cosine similarity for a semantic cache hit',
    type: fraction,
    defaultText: RESPONSE_CACHE_DEFAULTS.threshold,
  },
  responseCacheBytes: {
    flag: '--response-cache-memory <size>',
    description: "capacity for each tenant's cached responses",
    type: byteSize,
    defaultText: formatBytes(RESPONSE_CACHE_DEFAULTS.bytes),
  },
  responseCacheTtlMs: {
    flag: '--response-cache-ttl <time>',
    description: 'TTL of a cached response, such as 90s, 10m or 7d',
    type: duration,
    defaultText: `${RESPONSE_CACHE_DEFAULTS.ttlMs / 3_600_000}h`,
  },
  embeddings: {
    flag: '--embeddings',
    description: 'download Xenova/all-MiniLM-L6-v2 and serve /v1/embeddings',
    type: booleanSwitch,
    docsLink: 'response-caches.md',
    isHttpOnly: true,
  },
  usage: {
    flag: '--usage <name>',
    description: `whether responses report the real cached token counts or each vendor's: ${USAGE_MODES.join(', ')}`,
    type: oneOf(USAGE_MODES),
    defaultText: 'real',
    docsLink: 'prompt-caching.md',
  },
  leaseShare: {
    flag: '--lease-share <fraction>',
    description: 'fraction of the KV cache that leases may pin',
    type: fraction,
    defaultText: DEFAULT_LEASE_SHARE,
    docsLink: 'tenants.md',
  },
  tenantLeaseShare: {
    flag: '--tenant-lease-share <fraction>',
    description: "fraction of the KV cache that one tenant's leases may pin",
    type: fraction,
    defaultText: 'half of --lease-share, or all of it without tenants',
    docsLink: 'tenants.md',
  },
  partitionByCacheKey: {
    flag: '--partition-by-cache-key',
    description: 'share prefixes only between requests with the same prompt_cache_key',
    type: booleanSwitch,
  },
  publicPrefixPath: {
    flag: '--public-prefix <file>',
    description: 'request bodies whose prompts all tenants reuse',
    type: existingFile,
    docsLink: 'tenants.md',
  },
  openRouterRoutes: {
    flag: '--open-router-routes',
    description: "let routers read the model's name and load, and render prompts, without a key",
    type: booleanSwitch,
    docsLink: 'fleet.md',
    isHttpOnly: true,
  },
  kvEvents: {
    flag: '--kv-events <address>',
    description: "ZeroMQ address on which to publish KV events, with every tenant's token ids",
    type: zeroMqAddress,
    docsLink: 'fleet.md',
  },
  kvEventsTo: {
    flag: '--kv-events-to <address>',
    description: 'ZeroMQ address of a subscriber that listens for KV events',
    type: zeroMqAddress,
    docsLink: 'fleet.md',
  },
  kvEventsPod: {
    flag: '--kv-events-pod <name>',
    description: "this server's name in the topic of KV events",
    type: nonEmptyString,
    defaultText: 'the host name',
  },
  pricesPath: {
    flag: '--prices <file>',
    description: "JSON file of vendors' prices for the cost metrics",
    type: existingFile,
    docsLink: 'metrics.md',
    isHttpOnly: true,
  },
  requestLog: {
    flag: '--no-request-log',
    description: 'disable the JSON log line for each request',
    type: booleanSwitch,
    docsLink: 'metrics.md',
  },
  warmPath: {
    flag: '--warm <file>',
    description: 'request bodies to prefill and pin at start-up',
    type: existingFile,
    docsLink: 'warming.md',
  },
};

/** `readKeys` reads it, because REPRISE_API_KEYS holds the keys themselves and not a path. */
const API_KEYS_SETTING: Setting<string> = {
  flag: '--api-keys <file>',
  description: 'file of tenant:key lines, which turns authentication on',
  type: existingFile,
  docsLink: 'tenants.md',
};

/** `readKeys` reads it too. */
const API_KEY_SETTING: Setting<string> = {
  flag: '--api-key <key...>',
  description: 'keys of a single tenant, which turn authentication on; the first is also the operator key',
  type: nonEmptyString,
  docsLink: '#environment-variables',
};

export const ALL_SETTINGS = {
  ...SERVER_SCHEMA,
  ...RUNNER_SCHEMA,
  apiKey: API_KEY_SETTING,
  apiKeysPath: API_KEYS_SETTING,
};
