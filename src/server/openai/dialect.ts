import type { ServedModel } from '../../generation/served-model.ts';
import type { Dialect } from '../protocol/dialect.ts';
import { addChatCompletionRoute, SAVED_CHAT_READER } from './chat-completions.ts';
import { formatOpenAiError } from './error.ts';
import { SAVED_INFILL_READER } from './infill-request.ts';
import { addInfillRoute } from './infill-route.ts';
import { OpenAiError, OpenAiModel, OpenAiModelList } from './response-schemas.ts';
import { SAVED_RESPONSES_READER } from './responses/request.ts';
import { addResponsesRoutes } from './responses/routes.ts';
import { addTextCompletionRoute, SAVED_COMPLETIONS_READER } from './text-completions.ts';
import { addTokenizerRoutes } from './tokenizer-routes.ts';

function formatModelCard({ name, names, maxModelLength }: ServedModel, requestedId: string): object {
  const created = Math.floor(performance.timeOrigin / 1000);
  const id = names.includes(requestedId) ? requestedId : name;
  return { id, object: 'model', created, owned_by: 'reprise', max_model_len: maxModelLength };
}

export const openAiDialect: Dialect = {
  name: 'openai',
  matchesRequest: () => true,
  formatError: formatOpenAiError,
  formatModelList: (model) => ({ object: 'list', data: model.names.map((name) => formatModelCard(model, name)) }),
  formatModelCard,
  schemas: { error: OpenAiError, modelList: OpenAiModelList, modelCard: OpenAiModel },
  addRoutes(app, appState) {
    addChatCompletionRoute(app, appState);
    addTextCompletionRoute(app, appState);
    addInfillRoute(app, appState);
    addResponsesRoutes(app, appState);
    addTokenizerRoutes(app, appState);
  },
  savedRequestReaders: [SAVED_CHAT_READER, SAVED_RESPONSES_READER, SAVED_INFILL_READER, SAVED_COMPLETIONS_READER],
};
