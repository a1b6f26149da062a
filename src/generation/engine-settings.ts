import { RequestError } from '../common/errors.ts';
import type { EngineRequest, SamplingOptions } from '../engine/engine.ts';
import { validateTokenIds } from '../engine/validate-request.ts';
import type { GenerationDefaults } from '../model/generation-defaults.ts';
import type { GenerationRequest } from './generation.ts';
import { packTokenIds } from './input/token-ids.ts';
import { LIMITS } from './limits.ts';
import type { SeedSource } from './seed-source.ts';

/** The fields that the engine requests of all of a request's prompts share. */
export type EngineSettings = Omit<EngineRequest, 'promptTokenIds' | 'maxTokens'>;

export interface ModelDefaults {
  readonly defaults: GenerationDefaults;
  readonly eosTokenIds: readonly number[];
  readonly vocabularySize: number;
  readonly drawSeed: SeedSource;
  /** `--scheduling-policy fcfs`. */
  readonly ignoresPriority?: boolean;
}

/** Finite, so that a grammar that allows only suppressed tokens still has a token to sample. */
const SUPPRESSED_TOKEN_BIAS = -1e4;

/** Applies the model's defaults. Throws a `RequestError` for a token id outside the vocabulary. */
export function resolveEngineSettings(request: GenerationRequest, model: ModelDefaults): EngineSettings {
  const { eosTokenIds, vocabularySize } = model;
  const requestedStopTokenIds = packTokenIds(request.stopTokenIds ?? [], vocabularySize, 'stop_token_ids');
  const stopTokenIds = new Set([...(request.ignoreEos ? [] : eosTokenIds), ...requestedStopTokenIds]);
  return {
    tenant: request.tenant,
    cacheScope: request.cacheScope ?? '',
    priority: model.ignoresPriority ? 0 : request.priority,
    choiceCount: request.choicesPerPrompt ?? 1,
    minTokens: request.minTokens ?? 0,
    stopTokenIds: [...stopTokenIds].filter((token) => token < vocabularySize),
    sampling: resolveSampling(request, model),
    topLogprobs: request.topLogprobs,
    includePromptLogprobs: request.echo === true && request.topLogprobs !== undefined,
  };
}

function resolveSampling(
  { sampling: requested = {}, tenant }: GenerationRequest,
  { defaults, vocabularySize, drawSeed }: ModelDefaults,
): SamplingOptions {
  const suppressedTokenIds = defaults.suppressedTokenIds?.filter((token) => token < vocabularySize) ?? [];
  const logitBias = new Map([
    ...suppressedTokenIds.map((token) => [token, SUPPRESSED_TOKEN_BIAS] as const),
    ...(requested.logitBias ?? []),
  ]);
  validateTokenIds([...logitBias.keys()], vocabularySize, 'logit_bias');
  return {
    temperature: requested.temperature ?? defaults.temperature ?? 1,
    topP: requested.topP ?? defaults.topP ?? 1,
    topK: requested.topK ?? defaults.topK ?? 0,
    minP: requested.minP ?? defaults.minP ?? 0,
    repetitionPenalty: requested.repetitionPenalty ?? defaults.repetitionPenalty ?? 1,
    presencePenalty: requested.presencePenalty ?? defaults.presencePenalty ?? 0,
    frequencyPenalty: requested.frequencyPenalty ?? defaults.frequencyPenalty ?? 0,
    logitBias,
    seed: requested.seed ?? drawSeed(tenant),
  };
}

/** Returns the maximum tokens per choice that keep the response within `LIMITS.logprobs`. */
export function getMaxTokensForLogprobs(
  request: GenerationRequest,
  prompts: readonly { promptTokenIds: Int32Array }[],
): number {
  const { topLogprobs, choicesPerPrompt = 1, echo } = request;
  if (topLogprobs === undefined) return Number.POSITIVE_INFINITY;
  const echoedTokens = echo ? prompts.reduce((sum, { promptTokenIds }) => sum + promptTokenIds.length, 0) : 0;
  const maxTokens = Math.floor(
    (LIMITS.logprobs / (topLogprobs + 1) / choicesPerPrompt - echoedTokens) / prompts.length,
  );
  if (maxTokens > 0) return maxTokens;
  const message =
    `'logprobs' with echo would list over ${LIMITS.logprobs} values: logprobs=${topLogprobs}, n=${choicesPerPrompt}, ` +
    `prompt tokens=${echoedTokens}. Request fewer alternatives or choices.`;
  throw new RequestError('invalid_request', message, 'logprobs');
}
