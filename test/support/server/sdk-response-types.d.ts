import type Anthropic from '@anthropic-ai/sdk';
import type * as Gemini from '@google/genai';
import type OpenAI from 'openai';

/** The SDK computes these members of a Gemini response. */
type Getters = 'text' | 'data' | 'functionCalls' | 'executableCode' | 'codeExecutionResult' | 'initialPromptTokenCount';

export type Chat = OpenAI.ChatCompletion;
export type ChatChunk = OpenAI.ChatCompletionChunk;
export type Completion = OpenAI.Completion;
export type Model = OpenAI.Model;
export type OpenAiError = OpenAI.ErrorObject;
export type Response = OpenAI.Responses.Response;
export type ResponseEvent = OpenAI.Responses.ResponseStreamEvent;
export type ResponseItems = OpenAI.Responses.ResponseItemList;
export type InputTokens = OpenAI.Responses.InputTokenCountResponse;
export type Message = Anthropic.Message;
export type MessageEvent = Anthropic.RawMessageStreamEvent;
export type MessageTokens = Anthropic.MessageTokensCount;
export type AnthropicModel = Anthropic.ModelInfo;
export type AnthropicError = Anthropic.ErrorResponse;
export type BetaMessage = Anthropic.Beta.BetaMessage;
export type BetaMessageEvent = Anthropic.Beta.BetaRawMessageStreamEvent;
export type BetaMessageTokens = Anthropic.Beta.BetaMessageTokensCount;
export type BetaModel = Anthropic.Beta.BetaModelInfo;
export type Content = Omit<Gemini.GenerateContentResponse, Getters>;
export type ContentTokens = Gemini.CountTokensResponse;
export type CachedContent = Gemini.CachedContent;
