import Type, { type Static } from 'typebox';
import { compactRequest } from '../../../generation/compact-request.ts';
import type { GenerationRequest, Prompt } from '../../../generation/generation.ts';
import { LIMITS } from '../../../generation/limits.ts';
import { createFieldError } from '../../http/api-error.ts';
import type { RouteBodyReader } from '../../http/read-body.ts';
import { compactJson } from '../../protocol/compact-json.ts';
import type { ReaderOptions, SavedRequestReader } from '../../protocol/dialect.ts';
import { GENERATION_FIELDS } from '../../protocol/known-fields.ts';
import { AnyObject, OptionalBoolean, OptionalString, optional, stringEnum, typeUnion } from '../../protocol/schema.ts';
import { defineRequestObject } from '../../protocol/unsupported-fields.ts';
import { CachingFields, readCachingFields } from '../caching.ts';
import { endsWithAssistantPrefill } from '../messages.ts';
import { FORMAT_TYPES, OutputFormatFields, readOutputFormat } from '../output-format.ts';
import { applyReasoningContext, ReasoningFields, readReasoning } from '../reasoning.ts';
import { readSamplingFields, SamplingFields, TokenCount, TopLogprobCount } from '../sampling-fields.ts';
import { readToolChoiceFields, ToolChoiceFields } from '../tools.ts';
import { Item, MessageListBuilder } from './items.ts';
import { ADDITIONAL_TOOLS, type DeclaredTool, listToolNames, readDeclaredTools, ToolList } from './tool-list.ts';

const { n, n_cmpl, stream_options, ...samplingFields } = SamplingFields.properties;

export const ResponsesBody = defineRequestObject(
  {
    input: optional(typeUnion(Type.String(), Type.Array(Item, { maxItems: LIMITS.messages }))),
    instructions: OptionalString,
    previous_response_id: OptionalString,
    store: OptionalBoolean,
    tools: ToolList,
    ...ToolChoiceFields.properties,
    ...samplingFields,
    ...CachingFields.properties,
    max_output_tokens: TokenCount,
    ...ReasoningFields.properties,
    include_reasoning: OptionalBoolean,
    ...OutputFormatFields.properties,
    text: optional(
      Type.Object({ format: optional(Type.Object({ type: stringEnum(FORMAT_TYPES), schema: optional(AnyObject) })) }),
    ),
    include: optional(Type.Array(Type.String())),
    top_logprobs: TopLogprobCount,
    metadata: optional(AnyObject),
    chat_template_kwargs: optional(AnyObject),
  },
  GENERATION_FIELDS,
);

/** The body, plus the parts that do not depend on the history. The thread that has the source text computes them. */
export type ResponsesBody = Omit<Static<typeof ResponsesBody>, 'tools'> & {
  /** `tools` with its required defaults filled in, for `serializeJson`. */
  readonly echoedTools: object;
  readonly declaredTools: readonly DeclaredTool[];
  /** Its one prompt is a chat with no messages. */
  readonly baseRequest: GenerationRequest;
};

function addBaseRequest(body: Static<typeof ResponsesBody>): ResponsesBody {
  const declaredTools = readDeclaredTools(body);
  const chat = {
    messages: [],
    tools: body.tools || declaredTools.length > 0 ? declaredTools.map(({ tool }) => tool) : undefined,
    generationPromptMode: 'add',
    ...readReasoning(body),
    templateArguments: body.chat_template_kwargs ?? undefined,
  } as const;
  const baseRequest: GenerationRequest = {
    ...readSamplingFields({
      ...body,
      n: 1,
      max_completion_tokens: body.max_output_tokens ?? body.max_completion_tokens,
    }),
    ...readToolChoiceFields(body),
    prompts: [{ kind: 'chat', chat }],
    ...readOutputFormat(body, body.text?.format),
    topLogprobs: body.include?.includes('message.output_text.logprobs') ? (body.top_logprobs ?? 0) : undefined,
  };
  const { tools, ...rest } = body;
  const echoedTools = (tools ?? []).map((tool) =>
    tool.type === 'function' ? { parameters: null, strict: null, ...tool } : tool,
  );
  return { ...rest, echoedTools, declaredTools, baseRequest };
}

export const RESPONSES_READER: RouteBodyReader<typeof ResponsesBody, ResponsesBody> = {
  name: 'responses',
  schema: ResponsesBody,
  read: addBaseRequest,
  compact: ({ echoedTools, declaredTools, baseRequest, ...body }, vocabularySize) => ({
    ...compactJson(body, ResponsesBody),
    echoedTools: compactJson(echoedTools, {}),
    declaredTools: declaredTools.map((declared) => ({ ...declared, tool: { name: declared.tool.name } })),
    baseRequest: compactRequest(baseRequest, vocabularySize),
  }),
};

/** The items of the previous response's conversation, and those of the request's `input`. */
export interface InputItems {
  readonly previousItems: readonly Item[];
  readonly currentItems: readonly Item[];
}

export const SAVED_RESPONSES_READER: SavedRequestReader = {
  schema: ResponsesBody,
  matchesBody: (body) => 'input' in body || 'instructions' in body,
  read(parsed: Static<typeof ResponsesBody>, options) {
    const body = addBaseRequest(parsed);
    if (body.previous_response_id) throw createFieldError('previous_response_id', 'is supported only on /v1/responses');
    return readRequest(body, { previousItems: [], currentItems: getInputItems(body) }, options);
  },
};

export function getInputItems({ input }: ResponsesBody): Item[] {
  return typeof input === 'string' ? [{ role: 'user', content: input }] : (input ?? []);
}

export function readRequest(
  body: ResponsesBody,
  { previousItems, currentItems }: InputItems,
  options: ReaderOptions,
): GenerationRequest {
  const itemCount = previousItems.length + currentItems.length;
  if (itemCount > LIMITS.messages) {
    throw createFieldError(
      'input',
      `must have at most ${LIMITS.messages} items including those of previous responses, got ${itemCount}`,
    );
  }
  assertToolsDeclared([...previousItems, ...currentItems], body.declaredTools);
  const builder = new MessageListBuilder();
  if (body.instructions) builder.addItem({ role: 'system', content: body.instructions }, 'instructions');
  for (const item of previousItems) builder.addItem(item, 'previous_response_id');
  for (const [index, item] of currentItems.entries()) builder.addItem(item, `input[${index}]`);
  const { messages } = builder;
  if (messages.length === 0) throw createFieldError('input', 'is required');
  const { baseRequest } = body;
  const chat = {
    ...(baseRequest.prompts[0] as Extract<Prompt, { kind: 'chat' }>).chat,
    messages: applyReasoningContext(messages, body),
    generationPromptMode:
      currentItems.at(-1)?.role === 'assistant' && endsWithAssistantPrefill(messages) ? 'continue' : 'add',
  } as const;
  return { ...baseRequest, ...readCachingFields(body, builder, options), prompts: [{ kind: 'chat', chat }] };
}

/** Tools are read only from the request, so a stored item cannot add any. */
function assertToolsDeclared(items: readonly Item[], declaredTools: readonly DeclaredTool[]): void {
  const requiredNames = new Set(items.filter(({ type }) => type === ADDITIONAL_TOOLS).flatMap(listToolNames));
  if (requiredNames.size === 0 || requiredNames.isSubsetOf(new Set(declaredTools.map(({ tool }) => tool.name)))) return;
  throw createFieldError(
    'tools',
    `must repeat the tools of each stored ${ADDITIONAL_TOOLS} item, which are not inherited`,
  );
}
