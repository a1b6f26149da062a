import { text } from 'node:stream/consumers';
import { startHttpServer } from '../http-server.ts';

export const formatSseEvent = (data) => `data: ${JSON.stringify(data)}\n\n`;

function tokenizePrompt({ prompt, messages }) {
  if (Array.isArray(prompt)) return prompt;
  return (prompt ?? messages.map(({ role, content }) => ` <${role}>${content}`).join('')).trim().split(' ');
}

function getCommonPrefixLength(a, b) {
  const firstDifference = a.findIndex((token, index) => token !== b[index]);
  return firstDifference < 0 ? a.length : firstDifference;
}

/**
 * An OpenAI-compatible server whose tokens are words, with an unbounded prefix cache.
 * `beforeResponse` can delay the response or send its own.
 */
export async function startMockServer({
  model = 'mock',
  prefixCache = true,
  usage = true,
  maxOutputTokens = Infinity,
  beforeResponse,
  createWord = (_request, index) => `w${index}`,
  getMetrics,
} = {}) {
  const requests = [];
  const cachedSequences = [];
  const { url } = await startHttpServer(async (request, response) => {
    if (request.url === '/v1/models') return response.end(JSON.stringify({ data: [{ id: model }] }));
    if (request.url === '/metrics') return response.writeHead(getMetrics ? 200 : 404).end(getMetrics?.(requests));
    const body = JSON.parse(await text(request));
    const tokens = tokenizePrompt(body);
    const matchLength = prefixCache
      ? Math.max(0, ...cachedSequences.map((earlier) => getCommonPrefixLength(tokens, earlier)))
      : 0;
    const cached = Math.min(matchLength, tokens.length - 1);
    const words = Array.from({ length: Math.min(body.max_tokens, maxOutputTokens) }, (_, index) =>
      createWord({ body, tokens, cached }, index),
    );
    cachedSequences.push([...tokens, ...(body.messages ? ['<assistant>'] : []), ...words]);
    requests.push({ path: request.url, headers: request.headers, body, tokens, cached });
    await beforeResponse?.(body, response);
    if (response.writableEnded) return;

    const createChoice = (content) => (body.messages ? { delta: { content } } : { text: content });
    for (const word of words) response.write(formatSseEvent({ choices: [createChoice(` ${word}`)] }));
    response.write(formatSseEvent({ choices: [{ ...createChoice(''), finish_reason: 'length' }] }));
    const counts = { prompt_tokens: tokens.length, completion_tokens: words.length };
    if (usage)
      response.write(
        formatSseEvent({ choices: [], usage: { ...counts, prompt_tokens_details: { cached_tokens: cached } } }),
      );
    response.end('data: [DONE]\n\n');
  });
  return { url, requests };
}
