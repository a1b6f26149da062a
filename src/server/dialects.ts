import { anthropicDialect } from './anthropic/dialect.ts';
import { geminiDialect } from './gemini/dialect.ts';
import { ollamaDialect } from './ollama/dialect.ts';
import { openAiDialect } from './openai/dialect.ts';
import type { Dialect, RequestHead } from './protocol/dialect.ts';

/** In detection order. OpenAI is last, because it matches every request. */
export const DIALECTS: readonly Dialect[] = [ollamaDialect, geminiDialect, anthropicDialect, openAiDialect];

export function detectDialect(request: RequestHead): Dialect {
  return DIALECTS.find((dialect) => dialect.matchesRequest(request))!;
}
