import { randomUUID } from 'node:crypto';
import Fastify from 'fastify';
import Type, { type TSchema } from 'typebox';
import { LIMITS } from '../generation/limits.ts';
import { DIALECTS, detectDialect } from './dialects.ts';
import { ApiError, createErrorHandler, getRequestIdHeaders } from './http/api-error.ts';
import type { App, AppState } from './http/app-state.ts';
import { type AuthenticationKeys, createAuthenticationHook } from './http/authentication.ts';
import { addCors } from './http/cors.ts';
import { createHostValidationHook } from './http/host-validation.ts';
import { validateModelName } from './http/model-name.ts';
import { TenantMemoryLimiter } from './http/tenant-memory-limiter.ts';
import { truncateOversizedAttachments } from './http/truncate-attachments.ts';
import type { Dialect, RequestHead } from './protocol/dialect.ts';
import { getValidator } from './protocol/schema.ts';
import { addCacheRoutes } from './routes/cache-routes.ts';
import { addDashboardAssetRoutes } from './routes/dashboard-asset-routes.ts';
import { addDashboardDataRoutes } from './routes/dashboard-data-routes.ts';
import { addEmbeddingRoutes } from './routes/embedding-routes.ts';
import { addExplainRoutes } from './routes/explain-routes.ts';
import { addOpenApi } from './routes/openapi.ts';
import { addOperatorRoutes } from './routes/operator-routes.ts';
import { addRouterRoutes } from './routes/router-routes.ts';

/**
 * If `allowedHosts` is given, the Host and Origin headers must name one of them or a loopback address.
 * `allowedOrigins` get CORS headers, and pass the Origin check.
 */
export async function createApp(
  appState: AppState,
  keys: AuthenticationKeys,
  allowedHosts?: readonly string[],
  allowedOrigins?: readonly string[],
): Promise<App> {
  const app: App = Fastify({
    bodyLimit: LIMITS.bodyBytes,
    genReqId: () => randomUUID(),
    frameworkErrors: createErrorHandler(detectDialect, appState.rejections),
  }).withTypeProvider();
  app.setValidatorCompiler(({ schema, httpPart }) => {
    const validate = getValidator(schema);
    // The body stays a Buffer until the route calls `readBody`, which reuses this compiled validator.
    return httpPart === 'body' ? () => true : validate;
  });
  // Fastify's schema-based serializer silently drops and coerces fields, and compiles every schema at start-up.
  // The tests validate responses against their schemas instead.
  app.setSerializerCompiler(() => JSON.stringify);
  app.removeAllContentTypeParsers();
  app.addContentTypeParser('application/json', { parseAs: 'buffer' }, (_request, body, done) => done(null, body));
  app.decorateRequest('bodyFingerprint', undefined);
  app.decorateRequest('tenant', '');
  app.decorateRequest('isOperator', false);
  app.setErrorHandler(createErrorHandler(detectDialect, appState.rejections));
  app.setNotFoundHandler(async ({ method, url }) => {
    throw new ApiError('not_found', `There is no route ${method} ${url.split('?')[0]}.`);
  });
  if (allowedHosts) app.addHook('onRequest', createHostValidationHook(allowedHosts, allowedOrigins));
  if (allowedOrigins?.length) await addCors(app, allowedOrigins);
  app.addHook('onRequest', createAuthenticationHook(keys));
  new TenantMemoryLimiter().addHooks(app);
  app.addHook('preParsing', truncateOversizedAttachments);
  setErrorSchema(app, Type.Union(DIALECTS.map(({ schemas }) => schemas.error)));
  await addOpenApi(app);
  addRouteGroup(app, appState, detectDialect, (group) => addSharedRoutes(group, appState));
  for (const dialect of DIALECTS) {
    const getDialect = () => dialect;
    addRouteGroup(app, appState, getDialect, (group) => {
      setErrorSchema(group, dialect.schemas.error);
      dialect.addRoutes(group, appState);
    });
  }
  await app.ready();
  return app;
}

declare module 'fastify' {
  interface FastifyInstance {
    /** Set on each route group. */
    getDialect(request: RequestHead): Dialect;
  }
}

function addRouteGroup(
  app: App,
  { rejections }: AppState,
  getDialect: (request: RequestHead) => Dialect,
  addRoutes: (group: App) => void,
): void {
  app.register(async (group: App) => {
    group.setErrorHandler(createErrorHandler(getDialect, rejections));
    group.decorate('getDialect', getDialect);
    group.addHook('onRequest', async (request, reply) => {
      reply.headers(getRequestIdHeaders(getDialect(request), request.id));
    });
    addRoutes(group);
  });
}

/** Declares `errorSchema` for every status but 200, on the routes added to `app` afterwards. */
function setErrorSchema(app: App, errorSchema: TSchema): void {
  const errorResponse = { description: 'An error', content: { 'application/json': { schema: errorSchema } } };
  app.addHook('onRoute', (route) => {
    route.schema = { ...route.schema, response: { ...(route.schema?.response as object), default: errorResponse } };
  });
}

function addSharedRoutes(app: App, appState: AppState): void {
  addOperatorRoutes(app, appState);
  addRouterRoutes(app, appState);
  addCacheRoutes(app, appState);
  addExplainRoutes(app, appState);
  addDashboardDataRoutes(app, appState);
  addDashboardAssetRoutes(app);
  addEmbeddingRoutes(app, appState);
  addModelRoutes(app, appState);
}

/** All three vendors use these paths, so the response format depends on the dialect of the request. */
function addModelRoutes(app: App, appState: AppState): void {
  const { model } = appState;
  const describeResponse = (name: 'modelList' | 'modelCard') => ({
    200: Type.Unsafe<object>(Type.Union(DIALECTS.map(({ schemas }) => schemas[name]))),
  });
  app.get(
    '/v1/models',
    { schema: { summary: "List the model, in the caller's dialect", response: describeResponse('modelList') } },
    async (request) => detectDialect(request).formatModelList(model),
  );
  app.get<{ Params: { '*': string } }>(
    '/v1/models/*',
    { schema: { summary: 'Describe the model', response: describeResponse('modelCard') } },
    async (request) => {
      validateModelName(request, appState, request.params['*']);
      return detectDialect(request).formatModelCard(model, request.params['*']);
    },
  );
}
