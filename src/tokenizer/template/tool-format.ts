import { HERMES_SYNTAX, type ReasoningSyntax, type ToolCallSyntax } from '../../common/output-syntax.ts';
import type { ChatMessage, MessageShape } from '../chat.ts';
import { deriveCallSyntax } from './call-syntax.ts';
import { CONTENT_CALL_SYNTAXES, createHarmonySyntax } from './known-syntaxes.ts';
import {
  createToolLoop,
  type ProbeRenderer,
  SYSTEM_MESSAGE,
  TOOL,
  TOOL_RESULT,
  TOOLS,
  USER_MESSAGE,
} from './probe-chats.ts';

/** How tools and their calls reach the model. */
export interface ToolFormat {
  /**
   * Where the template reads tools: the `tools` variable, or the `tools` field of the system message. If undefined, tools
   * are written into the system prompt.
   */
  readonly toolListLocation?: 'variable' | 'systemMessage';
  /** Whether the template renders tools only in a chat that has a system message. */
  readonly requiresSystemMessageForTools?: boolean;
  /** If false, calls are written into the content of assistant messages. */
  readonly rendersToolCalls: boolean;
  /** If false, results are written into user messages. */
  readonly rendersToolResults: boolean;
  readonly toolCallSyntax: ToolCallSyntax;
  readonly messageShape?: MessageShape;
}

const HARMONY_CALL = / to=functions\.probe\b([^{]*<\|message\|>)\{"x": ?1\}<\|call\|>/;
const OTHER_ARGUMENTS = '{"x": 2}';
/** In order of preference. */
const CALL_SHAPES: readonly MessageShape[] = [
  {},
  { hasTextArguments: true },
  { hasNullContent: true },
  { hasTextArguments: true, hasNullContent: true },
];
const GENERIC_FORMAT: ToolFormat = {
  rendersToolCalls: false,
  rendersToolResults: false,
  toolCallSyntax: HERMES_SYNTAX,
};

export function detectToolFormat(
  createRenderer: (shape: MessageShape) => ProbeRenderer,
  reasoningSyntax?: ReasoningSyntax,
): ToolFormat {
  for (const shape of CALL_SHAPES) {
    const render = createRenderer(shape);
    const loopText = render(createToolLoop(), { tools: TOOLS });
    // A template that prints an object as Python does expects text.
    if (!rendersArguments(render) || loopText.includes("{'x': 1}")) continue;
    const syntax = matchHarmonyCall(loopText) ?? deriveCallSyntax(render, reasoningSyntax);
    return syntax && loopText.includes(TOOL_RESULT.content) ? createToolFormat(render, shape, syntax) : GENERIC_FORMAT;
  }
  return detectContentCalls(createRenderer({})) ?? GENERIC_FORMAT;
}

function rendersArguments(render: ProbeRenderer, content?: string): boolean {
  const renderLoop = (argumentsJson?: string) => render(createToolLoop({ argumentsJson, content }), { tools: TOOLS });
  return renderLoop() !== renderLoop(OTHER_ARGUMENTS);
}

function matchHarmonyCall(loopText: string): ToolCallSyntax | undefined {
  const afterRecipient = HARMONY_CALL.exec(loopText)?.[1];
  return afterRecipient === undefined ? undefined : createHarmonySyntax(` to=RECIPIENT${afterRecipient}`);
}

function createToolFormat(render: ProbeRenderer, shape: MessageShape, toolCallSyntax: ToolCallSyntax): ToolFormat {
  const rendersTools = (messages: ChatMessage[]) => render(messages, { tools: TOOLS }).includes(TOOL.description);
  const requiresSystemMessageForTools = !rendersTools(createToolLoop());
  if (requiresSystemMessageForTools && !rendersTools([SYSTEM_MESSAGE, USER_MESSAGE])) {
    // DeepSeek's templates omit the tools, and most of them omit or garble some calls, so they get neither.
    const isWritable = 'spacing' in toolCallSyntax.call && !toolCallSyntax.hasCallIds;
    return isWritable ? { rendersToolCalls: false, rendersToolResults: true, toolCallSyntax } : GENERIC_FORMAT;
  }
  return {
    toolListLocation: 'variable',
    requiresSystemMessageForTools,
    rendersToolCalls: true,
    rendersToolResults: true,
    toolCallSyntax,
    messageShape: { ...shape, hasNoContentWithCalls: !rendersArguments(render, 'A note') },
  };
}

/** Detects a template that renders tools and results, and expects calls in the content. */
function detectContentCalls(render: ProbeRenderer): ToolFormat | undefined {
  const rendersLoop = (text: string) => text.includes(TOOL.description) && text.includes(TOOL_RESULT.content);
  const loopText = render(createToolLoop(), { tools: TOOLS });
  if (rendersArguments(render)) return undefined;
  const toolListLocation = rendersLoop(loopText) ? 'variable' : 'systemMessage';
  const text =
    toolListLocation === 'variable'
      ? loopText
      : render([SYSTEM_MESSAGE, ...createToolLoop()], { tools: TOOLS, hasToolsInSystemMessage: true });
  const match = rendersLoop(text) ? CONTENT_CALL_SYNTAXES.find(({ cue }) => text.includes(cue)) : undefined;
  return (
    match && {
      toolListLocation,
      requiresSystemMessageForTools: toolListLocation === 'systemMessage',
      rendersToolCalls: false,
      rendersToolResults: true,
      toolCallSyntax: match.syntax,
    }
  );
}
