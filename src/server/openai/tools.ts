import Type, { type Static } from 'typebox';
import type { Tool, ToolChoice } from '../../generation/input/conversation.ts';
import { LIMITS } from '../../generation/limits.ts';
import { createFieldError } from '../http/api-error.ts';
import { getOrderedJson, type JsonPath } from '../protocol/json-source.ts';
import { AnyObject, OptionalBoolean, OptionalString, optional, stringEnum, typeUnion } from '../protocol/schema.ts';

export const FunctionDefinition = Type.Object({
  name: Type.String({ minLength: 1 }),
  description: OptionalString,
  parameters: optional(AnyObject),
  strict: OptionalBoolean,
});

/** `path` is the location of the definition in `body`. */
export function readFunction(
  { name, description, strict }: Static<typeof FunctionDefinition>,
  body: object,
  path: JsonPath,
): Tool {
  const parameters = getOrderedJson(body, ...path, 'parameters');
  return { name, description: description ?? undefined, parameters, strict: strict ?? undefined };
}

/** Chat nests a tool's name under `function`, and a list of them under `allowed_tools`. Responses nests neither. */
const NamedTool = Type.Object({
  type: OptionalString,
  name: OptionalString,
  function: optional(Type.Object({ name: Type.String() })),
});
const AllowedTools = Type.Object({
  mode: optional(stringEnum(['auto', 'required'])),
  tools: optional(Type.Array(NamedTool, { maxItems: LIMITS.tools })),
});
export const ToolChoiceFields = Type.Object({
  tool_choice: optional(
    typeUnion(
      Type.String(),
      Type.Object({ ...NamedTool.properties, ...AllowedTools.properties, allowed_tools: optional(AllowedTools) }),
    ),
  ),
  parallel_tool_calls: OptionalBoolean,
});

export function readToolChoiceFields({ tool_choice: choice, parallel_tool_calls }: Static<typeof ToolChoiceFields>) {
  return { toolChoice: readToolChoice(choice ?? 'auto'), parallelToolCalls: parallel_tool_calls ?? undefined };
}

function readToolChoice(choice: NonNullable<Static<typeof ToolChoiceFields>['tool_choice']>): ToolChoice {
  if (choice === 'auto' || choice === 'none' || choice === 'required') return choice;
  if (typeof choice === 'object') {
    const { mode, tools } = choice.allowed_tools ?? choice;
    if (tools) return { names: tools.flatMap(getCallableNames), required: mode === 'required' };
    const [name] = getCallableNames(choice);
    if (name !== undefined) return { name };
  }
  throw createFieldError('tool_choice', 'must be auto, none, required, one named function or allowed_tools');
}

/** Empty for a hosted tool, which is omitted from the prompt. */
function getCallableNames(tool: Static<typeof NamedTool>): string[] {
  const { name } = tool.function ?? tool;
  return name && ['function', 'custom'].includes(tool.type ?? 'function') ? [name] : [];
}
