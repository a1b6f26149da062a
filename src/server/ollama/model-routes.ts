import Type, { type Static } from 'typebox';
import type { ServedModel } from '../../generation/served-model.ts';
import { ApiError } from '../http/api-error.ts';
import type { App, AppState } from '../http/app-state.ts';
import { validateModelName } from '../http/model-name.ts';
import { formatNdjsonFrame } from '../http/ndjson.ts';
import { type RouteBodyReader, readBody } from '../http/read-body.ts';
import { OptionalString } from '../protocol/schema.ts';
import { type ModelDetails, ProcessResponse, ShowResponse, TagsResponse } from './response-schemas.ts';

/** The Ollama release whose API this dialect follows. Clients compare it with the oldest that they support. */
const OLLAMA_VERSION = '0.40.0';
/** The model stays loaded until the server stops. */
const EXPIRY_TIME = '2262-01-01T00:00:00.000Z';
const MANAGEMENT_PATHS = ['/api/create', '/api/copy', '/api/push', '/api/delete', '/api/blobs/:digest'];

/** `name` is the deprecated spelling of `model`. */
const ModelBody = Type.Object({ model: OptionalString, name: OptionalString });

export const OLLAMA_MODEL_READER: RouteBodyReader<typeof ModelBody, string | undefined> = {
  name: 'ollamaModel',
  schema: ModelBody,
  read: ({ model, name }) => model || name || undefined,
};

/** Clients append Ollama's default tag to a name before they look it up in /api/tags. */
export function getTaggedName(name: string): string {
  return name.includes(':') ? name : `${name}:latest`;
}

export function isServedName({ names }: ServedModel, name: string | null | undefined): boolean {
  return names.some((servedName) => name === servedName || name === getTaggedName(servedName));
}

export function addModelRoutes(app: App, appState: AppState): void {
  const { model, checkpoint } = appState;
  const details = formatDetails(appState);
  const { byteCount: size, digest } = checkpoint;
  const listings = model.names.map(getTaggedName).map((name) => ({ name, model: name, size, digest, details }));
  const metadata = {
    modified_at: new Date(checkpoint.modifiedMs).toISOString(),
    capabilities: listCapabilities(model),
  };
  const describeRoute = <Response>(summary: string, response: Response, schema?: object) => ({
    schema: { summary: `Ollama: ${summary}`, response: { 200: response }, ...schema },
  });

  app.get(
    '/api/version',
    describeRoute('report the API version', Type.Object({ version: Type.String() })),
    async () => ({
      version: OLLAMA_VERSION,
    }),
  );
  app.get('/api/tags', describeRoute('list the model', TagsResponse), async () => ({
    models: listings.map((listing) => ({ ...listing, ...metadata })),
  }));
  app.get('/api/ps', describeRoute('list the loaded model', ProcessResponse), async () => {
    const size_vram = appState.runnerDescription.device === 'cpu' ? 0 : size;
    const state = { expires_at: EXPIRY_TIME, size_vram, context_length: model.maxModelLength };
    return { models: listings.map((listing) => ({ ...listing, ...state })) };
  });
  app.post('/api/show', describeRoute('describe the model', ShowResponse, { body: ModelBody }), async (request) => {
    const { value: name } = await readBody(request, appState, OLLAMA_MODEL_READER, undefined);
    validateModelName(request, appState, name);
    return { ...formatModelCard(appState), details, ...metadata };
  });

  const PullResponse = Type.Unsafe<string>(Type.Object({ status: Type.Literal('success') }));
  const pullOptions = describeRoute('confirm that the served model is present', PullResponse, { body: ModelBody });
  app.post('/api/pull', pullOptions, async (request, reply) => {
    const { value: name } = await readBody(request, appState, OLLAMA_MODEL_READER, undefined);
    if (!isServedName(model, name)) await rejectManagement();
    return reply.type('application/json').send(formatNdjsonFrame({ status: 'success' }));
  });
  for (const url of MANAGEMENT_PATHS) {
    // `onRequest` rejects an upload before its body is read.
    const schema = { hide: true, response: { 200: Type.Never() } };
    app.route({ method: ['POST', 'DELETE'], url, schema, onRequest: rejectManagement, handler: rejectManagement });
  }

  async function rejectManagement(): Promise<never> {
    const message = `This server does not manage models: it serves only "${model.name}". To serve another, run 'reprise serve MODEL'.`;
    throw new ApiError('invalid_request', message);
  }
}

function listCapabilities({ tokenizerMetadata }: ServedModel): Static<typeof ShowResponse>['capabilities'] {
  const { infillFormat, templateCapabilities } = tokenizerMetadata;
  return [
    'completion',
    'tools',
    ...(infillFormat ? ['insert' as const] : []),
    ...(templateCapabilities.reasoningSyntax ? ['thinking' as const] : []),
  ];
}

function formatDetails({ model, checkpoint }: AppState): Static<typeof ModelDetails> {
  const { modelType, parameterCount, weightType } = checkpoint;
  return {
    parent_model: '',
    format: 'safetensors',
    family: modelType,
    families: [modelType],
    parameter_size: parameterCount ? formatParameterCount(parameterCount) : '',
    quantization_level: weightType.toUpperCase(),
    context_length: model.maxModelLength,
  };
}

function formatParameterCount(count: number): string {
  return count >= 1e9 ? `${(count / 1e9).toFixed(1)}B` : `${(count / 1e6).toFixed(2)}M`;
}

function formatModelCard({ model, checkpoint }: AppState) {
  const { templateConfig, infillFormat } = model.tokenizerMetadata;
  // Continue detects features by searching the template for the variables of Ollama's Go templates.
  const featureComment = `{# Supports .Tools${infillFormat ? ' .Suffix' : ''} #}`;
  return {
    parameters: `num_ctx ${model.maxModelLength}`,
    template: featureComment + (templateConfig.sources.get('default') ?? ''),
    model_info: {
      'general.architecture': checkpoint.modelType,
      'general.basename': model.name,
      'general.parameter_count': checkpoint.parameterCount,
      [`${checkpoint.modelType}.context_length`]: model.maxModelLength,
    },
    serving_context_length: model.maxModelLength,
  };
}
