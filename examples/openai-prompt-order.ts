// Prefix caching needs no breakpoints, but a hit ends at the first differing token, so put variable content last.
import OpenAI from 'openai';
import { API_KEY, createStockList, QUESTIONS, SERVER_URL } from './shared.ts';

const client = new OpenAI({ baseURL: `${SERVER_URL}/v1`, apiKey: API_KEY });
const stock = createStockList('Station');

const layouts: Record<string, (caller: string, question: string) => OpenAI.ChatCompletionMessageParam[]> = {
  'caller first': (caller, question) => [
    { role: 'system', content: `${caller}\n${stock}` },
    { role: 'user', content: question },
  ],
  'caller last': (caller, question) => [
    { role: 'system', content: stock },
    { role: 'user', content: `${caller}\n${question}` },
  ],
};

for (const [name, buildMessages] of Object.entries(layouts)) {
  for (const [index, question] of QUESTIONS.entries()) {
    const messages = buildMessages(`Clerk ${index} asks at ${new Date().toISOString()}.`, question);
    const { usage } = await client.chat.completions.create({ model: 'gpt-4o', messages, max_tokens: 24 });
    console.log(`${name}: read ${usage?.prompt_tokens_details?.cached_tokens} of ${usage?.prompt_tokens}`);
  }
}
