// Warms a system prompt before users arrive, then computes the hit rate and the input cost from each response's usage.
import Anthropic from '@anthropic-ai/sdk';
import { API_KEY, createStockList, QUESTIONS, SERVER_URL } from './shared.ts';

/** As multiples of the price of an uncached input token. */
const PRICES = { read: 0.1, written: 1.25 };

const client = new Anthropic({ baseURL: SERVER_URL, apiKey: API_KEY });
const system: Anthropic.TextBlockParam[] = [
  { type: 'text', text: createStockList('Harbour'), cache_control: { type: 'ephemeral' } },
];
const totals = { read: 0, written: 0, uncached: 0 };

async function sendMessage(label: string, content: string, maxTokens: number): Promise<void> {
  const { usage } = await client.messages.create({
    model: 'claude-sonnet-4-5',
    max_tokens: maxTokens,
    system,
    messages: [{ role: 'user', content }],
  });
  totals.read += usage.cache_read_input_tokens ?? 0;
  totals.written += usage.cache_creation_input_tokens ?? 0;
  totals.uncached += usage.input_tokens;
  console.log(`${label}: read ${usage.cache_read_input_tokens}, written ${usage.cache_creation_input_tokens}`);
}

// Repeat this at least every five minutes, the default TTL, to keep the prefix cached while idle.
await sendMessage('warm-up', 'warm-up', 0);
for (const question of QUESTIONS) await sendMessage('question', question, 24);

const promptTokens = totals.read + totals.written + totals.uncached;
const billedTokens = totals.read * PRICES.read + totals.written * PRICES.written + totals.uncached;
const toPercent = (tokens: number) => Math.round((100 * tokens) / promptTokens);
console.log(`total: hit rate ${toPercent(totals.read)}%, input bill ${toPercent(billedTokens)}% of the list price`);
