import Type from 'typebox';
import type { App, AppState } from '../http/app-state.ts';
import { describeTextResponse, SuccessResponse } from '../protocol/response-schema.ts';

const HealthResponse = Type.Object({ status: Type.Literal('ok') });
export const PrometheusResponse = describeTextResponse('text/plain', 'The Prometheus text format');

export function addOperatorRoutes(app: App, { metrics, explainer, resetCache }: AppState): void {
  const healthSchema = { summary: 'Report readiness', security: [], response: { 200: HealthResponse } };
  app.get('/health', { config: { audience: 'anyone' }, schema: healthSchema }, async () => ({ status: 'ok' }) as const);
  // Even aggregate metrics would reveal to one tenant that another tenant's prompt was reused.
  const config = { audience: 'operator' } as const;
  const metricsSchema = { summary: 'Prometheus metrics', response: { 200: PrometheusResponse } };
  app.get('/metrics', { config, schema: metricsSchema }, async (_request, reply) => {
    await explainer.flush();
    reply.type(metrics.contentType);
    return metrics.render();
  });
  const resetSchema = {
    summary: "Delete every tenant's cached prefixes and leases",
    response: { 200: SuccessResponse },
  };
  // Load generators call vLLM's path or SGLang's.
  for (const path of ['/reset_prefix_cache', '/flush_cache']) {
    app.post(path, { config, schema: resetSchema }, async () => {
      await resetCache();
      return { success: true } as const;
    });
  }
}
