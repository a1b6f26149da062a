import type { TypeBoxTypeProvider } from '@fastify/type-provider-typebox';
import type {
  FastifyBaseLogger,
  FastifyInstance,
  RawReplyDefaultExpression,
  RawRequestDefaultExpression,
  RawServerDefault,
} from 'fastify';
import type { CacheAdmin, Engine } from '../../engine/engine.ts';
import type { Embedder } from '../../generation/embedding/embedder.ts';
import type { LanguageModel } from '../../generation/language-model.ts';
import type { TenantRecords } from '../../generation/records/tenant-records.ts';
import type { ResponseCaches } from '../../generation/response-cache/response-caches.ts';
import type { ServedModel } from '../../generation/served-model.ts';
import type { CheckpointSummary } from '../../model/checkpoint-summary.ts';
import type { Explainer } from '../../observability/explain/explainer.ts';
import type { Metrics } from '../../observability/metrics/metrics.ts';
import type { RejectionLog } from '../../observability/metrics/rejection-log.ts';
import type { RunnerDescription } from '../../runner/runner-options.ts';
import type { ReaderOptions } from '../protocol/dialect.ts';

/** The dependencies and settings that all routes share. */
export interface AppState extends ReaderOptions {
  readonly model: ServedModel;
  /** `model`, wrapped in the response cache if one is enabled. */
  readonly languageModel: LanguageModel;
  readonly checkpoint: CheckpointSummary;
  readonly runnerDescription: RunnerDescription;
  readonly engine: Engine & CacheAdmin;
  readonly metrics: Metrics;
  readonly rejections: RejectionLog;
  readonly explainer: Explainer;
  readonly records: TenantRecords;
  readonly responseCaches: ResponseCaches;
  /** Present only if embeddings or the semantic cache are enabled. */
  readonly embedder?: Embedder;
  /** `['']` if authentication is off. */
  readonly tenants: readonly string[];
  readonly keepAliveMs: number;
  readonly openRouterRoutes?: boolean;
  readonly strictModelName?: boolean;
  /** Clears every tenant's cached state. Public prefixes remain. */
  resetCache(): Promise<void>;
}

export type App = FastifyInstance<
  RawServerDefault,
  RawRequestDefaultExpression,
  RawReplyDefaultExpression,
  FastifyBaseLogger,
  TypeBoxTypeProvider
>;
