import Type, { type Static } from 'typebox';
import type { OrderedObject } from '../../common/json/ordered-json.ts';
import { LIMITS } from '../../generation/limits.ts';
import { numberInRange, OptionalBoolean, OptionalString, optional, stringEnum } from '../protocol/schema.ts';
import { defineRequestObject, defineUnsupportedFields } from '../protocol/unsupported-fields.ts';

/** `normalizeBody` has replaced the value with the result of `getOrderedJson`. */
const OrderedJsonField = optional(Type.Unsafe<OrderedObject>({ type: 'object' }));

const AttachmentPart = Type.Object({
  inlineData: optional(Type.Object({ mimeType: OptionalString, data: OptionalString, displayName: OptionalString })),
  fileData: optional(Type.Object({ mimeType: OptionalString, displayName: OptionalString })),
});

const Part = Type.Object({
  ...AttachmentPart.properties,
  text: OptionalString,
  thought: OptionalBoolean,
  thoughtSignature: OptionalString,
  functionCall: optional(
    defineRequestObject(
      { id: OptionalString, name: Type.String(), args: OrderedJsonField },
      defineUnsupportedFields('partialArgs willContinue'),
    ),
  ),
  functionResponse: optional(
    Type.Object({
      id: OptionalString,
      name: Type.String(),
      response: OrderedJsonField,
      parts: optional(Type.Array(AttachmentPart)),
    }),
  ),
});
export type Part = Static<typeof Part>;

const Parts = Type.Array(Part);
const FunctionDeclaration = Type.Object({
  name: Type.String(),
  description: OptionalString,
  parameters: OrderedJsonField,
  parametersJsonSchema: OrderedJsonField,
  response: OrderedJsonField,
  responseJsonSchema: OrderedJsonField,
});

/** The fields that a request and a named cache share. */
const PromptFields = Type.Object({
  contents: optional(
    Type.Array(
      Type.Object({ role: optional(stringEnum(['user', 'model', 'system', 'function', 'tool', ''])), parts: Parts }),
    ),
  ),
  systemInstruction: optional(Type.Object({ parts: Parts })),
  tools: optional(Type.Array(Type.Object({ functionDeclarations: optional(Type.Array(FunctionDeclaration)) }))),
  toolConfig: optional(
    Type.Object({
      functionCallingConfig: optional(
        Type.Object({
          mode: optional(Type.String()),
          allowedFunctionNames: optional(Type.Array(Type.String())),
        }),
      ),
    }),
  ),
});
export type PromptFields = Static<typeof PromptFields>;

const ResponseFormat = defineRequestObject(
  { text: optional(Type.Object({ mimeType: OptionalString, schema: OrderedJsonField })) },
  defineUnsupportedFields('audio image video', []),
);

const UNSUPPORTED_CONFIG = {
  ...defineUnsupportedFields(
    'speechConfig imageConfig translationConfig audioTranscriptionConfig enableAffectiveDialog',
  ),
  logprobs: [0],
};

const GenerationConfig = defineRequestObject(
  {
    candidateCount: optional(Type.Integer({ minimum: 1, maximum: LIMITS.choices })),
    maxOutputTokens: optional(Type.Integer({ minimum: 0 })),
    temperature: optional(numberInRange(0, 2)),
    topP: optional(numberInRange(0, 1)),
    topK: optional(Type.Integer({ minimum: 0 })),
    presencePenalty: optional(numberInRange(-2, 2)),
    frequencyPenalty: optional(numberInRange(-2, 2)),
    seed: optional(Type.Integer()),
    stopSequences: optional(
      Type.Array(Type.String({ maxLength: LIMITS.stopStringCharacters }), { maxItems: LIMITS.stopStrings }),
    ),
    responseMimeType: optional(stringEnum(['text/plain', 'application/json'])),
    responseSchema: OrderedJsonField,
    responseJsonSchema: OrderedJsonField,
    responseFormat: optional(Type.Array(ResponseFormat, { maxItems: 1 })),
    responseModalities: optional(Type.Array(Type.String())),
    responseLogprobs: OptionalBoolean,
    thinkingConfig: optional(
      Type.Object({
        includeThoughts: OptionalBoolean,
        thinkingBudget: optional(Type.Integer()),
        thinkingLevel: OptionalString,
      }),
    ),
  },
  UNSUPPORTED_CONFIG,
);
export type GenerationConfig = Static<typeof GenerationConfig>;

/** Google's hosted services, and the settings that are valid only under `generationConfig`. */
const UNSUPPORTED_IN_REQUEST = {
  ...defineUnsupportedFields('modelArmorConfig continuationToken generationOutputConfig config'),
  ...defineUnsupportedFields(Object.keys(GenerationConfig.properties).join(' '), []),
};

export const GenerateBody = defineRequestObject(
  {
    ...PromptFields.properties,
    cachedContent: OptionalString,
    generationConfig: optional(GenerationConfig),
  },
  UNSUPPORTED_IN_REQUEST,
);
export type GenerateBody = Static<typeof GenerateBody>;

/** `countTokens` also accepts a complete request under `generateContentRequest`. */
export const ModelMethodBody = defineRequestObject(
  {
    ...GenerateBody.properties,
    generateContentRequest: optional(GenerateBody),
  },
  UNSUPPORTED_IN_REQUEST,
);

export const ExpiryBody = defineRequestObject(
  { ttl: OptionalString, expireTime: OptionalString },
  defineUnsupportedFields(Object.keys(PromptFields.properties).join(' ')),
);
export type ExpiryBody = Static<typeof ExpiryBody>;

export const CacheBody = defineRequestObject(
  {
    ...PromptFields.properties,
    ...ExpiryBody.properties,
    model: optional(Type.String({ maxLength: 256 })),
    displayName: optional(Type.String({ maxLength: 128 })),
  },
  defineUnsupportedFields('kmsKeyName encryptionSpec'),
);
