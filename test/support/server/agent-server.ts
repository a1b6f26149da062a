import OpenAI7 from 'openai';
import OpenAI6 from 'openai-6';
import { AGENT_TEMPLATE, startTestServer } from '../test-server.ts';

export const PARAMETERS = { type: 'object', properties: { city: { type: 'string' } } };
export const WEATHER = { name: 'weather', description: 'Looks outside', parameters: PARAMETERS };

/** A scripted model with tools and reasoning, a clock that only `advanceClock` moves, and openai 6 and 7 clients. */
export async function startAgentServer({ limits, ...options } = {}) {
  let nowMs = Date.UTC(2030, 0);
  const server = await startTestServer({
    scripted: true,
    chatTemplatePath: AGENT_TEMPLATE,
    limits: { maxModelLength: 4096, pageCount: 1024, ...limits },
    now: () => nowMs,
    ...options,
  });
  const clientOptions = { baseURL: `${server.url}/v1`, apiKey: 'unused', maxRetries: 0 };
  return {
    ...server,
    openAiClients: [
      [6, new OpenAI6(clientOptions)],
      [7, new OpenAI7(clientOptions)],
    ],
    advanceClock: (elapsedMs) => (nowMs += elapsedMs),
    getLastPrompt: () => server.model.decodeRawText(server.submitted.at(-1).promptTokenIds),
  };
}
