import Type, { type Static } from 'typebox';
import type { Tool } from '../../../generation/input/conversation.ts';
import { LIMITS } from '../../../generation/limits.ts';
import { createFieldError } from '../../http/api-error.ts';
import type { JsonPath } from '../../protocol/json-source.ts';
import { AnyObject, OptionalString, optional } from '../../protocol/schema.ts';
import { assertDirectCaller, buildToolDescription } from '../../protocol/tool-description.ts';
import { FunctionDefinition, readFunction } from '../tools.ts';

const ToolDefinition = Type.Object({
  type: Type.String(),
  ...FunctionDefinition.properties,
  name: optional(FunctionDefinition.properties.name),
  format: optional(Type.Object({ syntax: OptionalString, definition: OptionalString })),
  output_schema: optional(AnyObject),
  allowed_callers: optional(Type.Array(Type.String())),
});
export const ToolList = optional(
  Type.Array(Type.Object({ ...ToolDefinition.properties, tools: optional(Type.Array(ToolDefinition)) })),
);

/** `tool` goes into the prompt. `name` and `namespace` identify its calls in the response. */
export interface DeclaredTool {
  readonly tool: Tool;
  readonly name: string;
  readonly namespace?: string;
  /** Its input is free text, which the model passes as the argument `input`. */
  readonly isCustom: boolean;
}

const CUSTOM_TOOL_PARAMETERS = { type: 'object', properties: { input: { type: 'string' } }, required: ['input'] };

export function flattenToolName(name: string, namespace?: string | null): string {
  if (!namespace) return name;
  return namespace.endsWith('_') ? namespace + name : `${namespace}__${name}`;
}

interface ToolOwner {
  readonly type?: string | null;
  readonly tools?: Static<typeof ToolList>;
}

/** The type of an input item that declares tools. Codex sends all of its tools in one. */
export const ADDITIONAL_TOOLS = 'additional_tools';

/** A `tool_search_output` item lists the tools that a search has made callable. */
export const declaresTools = ({ type }: ToolOwner) => type === ADDITIONAL_TOOLS || type === 'tool_search_output';

const isCallable = ({ type }: Static<typeof ToolDefinition>) => type === 'function' || type === 'custom';
const formatPath = (path: JsonPath) => path.join('.').replace(/\.(\d+)/g, '[$1]');

/** The request's `tools`, then those of its input items. An item's tool replaces an earlier one of the same name. */
export function readDeclaredTools(
  body: ToolOwner & { readonly input?: string | readonly ToolOwner[] | null },
): DeclaredTool[] {
  const declared = readToolList(body, body, []);
  const added = (typeof body.input === 'string' ? [] : (body.input ?? [])).flatMap((item, index) =>
    declaresTools(item) ? readToolList(item, body, ['input', index]) : [],
  );
  if (added.length === 0) return declared;
  return [...new Map([...declared, ...added].map((declaredTool) => [declaredTool.tool.name, declaredTool])).values()];
}

/** Returns the flattened names of the tools of `owner`, as they appear in the prompt. */
export function listToolNames(owner: ToolOwner): string[] {
  return (owner.tools ?? []).flatMap((entry) => {
    const [members, namespace] = entry.type === 'namespace' ? [entry.tools ?? [], entry.name] : [[entry]];
    return members.filter(isCallable).map(({ name }) => flattenToolName(name ?? '', namespace));
  });
}

/** Flattens namespaces, and omits hosted tools such as web search, which only the vendor can run. */
function readToolList(owner: ToolOwner, body: object, ownerPath: JsonPath): DeclaredTool[] {
  return (owner.tools ?? []).flatMap((entry, index) => {
    const path = [...ownerPath, 'tools', index];
    if (entry.type !== 'namespace') return readTool(entry, body, path);
    const namespace = entry.name ?? undefined;
    if (namespace && namespace.length > LIMITS.namespaceCharacters) {
      const limit = LIMITS.namespaceCharacters;
      throw createFieldError(
        `${formatPath(path)}.name`,
        `must have at most ${limit} characters, got ${namespace.length}`,
      );
    }
    const members = (entry.tools ?? []).flatMap((member, memberIndex) =>
      readTool(member, body, [...path, 'tools', memberIndex], namespace),
    );
    const [firstMember] = members;
    if (!firstMember || !entry.description) return members;
    // Added only to the first member: a copy in each would multiply the prompt's size.
    const description = [entry.description, firstMember.tool.description].filter(Boolean).join('\n\n');
    return members.with(0, { ...firstMember, tool: { ...firstMember.tool, description } });
  });
}

function readTool(
  member: Static<typeof ToolDefinition>,
  body: object,
  path: JsonPath,
  namespace?: string,
): DeclaredTool[] {
  const { type, name, description, format } = member;
  if (!isCallable(member)) return [];
  const field = formatPath(path);
  if (!name) throw createFieldError(`${field}.name`, 'is required');
  assertDirectCaller(member.allowed_callers, field);
  const flatName = flattenToolName(name, namespace);
  const isCustom = type === 'custom';
  const customDescription = [description, format?.definition].filter(Boolean).join('\n\n');
  const { syntax, definition } = format ?? {};
  const inputFormat: Tool['inputFormat'] =
    definition && (syntax === 'lark' || syntax === 'regex')
      ? { syntax, definition, field: `${field}.format` }
      : undefined;
  const tool = isCustom
    ? { name: flatName, description: customDescription, parameters: CUSTOM_TOOL_PARAMETERS, strict: true, inputFormat }
    : readFunction(
        {
          ...member,
          name: flatName,
          description: buildToolDescription(description, { outputSchema: member.output_schema }),
        },
        body,
        path,
      );
  return [{ tool, name, namespace, isCustom }];
}

/** The arguments of a truncated call, up to the last whole character or escape sequence of `input`. */
const TRUNCATED_INPUT = /^\s*\{\s*"input"\s*:\s*("(?:[ !#-[\]-\uffff]+|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*)/;

/** Returns `argumentsJson` unchanged if it is neither an object with a string `input` nor the start of one. */
export function getCustomToolInput(argumentsJson: string): string {
  try {
    const { input } = JSON.parse(argumentsJson);
    return typeof input === 'string' ? input : argumentsJson;
  } catch {
    const start = TRUNCATED_INPUT.exec(argumentsJson)?.[1];
    if (start) return JSON.parse(`${start}"`).toWellFormed();
    return '{"input":'.startsWith(argumentsJson.replace(/\s/g, '')) ? '' : argumentsJson;
  }
}
