import type { IncomingMessage } from 'node:http';
import type { TSchema } from 'typebox';
import type { GenerationRequest } from '../../generation/generation.ts';
import type { ServedModel } from '../../generation/served-model.ts';
import type { ApiError } from '../http/api-error.ts';
import type { App, AppState } from '../http/app-state.ts';

export type RequestHead = Pick<IncomingMessage, 'url' | 'headers'>;

/** One vendor's API format. It only translates: bodies to `GenerationRequest`, and generation events to responses. */
export interface Dialect {
  /** Lowercase. It is also the `dialect` field of a saved request. */
  readonly name: string;
  /** Detects the dialect on shared and unknown routes. The dialect's own routes do not call it. */
  matchesRequest(request: RequestHead): boolean;
  /** Returns the body of an error response. */
  formatError(error: ApiError, requestId: string): object;
  /** Defined if the vendor's HTTP status can differ from `error.status`. */
  getErrorStatus?(error: ApiError): number;
  /** Sent with every response, in addition to `x-request-id`. */
  readonly requestIdHeader?: string;
  /** The whitespace that precedes a slow JSON response. Defaults to a line break. */
  readonly keepAlivePadding?: string;
  /** `GET /v1/models`. */
  formatModelList(model: ServedModel): object;
  /** `GET /v1/models/{id}`. Every `id` that passes `validateModelName` resolves to the served model. */
  formatModelCard(model: ServedModel, id: string): object;
  /** Removes the prefix or suffix that this dialect adds to a model's name. */
  toServedName?(name: string): string;
  /** The results of `formatError`, `formatModelList` and `formatModelCard`. */
  readonly schemas: Readonly<Record<'error' | 'modelList' | 'modelCard', TSchema>>;
  /** Hooks added here apply only to this dialect's routes, and run after authentication. */
  addRoutes(app: App, appState: AppState): void;
  /** Read generation request bodies that arrive without a route: for cache warming and `reprise explain`. */
  readonly savedRequestReaders: readonly SavedRequestReader[];
}

/** The server options that affect how a body is interpreted. */
export interface ReaderOptions {
  readonly partitionByCacheKey?: boolean;
}

/** Copies only the options, so that the result can be sent to another thread. */
export function getReaderOptions({ partitionByCacheKey }: ReaderOptions): ReaderOptions {
  return { partitionByCacheKey };
}

export interface SavedRequestReader {
  readonly schema: TSchema;
  /** Whether an unvalidated body has a field specific to this format. OpenAI's readers are tried last. */
  matchesBody(body: Readonly<Record<string, unknown>>): boolean;
  /** `body` must be valid under `schema`. Throws the same `ApiError` as the route. The caller sets `tenant`. */
  read(body: never, options: ReaderOptions): GenerationRequest;
}
