import type Anthropic from '@anthropic-ai/sdk';
import type * as Gemini from '@google/genai';
import type OpenAI from 'openai';

export type Chat = OpenAI.ChatCompletionCreateParams;
export type Completion = OpenAI.CompletionCreateParams;
export type Embedding = OpenAI.EmbeddingCreateParams;
export type Response = OpenAI.Responses.ResponseCreateParams;
export type InputTokens = OpenAI.Responses.InputTokenCountParams;
export type Message = Anthropic.MessageCreateParams;
export type CountTokens = Anthropic.MessageCountTokensParams;
export type BetaMessage = Anthropic.Beta.MessageCreateParams;
/** The SDK takes these in several short forms, and sends each as `Content`. */
type WithoutContents<Config> = Omit<Config, 'contents' | 'systemInstruction'>;
export type GeminiConfig = WithoutContents<Gemini.GenerateContentConfig>;
export type GeminiGenerationConfig = Gemini.GenerationConfig;
export type GeminiContent = Gemini.Content;
export type GeminiCache = WithoutContents<Gemini.CreateCachedContentConfig>;
