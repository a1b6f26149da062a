import Type, { type Static } from 'typebox';
import { compactRequest } from '../../generation/compact-request.ts';
import type { GenerationRequest } from '../../generation/generation.ts';
import { LIMITS } from '../../generation/limits.ts';
import { createFieldError } from '../http/api-error.ts';
import type { SavedRequestReader } from '../protocol/dialect.ts';
import { GENERATION_FIELDS } from '../protocol/known-fields.ts';
import { OptionalString, optional, stringEnum } from '../protocol/schema.ts';
import { defineRequestObject } from '../protocol/unsupported-fields.ts';
import { OutputFormatFields, readOutputFormat } from './output-format.ts';
import { readSamplingFields, SamplingFields } from './sampling-fields.ts';

const MAX_RESPONSE_FIELDS = 64;
const Sampler = stringEnum(['infill', 'penalties', 'top_k', 'top_p', 'min_p', 'temperature']);
const ContextFile = Type.Object({ text: Type.String(), filename: OptionalString });

export const InfillBody = defineRequestObject(
  {
    input_prefix: Type.String(),
    input_suffix: Type.String(),
    input_extra: optional(Type.Array(ContextFile, { maxItems: LIMITS.messages })),
    prompt: OptionalString,
    ...Type.Omit(SamplingFields, ['n', 'n_cmpl', 'best_of', 'stream_options']).properties,
    ...OutputFormatFields.properties,
    n_indent: optional(Type.Integer({ minimum: 0 })),
    t_max_predict_ms: optional(Type.Integer({ minimum: -1 })),
    samplers: optional(Type.Array(Sampler)),
    response_fields: optional(Type.Array(Type.String({ maxLength: 256 }), { maxItems: MAX_RESPONSE_FIELDS })),
  },
  GENERATION_FIELDS,
);
type InfillBody = Static<typeof InfillBody>;

interface InfillRequest {
  readonly request: GenerationRequest;
  readonly responseFields: readonly string[];
}

export const SAVED_INFILL_READER: SavedRequestReader = {
  schema: InfillBody,
  matchesBody: (body) => 'input_prefix' in body,
  read: readInfillRequest,
};

export const INFILL_READER = {
  name: 'infill',
  schema: InfillBody,
  read: (body: InfillBody): InfillRequest => ({
    request: readInfillRequest(body),
    responseFields: body.response_fields ?? [],
  }),
  compact: ({ request, responseFields }: InfillRequest, vocabularySize: number): InfillRequest => ({
    request: compactRequest(request, vocabularySize),
    responseFields,
  }),
};

function readInfillRequest(body: InfillBody): GenerationRequest {
  const { samplers } = body;
  if (samplers?.length && !samplers.includes('infill'))
    throw createFieldError('samplers', "must include 'infill' or be omitted: the order of samplers is fixed");
  const infill = {
    prefix: body.input_prefix,
    linePrefix: body.prompt ?? undefined,
    suffix: body.input_suffix,
    contextFiles: (body.input_extra ?? []).map(({ filename, text }) => ({ name: filename ?? 'tmp', text })),
  };
  return {
    ...readSamplingFields({
      ...body,
      seed: body.seed === -1 ? undefined : body.seed,
      // llama.cpp's `infill` sampler discards all but the likeliest tokens, so greedy decoding is the nearest equivalent.
      temperature: samplers?.length ? 0 : body.temperature,
    }),
    prompts: [{ kind: 'infill', infill, addSpecialTokens: true }],
    ...readOutputFormat(body),
    lineLimits: { minIndent: body.n_indent ?? 0, timeoutMs: Math.max(body.t_max_predict_ms ?? 0, 0) },
  };
}
