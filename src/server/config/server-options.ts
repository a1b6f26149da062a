import type { JsonObject } from '../../common/json/json-file.ts';
import type { AdmissionPolicyName } from '../../engine/scheduler/admission-policy.ts';
import type { startEngine } from '../../engine/start-engine.ts';
import type { loadEmbedder } from '../../generation/embedding/load-embedder.ts';
import type { ResponseCacheSettings } from '../../generation/response-cache/settings.ts';
import type { EvictionPolicyName } from '../../kv-cache/eviction/create-eviction-policy.ts';
import type { TierConfig } from '../../kv-cache/offload/tier.ts';
import { DEFAULT_MODEL, type DownloadProgress } from '../../model/locate-model.ts';
import type { KvEventSettings } from '../../observability/kv-events/publisher.ts';
import type { LoadProgress, RunnerOptions } from '../../runner/runner-options.ts';
import type { AuthenticationKeys } from '../http/authentication.ts';

export const SERVER_DEFAULTS = { model: DEFAULT_MODEL, host: '127.0.0.1', port: 8000, maxQueue: 1024 } as const;

export const USAGE_MODES = ['real', 'vendor'] as const;
export const SCHEDULING_POLICIES = ['priority', 'fcfs'] as const;

/** The operator's settings. docs/configuration.md describes each. */
export interface ServerSettings extends KvEventSettings, ResponseCacheSettings, TierConfig {
  readonly host?: string;
  /** 0 selects any free port. */
  readonly port?: number;
  readonly allowedHosts?: readonly string[];
  readonly allowUnauthenticated?: boolean;
  readonly allowedOrigins?: readonly string[];
  /** Responses have the first name. */
  readonly servedModelName?: string | readonly string[];
  readonly strictModelName?: boolean;
  readonly revision?: string;
  readonly downloadDirectory?: string;
  readonly generationConfig?: string;
  readonly generationOverrides?: JsonObject;
  readonly seed?: number;
  readonly defaultTemplateArguments?: JsonObject;
  readonly chatTemplatePath?: string;
  readonly templateDate?: string;
  readonly prefixCache?: boolean;
  readonly eviction?: EvictionPolicyName;
  readonly tracePath?: string;
  readonly speculation?: boolean;
  readonly maxQueue?: number;
  readonly maxBatchTokens?: number;
  readonly maxBatchSequences?: number;
  readonly admission?: AdmissionPolicyName;
  readonly schedulingPolicy?: (typeof SCHEDULING_POLICIES)[number];
  readonly usage?: (typeof USAGE_MODES)[number];
  readonly leaseShare?: number;
  readonly tenantLeaseShare?: number;
  readonly partitionByCacheKey?: boolean;
  readonly publicPrefixPath?: string;
  readonly warmPath?: string;
  readonly pricesPath?: string;
  /** Whether `reprise serve` prints the request log. */
  readonly requestLog?: boolean;
  readonly openRouterRoutes?: boolean;
}

export type RunnerSettings = Omit<RunnerOptions, 'directory' | 'commit'>;

export interface ServerOptions extends ServerSettings, AuthenticationKeys {
  /** A Hub id, a directory, or a name from the catalog. */
  readonly model?: string;
  /** Passed to the runner unchanged. */
  readonly runner?: RunnerSettings;
  readonly onProgress?: (progress: DownloadProgress) => void;
  readonly onLoadProgress?: (progress: LoadProgress) => void;
  /** Receives a line of JSON for each request. */
  readonly writeLog?: (line: string) => void;
  /** The remaining options are for tests and benchmarks. */
  readonly runnerModule?: string;
  readonly startEngine?: typeof startEngine;
  readonly loadEmbedder?: typeof loadEmbedder;
  readonly keepAliveMs?: number;
  /** Returns Unix time in milliseconds. */
  readonly now?: () => number;
}
