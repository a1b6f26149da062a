// Stores a document in a named cache, extends its TTL, and recreates it after it is deleted or expires.
import { GoogleGenAI } from '@google/genai';
import { API_KEY, createStockList, QUESTIONS, SERVER_URL } from './shared.ts';

const model = 'gemini-2.5-flash';
const client = new GoogleGenAI({ apiKey: API_KEY, httpOptions: { baseUrl: SERVER_URL } });

async function createCache(): Promise<string> {
  // The SDK sends only the fields under `config`.
  const config = { systemInstruction: 'You keep the stores.', contents: createStockList('Quarry'), ttl: '600s' };
  const { name, usageMetadata } = await client.caches.create({ model, config });
  console.log(`created: ${usageMetadata?.totalTokenCount} tokens`);
  return name!;
}

let cachedContent = await createCache();

async function sendQuestion(contents: string): Promise<void> {
  const send = () => client.models.generateContent({ model, contents, config: { cachedContent, maxOutputTokens: 24 } });
  const { usageMetadata } = await send().catch(async (error: Error) => {
    if (!error.message.includes('CachedContent not found')) throw error;
    cachedContent = await createCache();
    return send();
  });
  console.log(`question: read ${usageMetadata?.cachedContentTokenCount} of ${usageMetadata?.promptTokenCount}`);
}

await sendQuestion(QUESTIONS[0]);
await client.caches.update({ name: cachedContent, config: { ttl: '3600s' } });
await sendQuestion(QUESTIONS[1]);
await client.caches.delete({ name: cachedContent });
await sendQuestion(QUESTIONS[2]);
await client.caches.delete({ name: cachedContent });
