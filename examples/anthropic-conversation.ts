// A streaming chat whose cache breakpoint moves to the latest response, so that each turn computes only new tokens.
import Anthropic from '@anthropic-ai/sdk';
import { API_KEY, createStockList, QUESTIONS, SERVER_URL } from './shared.ts';

function withBreakpoint(text: string, ttl?: '1h'): Anthropic.TextBlockParam[] {
  return [{ type: 'text', text, cache_control: { type: 'ephemeral', ttl } }];
}

const client = new Anthropic({ baseURL: SERVER_URL, apiKey: API_KEY });
const history: { role: 'user' | 'assistant'; content: string }[] = [];

for (const question of QUESTIONS) {
  const previousTurns = history.map((turn) =>
    turn === history.at(-1) ? { ...turn, content: withBreakpoint(turn.content) } : turn,
  );
  const stream = client.messages.stream({
    model: 'claude-sonnet-4-5',
    max_tokens: 24,
    system: withBreakpoint(createStockList('Canal'), '1h'),
    messages: [...previousTurns, { role: 'user', content: question }],
  });
  const { usage } = await stream.finalMessage();
  history.push({ role: 'user', content: question }, { role: 'assistant', content: await stream.finalText() });
  const cachedTokens = usage.cache_read_input_tokens ?? 0;
  const promptTokens = cachedTokens + (usage.cache_creation_input_tokens ?? 0) + usage.input_tokens;
  console.log(`turn: read ${cachedTokens} of ${promptTokens}`);
}
