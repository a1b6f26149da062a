import Type from 'typebox';
import { quoteValue } from '../../common/errors.ts';
import { MAX_STORED_EXPLANATIONS } from '../../observability/explain/explanation-store.ts';
import { ApiError } from '../http/api-error.ts';
import type { App, AppState } from '../http/app-state.ts';
import { CauseReportResponse, ExplanationResponse, RecentRequestsResponse } from './explain-schemas.ts';

const DEFAULT_LIMIT = 100;
const IntegerParameter = Type.Optional(Type.String({ pattern: '^\\d{1,15}$' }));

/** Explanations quote prompts, so only their own tenant can read them. The operator cannot. */
export function addExplainRoutes(app: App, { explainer }: AppState): void {
  const querystring = Type.Object({ after: IntegerParameter, limit: IntegerParameter });
  const listSchema = { summary: 'Explain recent requests', querystring, response: { 200: RecentRequestsResponse } };
  app.get('/cache/requests', { schema: listSchema }, ({ tenant, query }) =>
    explainer.listRecentRequests(tenant, Number(query.after ?? 0), Number(query.limit ?? DEFAULT_LIMIT)),
  );
  const schema = {
    summary: 'Explain what a request reused',
    params: Type.Object({ id: Type.String() }),
    response: { 200: ExplanationResponse },
  };
  app.get('/cache/requests/:id', { schema }, async ({ tenant, params }) => {
    const explanation = await explainer.getExplanation(tenant, params.id);
    if (explanation) return explanation;
    const message = `None of the last ${MAX_STORED_EXPLANATIONS} finished requests has the response id ${quoteValue(params.id)}.`;
    throw new ApiError('not_found', `${message} Response cache hits are not recorded.`);
  });
  const causesSchema = { summary: 'Rank the causes of cache misses', response: { 200: CauseReportResponse } };
  app.get('/cache/causes', { schema: causesSchema }, ({ tenant }) => explainer.getCauseReport(tenant));
}
