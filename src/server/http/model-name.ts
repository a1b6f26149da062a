import type { FastifyRequest } from 'fastify';
import { quoteValue } from '../../common/errors.ts';
import { ApiError } from './api-error.ts';
import type { AppState } from './app-state.ts';

/** With `--strict-model-name`, throws a 404 unless `name` is empty or one of `servedNames`, in the request's dialect. */
export function validateModelName(
  request: FastifyRequest,
  { model, strictModelName }: Pick<AppState, 'model' | 'strictModelName'>,
  name: unknown,
  servedNames = model.names,
): void {
  if (!strictModelName || typeof name !== 'string' || name === '') return;
  // A client that lists models through Ollama's API may send the tagged name to any route.
  const spellings = [name, name.replace(/:latest$/, ''), request.server.getDialect(request).toServedName?.(name)];
  if (servedNames.some((servedName) => spellings.includes(servedName))) return;
  const message = `The model ${quoteValue(name)} does not exist. This server has: ${servedNames.join(', ')}.`;
  throw new ApiError('model_not_found', message, 'model');
}
