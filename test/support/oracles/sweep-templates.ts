// Checks directories of real chat templates: that prompts equal transformers', and that rendered calls round-trip.
// Usage: node test/support/oracles/sweep-templates.ts [--python PATH] DIRECTORY...
import { execFileSync } from 'node:child_process';
import { globSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import type { ChatMessage } from '../../../src/tokenizer/chat.ts';
import type { ChatTemplate } from '../../../src/tokenizer/template/chat-template.ts';
import { serializeTemplateJson } from '../../../src/tokenizer/template/template-json.ts';
import {
  findInvalidForcedOutputs,
  findRoundTripFailures,
  QUESTION,
  renderConversation,
  TOOLS,
  TURNS,
} from '../tokenizer/round-trip.ts';
import { createTemplate, NAMED_TOKENS } from '../tokenizer/syntaxes.ts';

const FORCED_SAMPLE_COUNT = 4;
const TOOL_DEFINITIONS = TOOLS.map((tool) => ({ type: 'function', function: tool }));
const SYSTEM_MESSAGE = { role: 'system', content: 'Be brief.' };

/** Each turn with what follows it, and one conversation of two rounds. */
const CONVERSATIONS = Object.entries<ChatMessage>(TURNS).map(([name, turn]) => {
  const results = turn.toolCalls?.map(({ id }) => ({ role: 'tool', content: '{"time": "12:00"}', toolCallId: id }));
  return { name, messages: [QUESTION, turn, ...(results ?? [QUESTION])] as ChatMessage[] };
});
const toolLoop = CONVERSATIONS.find(({ name }) => name === 'reasoningBefore')!.messages;
CONVERSATIONS.push({
  name: 'rounds',
  messages: [SYSTEM_MESSAGE, ...toolLoop, TURNS.text, ...toolLoop] as ChatMessage[],
});

/** `message` as a user of transformers writes it for `template`. */
function toOracleMessage({ role, content, reasoning, toolCalls, toolCallId }: ChatMessage, template: ChatTemplate) {
  const shape = template.capabilities.messageShape ?? {};
  const thinking = reasoning ?? (shape.hasEmptyReasoning && role === 'assistant' ? '' : undefined);
  const text = shape.hasNoContentWithCalls && toolCalls ? '' : content;
  const blocks = [
    { type: 'thinking', thinking },
    { type: 'text', text },
  ];
  return {
    role,
    content: shape.hasNullContent && toolCalls && text === '' ? null : text,
    ...(shape.hasThinkingBlocks
      ? thinking && { content: blocks }
      : { reasoning_content: thinking, reasoning: thinking, thinking }),
    tool_call_id: toolCallId,
    tool_calls: toolCalls?.map(({ id, name, argumentsJson }) => {
      const values = JSON.parse(argumentsJson);
      return {
        id,
        type: 'function',
        function: { name, arguments: shape.hasTextArguments ? serializeTemplateJson(values) : values },
      };
    }),
  };
}

/** Where Reprise rewrites a conversation because the template would lose part of it, only the interpreter is compared. */
function renderPrompt(template: ChatTemplate, name: string, messages: ChatMessage[]): string | null {
  const { capabilities } = template;
  const isRewritten =
    !capabilities.rendersToolCalls ||
    capabilities.requiresSystemMessageForTools ||
    (name === 'parallel' && !capabilities.supportsParallelToolCalls) ||
    (name === 'rounds' && !capabilities.rendersSystemWhenAssistantIsLast);
  try {
    return isRewritten
      ? template.render({ messages, tools: TOOL_DEFINITIONS, generationPromptMode: 'add' }).text
      : renderConversation(template, messages);
  } catch {
    return null;
  }
}

/** Some templates print the time. */
const maskTime = (prompt: string | null) => prompt?.replace(/\d\d:\d\d:\d\d/, '');

function describeDifference(actual: string | null, expected: string): string {
  if (actual === null) return 'is rejected';
  const index = [...expected.split(''), ''].findIndex((character, offset) => character !== actual.charAt(offset));
  const quote = (text: string) => JSON.stringify(text.slice(Math.max(0, index - 20), index + 40));
  return `has ${quote(actual)}, expected ${quote(expected)}`;
}

async function listFailures(template: ChatTemplate, expectedPrompts: readonly (string | null)[]): Promise<string[]> {
  const failures = CONVERSATIONS.flatMap(({ name, messages }, index) => {
    const [actual, expected] = [renderPrompt(template, name, messages), expectedPrompts[index]!];
    return expected === null || maskTime(actual) === maskTime(expected)
      ? []
      : [`prompt ${name}: ${describeDifference(actual, expected)}`];
  });
  if (!template.capabilities.rendersToolResults) return failures;
  try {
    for (const [name, failure] of Object.entries(await findRoundTripFailures(template)))
      failures.push(`output ${name}: ${failure}`);
    for (const output of await findInvalidForcedOutputs(template, FORCED_SAMPLE_COUNT))
      failures.push(`forced call: ${JSON.stringify(output)}`);
  } catch (error) {
    failures.push(`output: ${(error as Error).message}`);
  }
  return failures;
}

const { values: options, positionals: directories } = parseArgs({
  options: { python: { type: 'string', default: 'python' } },
  allowPositionals: true,
});
const paths = directories.flatMap((directory) => globSync(join(directory, '*.jinja')).sort());
if (paths.length === 0) throw new Error(`No .jinja file is in the directories ${JSON.stringify(directories)}.`);
const sources = paths.map((path) => readFileSync(path, 'utf8'));
const templates = sources.map(createTemplate);
const jobs = templates.map((template, index) => ({
  source: sources[index],
  chats: CONVERSATIONS.map(({ messages }) => ({
    messages: messages.map((message) => toOracleMessage(message, template)),
    tools: TOOL_DEFINITIONS,
    add_generation_prompt: true,
    ...NAMED_TOKENS,
  })),
}));
const oraclePath = resolvePackagePath('test/support/oracles/render_templates.py');
const oracleOptions = { input: JSON.stringify(jobs), encoding: 'utf8', maxBuffer: 2 ** 30 } as const;
const expectedPrompts: (string | null)[][] = JSON.parse(execFileSync(options.python, [oraclePath], oracleOptions));

let failingCount = 0;
for (const [index, template] of templates.entries()) {
  const { rendersToolResults, toolCallSyntax, reasoningSyntax } = template.capabilities;
  const rendersCalls = expectedPrompts[index]!.some((prompt) => prompt?.includes('Brest'));
  const fallback = rendersCalls ? 'generic (its own format is not recognized)' : 'generic';
  const calls = rendersToolResults ? toolCallSyntax.call.kind : fallback;
  console.log(`${paths[index]}: calls ${calls}, reasoning ${reasoningSyntax?.start.trim() ?? 'none'}`);
  const failures = await listFailures(template, expectedPrompts[index]!);
  for (const failure of failures) console.log(`  ${failure}`);
  if (failures.length > 0) failingCount++;
}
const promptCount = expectedPrompts.flat().filter((prompt) => prompt !== null).length;
console.log(`${promptCount} prompts compared. ${failingCount} of ${templates.length} templates have failures.`);
process.exitCode = failingCount > 0 ? 1 : 0;
