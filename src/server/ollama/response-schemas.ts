import Type, { type TProperties } from 'typebox';
import { NDJSON_FORMAT } from '../http/ndjson.ts';
import { Count, DateTime } from '../protocol/response-schema.ts';
import { AnyObject, stringEnum } from '../protocol/schema.ts';

export const OllamaError = Type.Object({ error: Type.String() });

const Nanoseconds = Type.Integer({ minimum: 0, description: 'Nanoseconds' });
const Thinking = Type.Optional(Type.String());
const TokenLogprob = Type.Object({ token: Type.String(), logprob: Type.Number(), bytes: Type.Array(Count) });
const ToolCall = Type.Object({
  id: Type.String(),
  function: Type.Object({ index: Count, name: Type.String(), arguments: AnyObject }),
});

/** The fields of the last chunk. */
const Summary = Type.Partial(
  Type.Object({
    done_reason: stringEnum(['stop', 'length', 'load', 'unload']),
    total_duration: Nanoseconds,
    load_duration: Nanoseconds,
    prompt_eval_count: Count,
    prompt_eval_cached_count: Count,
    prompt_eval_duration: Nanoseconds,
    eval_count: Count,
    eval_duration: Nanoseconds,
  }),
);

function describeNdjsonResponse(schema: object) {
  return {
    description: 'A JSON body, or newline-delimited JSON. The stream schema describes one line.',
    content: {
      'application/json': { schema },
      [NDJSON_FORMAT.mediaType]: { schema: { anyOf: [schema, OllamaError] } },
    },
  };
}

function describeGenerationResponse(outputProperties: TProperties) {
  return describeNdjsonResponse(
    Type.Object({
      model: Type.String(),
      created_at: DateTime,
      ...outputProperties,
      done: Type.Boolean(),
      logprobs: Type.Optional(
        Type.Array(Type.Object({ ...TokenLogprob.properties, top_logprobs: Type.Array(TokenLogprob) })),
      ),
      ...Summary.properties,
    }),
  );
}

export const ChatResponse = describeGenerationResponse({
  message: Type.Object({
    role: Type.Literal('assistant'),
    content: Type.String(),
    thinking: Thinking,
    tool_calls: Type.Optional(Type.Array(ToolCall)),
  }),
});

export const GenerateResponse = describeGenerationResponse({
  response: Type.String(),
  thinking: Thinking,
  context: Type.Optional(Type.Array(Count)),
});

export const ModelDetails = Type.Object({
  parent_model: Type.String(),
  format: Type.String(),
  family: Type.String(),
  families: Type.Array(Type.String()),
  parameter_size: Type.String(),
  quantization_level: Type.String(),
  context_length: Count,
});
const Capabilities = Type.Array(stringEnum(['completion', 'tools', 'insert', 'thinking']));
const ListedModel = Type.Object({
  name: Type.String(),
  model: Type.String(),
  size: Count,
  digest: Type.String(),
  details: ModelDetails,
});

export const TagsResponse = Type.Object({
  models: Type.Array(Type.Object({ ...ListedModel.properties, modified_at: DateTime, capabilities: Capabilities })),
});

export const ProcessResponse = Type.Object({
  models: Type.Array(
    Type.Object({ ...ListedModel.properties, expires_at: DateTime, size_vram: Count, context_length: Count }),
  ),
});

export const ShowResponse = Type.Object({
  parameters: Type.String(),
  template: Type.String(),
  details: ModelDetails,
  model_info: AnyObject,
  capabilities: Capabilities,
  modified_at: DateTime,
  serving_context_length: Count,
});

const Vector = Type.Unsafe<ArrayLike<number>>(Type.Array(Type.Number()));

export const EmbedResponse = Type.Object({
  model: Type.String(),
  embeddings: Type.Array(Vector),
  total_duration: Nanoseconds,
  load_duration: Nanoseconds,
  prompt_eval_count: Count,
});

export const LegacyEmbeddingResponse = Type.Object({ embedding: Vector });
