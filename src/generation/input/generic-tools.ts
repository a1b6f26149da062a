import { listCallHeaders, type ToolCallSyntax } from '../../common/output-syntax.ts';
import type { ToolCall } from '../../tokenizer/chat.ts';
import { parseToolArguments, serializeTemplateJson } from '../../tokenizer/template/template-json.ts';

// The text for the tools, calls and results that a chat template does not render. It follows the Hermes format, which
// most models are trained on.

export const TOOL_LIST_START = '# Tools\n\nYou can call these functions:\n<tools>';
export const TOOL_RESULT_TAGS = ['<tool_response>\n', '\n</tool_response>'] as const;

export function formatToolListEnd(syntax: ToolCallSyntax): string {
  const example = formatToolCalls([{ name: 'FUNCTION_NAME', argumentsJson: '{"ARGUMENT_NAME": "VALUE"}' }], syntax);
  return [
    '</tools>\n\nTo call a function, write this, once for each call:',
    example,
    'The results come in the next message. If no function is needed, just answer.\n',
  ].join('\n');
}

/** Serializes the arguments with a chat template's spacing, regardless of how the client reformatted them. */
export function formatToolCalls(calls: readonly Omit<ToolCall, 'id'>[], syntax: ToolCallSyntax): string {
  const argumentsEnd = 'argumentsEnd' in syntax.call ? syntax.call.argumentsEnd : '';
  const texts = calls.map(({ name, argumentsJson }) => {
    const json = serializeTemplateJson(parseToolArguments(argumentsJson.trim() || '{}') ?? argumentsJson);
    return listCallHeaders(syntax, name.toWellFormed())[0] + json + argumentsEnd;
  });
  return syntax.startMarker + syntax.beforeFirstCall + texts.join(syntax.separator) + syntax.afterLastCall;
}
