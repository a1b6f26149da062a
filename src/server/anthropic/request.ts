import type { GenerationRequest } from '../../generation/generation.ts';
import type { JsonFormat, ToolChoice } from '../../generation/input/conversation.ts';
import { scopeRulesToModel, VENDOR_RULES, type VendorRules } from '../../generation/prompt-cache/vendor-rules.ts';
import { createFieldError, requireField } from '../http/api-error.ts';
import { getOrderedJson } from '../protocol/json-source.ts';
import type { MessagesBody, PromptBody } from './body.ts';
import { getLookbackLocations, readBreakpoints } from './breakpoints.ts';
import { readPrompt } from './prompt.ts';

/** The models whose minimum cacheable prefix differs from the default. */
const MIN_CACHEABLE_TOKENS: readonly (readonly [RegExp, number])[] = [
  [/opus-5/, 512],
  [/opus-4-7/, 2048],
  [/opus-4-[56]|haiku-4-5/, 4096],
];

export function readPromptRequest(body: PromptBody): GenerationRequest {
  const { chat, blocks } = readPrompt(body);
  return {
    prompts: [{ kind: 'chat', chat }],
    cacheScope: body.cache_salt ?? undefined,
    breakpoints: readBreakpoints(blocks, body.cache_control),
    blockEnds: getLookbackLocations(blocks),
    vendorRules: getVendorRules(body.model ?? ''),
  };
}

export function readMessagesRequest(body: MessagesBody): GenerationRequest {
  const toolChoice = readToolChoice(body.tool_choice);
  const jsonFormat = readFormat(body);
  const forcesCall = toolChoice !== 'auto' && toolChoice !== 'none';
  if (body.max_tokens === 0 && (body.stream || body.thinking?.type === 'enabled' || jsonFormat || forcesCall)) {
    throw createFieldError(
      'max_tokens',
      'cannot be 0 with streaming, thinking, an output format or a forced tool call',
    );
  }
  return {
    ...readPromptRequest(body),
    maxTokens: body.max_tokens,
    sampling: {
      temperature: body.temperature ?? undefined,
      topP: body.top_p ?? undefined,
      topK: body.top_k ?? undefined,
    },
    stopStrings: body.stop_sequences ?? undefined,
    toolChoice,
    parallelToolCalls: !body.tool_choice?.disable_parallel_tool_use,
    jsonFormat,
  };
}

function readToolChoice(choice: MessagesBody['tool_choice']): ToolChoice {
  const type = choice?.type ?? 'auto';
  if (type === 'tool') return { name: requireField(choice?.name, 'tool_choice.name') };
  return type === 'any' ? 'required' : type;
}

/** `output_format` is the beta name of `output_config.format`. */
function readFormat(body: MessagesBody): JsonFormat | undefined {
  if (!body.output_config?.format && !body.output_format) return undefined;
  const path = body.output_config?.format ? ['output_config', 'format', 'schema'] : ['output_format', 'schema'];
  return { schema: getOrderedJson(body, ...path), field: path.join('.') };
}

function getVendorRules(model: string): VendorRules {
  const rules = VENDOR_RULES.anthropic;
  const minTokens = MIN_CACHEABLE_TOKENS.find(([name]) => name.test(model))?.[1] ?? rules.minTokens;
  return { ...scopeRulesToModel(rules, model), minTokens };
}
