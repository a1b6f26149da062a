import Type, { type TSchema } from 'typebox';
import type { GenerationRequest } from '../../generation/generation.ts';
import { getEngineLoad } from '../../observability/metrics/vllm-metrics.ts';
import type { App, AppState } from '../http/app-state.ts';
import type { Audience } from '../http/authentication.ts';
import { type RouteBodyReader, readBody } from '../http/read-body.ts';
import { CHAT_READER } from '../openai/chat-completions.ts';
import { COMPLETIONS_READER } from '../openai/text-completions.ts';
import { getReaderOptions, type ReaderOptions } from '../protocol/dialect.ts';
import { Count, TokenIds } from '../protocol/response-schema.ts';
import { PrometheusResponse } from './operator-routes.ts';

const ModelInfo = Type.Object({ served_model_name: Type.String() });
const SglangLoad = Type.Array(Type.Object({ num_tokens: Count }));
const SmgLoads = Type.Object({
  dp_rank_count: Count,
  loads: Type.Array(
    Type.Object({
      dp_rank: Count,
      num_running_reqs: Count,
      num_waiting_reqs: Count,
      num_total_reqs: Count,
      num_used_tokens: Count,
      max_total_num_tokens: Count,
      token_usage: Type.Number(),
    }),
  ),
});
const RenderedPrompt = Type.Object({ token_ids: TokenIds });

/** Routes for load balancers, in SGLang's and vLLM's formats. Routers send no API key: see `openRouterRoutes`. */
export function addRouterRoutes(app: App, appState: AppState): void {
  const { model, engine, metrics, openRouterRoutes } = appState;
  function createRouteOptions<Response>(audience: Audience, summary: string, response: Response, schema?: object) {
    return {
      config: { audience: openRouterRoutes ? 'anyone' : audience },
      schema: { summary, response: { 200: response }, ...schema, ...(openRouterRoutes && { security: [] }) },
    } as const;
  }

  // Given a `model_path`, SGLang's router would download a tokenizer that it does not need.
  for (const path of ['/server_info', '/model_info']) {
    app.get(path, createRouteOptions('tenantsAndOperator', "Report the model's name", ModelInfo), async () => ({
      served_model_name: model.name,
    }));
  }
  app.get(
    '/metrics/load',
    createRouteOptions('operator', 'The load gauges only', PrometheusResponse),
    (_request, reply) => {
      reply.type(metrics.contentType);
      return metrics.loadRegistry.metrics();
    },
  );
  app.get('/get_load', createRouteOptions('operator', 'The load, for sglang-router', SglangLoad), async () => [
    { num_tokens: getEngineLoad(engine).usedTokens },
  ]);
  app.get('/v1/loads', createRouteOptions('operator', 'The load, for SMG', SmgLoads), async () => {
    const { running, waiting, usedTokens, capacityTokens, usage } = getEngineLoad(engine);
    const counts = { num_running_reqs: running, num_waiting_reqs: waiting, num_total_reqs: running + waiting };
    const tokens = { num_used_tokens: usedTokens, max_total_num_tokens: capacityTokens, token_usage: usage };
    return { dp_rank_count: 1, loads: [{ dp_rank: 0, ...counts, ...tokens }] };
  });

  function addRenderRoute<Schema extends TSchema>(
    path: string,
    reader: RouteBodyReader<Schema, GenerationRequest, ReaderOptions>,
    responseSchema: TSchema,
    formatBody: (rendered: object[]) => unknown,
  ): void {
    const options = createRouteOptions('tenants', "Return a request's prompt token ids", responseSchema, {
      body: reader.schema,
    });
    app.post(`${path}/render`, options, async (request) => {
      const { tenant } = request;
      const { prompts, cacheScope } = (await readBody(request, appState, reader, getReaderOptions(appState))).value;
      const tokens = await Promise.all(prompts.map((prompt) => model.tokenize(prompt, { tenant, cacheScope })));
      return formatBody(tokens.map((ids) => ({ token_ids: ids })));
    });
  }
  addRenderRoute('/v1/completions', COMPLETIONS_READER, Type.Array(RenderedPrompt), (rendered) => rendered);
  addRenderRoute('/v1/chat/completions', CHAT_READER, RenderedPrompt, ([rendered]) => rendered);
}
