import pLimit from 'p-limit';
import { MODEL_NAME } from '../../../bench/support/fleet.ts';
import { createSeededText } from '../../../src/tools/bench/seeded-random.ts';

export const PAGE_SIZE = 128;

/** A user message of a few pages. Different keys give different prefixes. */
export const createFirstTurn = (key, wordCount = 90) => [{ role: 'user', content: createSeededText(key, wordCount) }];

export const buildFleetRequest = (messages, fields) => ({
  model: MODEL_NAME,
  messages,
  max_tokens: 4,
  temperature: 0,
  ignore_eos: true,
  ...fields,
});

/** SMG stops routing to a worker that had 8 waiting requests at its last poll, even if they have since finished. */
export const mapBelowOverloadThreshold = (items, send) => pLimit(7).map(items, send);

export async function getCachedTokenCount(client, body) {
  return (await client.postJson('/v1/chat/completions', body)).usage.prompt_tokens_details.cached_tokens;
}
