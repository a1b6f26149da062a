import Type from 'typebox';
import { Count, DateTime, describeStreamableResponse } from '../protocol/response-schema.ts';
import { AnyObject, stringEnum } from '../protocol/schema.ts';

export const GeminiError = Type.Object({
  error: Type.Object({ code: Count, message: Type.String(), status: Type.String() }),
});

export const GeminiModel = Type.Object({
  name: Type.String(),
  displayName: Type.String(),
  inputTokenLimit: Count,
  outputTokenLimit: Count,
  supportedGenerationMethods: Type.Array(Type.String()),
});
export const GeminiModelList = Type.Object({ models: Type.Array(GeminiModel) });

export const CachedContent = Type.Object({
  name: Type.String(),
  model: Type.Optional(Type.String()),
  displayName: Type.Optional(Type.String()),
  createTime: DateTime,
  updateTime: DateTime,
  expireTime: DateTime,
  usageMetadata: Type.Object({ totalTokenCount: Count }),
});

export const CachedContentList = Type.Object({
  cachedContents: Type.Array(CachedContent),
  nextPageToken: Type.Optional(Type.String()),
});

const Part = Type.Union([
  Type.Object({ text: Type.String(), thought: Type.Optional(Type.Literal(true)) }),
  Type.Object({
    functionCall: Type.Object({ id: Type.String(), name: Type.String(), args: AnyObject }),
    thoughtSignature: Type.Optional(Type.String()),
  }),
]);

const Candidate = Type.Object({
  content: Type.Object({ role: Type.Literal('model'), parts: Type.Array(Part) }),
  finishReason: Type.Optional(stringEnum(['STOP', 'MAX_TOKENS', 'MALFORMED_FUNCTION_CALL'])),
  index: Count,
});

const ModalityTokenCounts = Type.Array(Type.Object({ modality: Type.Literal('TEXT'), tokenCount: Count }));

const GenerateContentResponse = Type.Object({
  candidates: Type.Array(Candidate),
  usageMetadata: Type.Object({
    promptTokenCount: Count,
    cachedContentTokenCount: Count,
    candidatesTokenCount: Count,
    thoughtsTokenCount: Count,
    totalTokenCount: Count,
    promptTokensDetails: ModalityTokenCounts,
    cacheTokensDetails: ModalityTokenCounts,
  }),
  modelVersion: Type.String(),
  responseId: Type.String(),
});

/** One route serves all three methods, because the method follows the model's name in the path. */
export const ModelMethodResponse = describeStreamableResponse(
  Type.Union([
    GenerateContentResponse,
    Type.Array(GenerateContentResponse, { description: 'streamGenerateContent without alt=sse' }),
    Type.Object({ totalTokens: Count, cachedContentTokenCount: Type.Optional(Count) }, { description: 'countTokens' }),
  ]),
  Type.Union([GenerateContentResponse, GeminiError]),
);
