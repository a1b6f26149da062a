import type { Chat, ChatMessage, MessageShape } from '../chat.ts';
import {
  ASSISTANT_MESSAGE,
  createToolLoop,
  type ProbeRenderer,
  SECOND_USER_MESSAGE,
  SYSTEM_MESSAGE,
  TOOL,
  TOOLS,
  USER_MESSAGE,
} from './probe-chats.ts';
import { detectReasoningFormat, detectReasoningShape, type ReasoningFormat } from './reasoning-format.ts';
import { detectToolFormat, type ToolFormat } from './tool-format.ts';

/** What the model's chat template can render, and the model's syntax for tool calls and reasoning. */
export interface TemplateCapabilities extends ToolFormat, ReasoningFormat {
  readonly supportsParallelToolCalls: boolean;
  /** Whether a message with tool calls may have both reasoning and content. */
  readonly supportsReasoningAndContentWithCalls: boolean;
  readonly supportsUserAfterToolResult: boolean;
  /** Whether it renders a call whose arguments are not a JSON object. */
  readonly supportsMalformedArguments: boolean;
  /** Whether it renders a tool that has neither a description nor parameters. */
  readonly supportsBareTools: boolean;
  /** Whether it renders a parameter that has `enum` or `oneOf`, and a `default` that is not a string. */
  readonly supportsNonStringChoiceDefaults: boolean;
  readonly supportsLeadingSystemMessage: boolean;
  /** Mistral's template renders the system prompt only if the last message is a user message. */
  readonly rendersSystemWhenAssistantIsLast: boolean;
  readonly supportsSystemWithoutUser: boolean;
  readonly supportsToolsWithoutUser: boolean;
  readonly supportsNonLeadingSystemMessage: boolean;
  /** Whether the first message after the system prompt may be the assistant's, without tools and with them. */
  readonly supportsAssistantFirst: boolean;
  readonly supportsAssistantFirstWithTools: boolean;
  readonly supportsAssistantWithoutUser: boolean;
  readonly supportsDocuments: boolean;
}

const DOCUMENT = { doc_id: 1, title: 'A title', text: 'A passage' };
const INTEGER_CHOICE_PARAMETERS = {
  type: 'object',
  properties: { x: { type: 'integer', description: 'A number', enum: [1, 2], default: 1 } },
  required: [],
};

function createProbeRenderer(render: (chat: Chat) => string, messageShape: MessageShape): ProbeRenderer {
  const tryRender: ProbeRenderer = (messages, fields) => {
    try {
      return render({ messages, generationPromptMode: 'add', messageShape, ...fields });
    } catch {
      return '';
    }
  };
  // Hermes's template for tools fails without them.
  const requiresTools = tryRender([USER_MESSAGE]) === '';
  return requiresTools ? (messages, fields) => tryRender(messages, { tools: TOOLS, ...fields }) : tryRender;
}

/** Renders small probe chats, so that a fine-tune or a custom template needs no configuration. */
export function detectTemplateCapabilities(render: (chat: Chat) => string): TemplateCapabilities {
  const reasoningShape = detectReasoningShape(createProbeRenderer(render, {}));
  const reasoningFormat = detectReasoningFormat(createProbeRenderer(render, reasoningShape));
  const toolFormat = detectToolFormat(
    (shape) => createProbeRenderer(render, { ...reasoningShape, ...shape }),
    reasoningFormat.reasoningSyntax,
  );
  const messageShape = { ...reasoningShape, ...toolFormat.messageShape };
  const tryRender = createProbeRenderer(render, messageShape);
  function rendersInOrder(...messages: ChatMessage[]): boolean {
    return new RegExp(messages.map(({ content }) => content).join('.*'), 's').test(tryRender(messages));
  }
  const acceptsCalls = (messages: ChatMessage[]) =>
    !toolFormat.rendersToolCalls || tryRender(messages, { tools: TOOLS }) !== '';
  const renderCalls = (callCount: number) => tryRender(createToolLoop({ callCount }), { tools: TOOLS });
  const dropsSecondCall = toolFormat.rendersToolCalls && renderCalls(1) === renderCalls(2);
  const readsToolsVariable = toolFormat.toolListLocation === 'variable';
  const acceptsTool = (tool: object) =>
    !readsToolsVariable || tryRender([USER_MESSAGE], { tools: [{ type: 'function', function: tool }] }) !== '';
  return {
    ...toolFormat,
    ...reasoningFormat,
    messageShape,
    supportsParallelToolCalls: acceptsCalls(createToolLoop({ callCount: 2 })) && !dropsSecondCall,
    supportsReasoningAndContentWithCalls: acceptsCalls(createToolLoop({ reasoning: 'A thought', content: 'A note' })),
    supportsUserAfterToolResult: acceptsCalls([...createToolLoop(), SECOND_USER_MESSAGE]),
    supportsMalformedArguments: acceptsCalls(createToolLoop({ argumentsJson: '{"x' })),
    supportsBareTools: acceptsTool({ name: TOOL.name }),
    supportsNonStringChoiceDefaults: acceptsTool({ ...TOOL, parameters: INTEGER_CHOICE_PARAMETERS }),
    supportsLeadingSystemMessage: rendersInOrder(SYSTEM_MESSAGE, USER_MESSAGE),
    rendersSystemWhenAssistantIsLast: tryRender([SYSTEM_MESSAGE, USER_MESSAGE, ASSISTANT_MESSAGE]).includes(
      SYSTEM_MESSAGE.content,
    ),
    supportsSystemWithoutUser: rendersInOrder(SYSTEM_MESSAGE),
    supportsToolsWithoutUser:
      !readsToolsVariable || tryRender([SYSTEM_MESSAGE], { tools: TOOLS }).includes(TOOL.description),
    supportsNonLeadingSystemMessage: rendersInOrder(
      USER_MESSAGE,
      ASSISTANT_MESSAGE,
      SYSTEM_MESSAGE,
      SECOND_USER_MESSAGE,
    ),
    supportsAssistantFirst: rendersAssistantFirst(tryRender),
    supportsAssistantFirstWithTools: rendersAssistantFirst(tryRender, readsToolsVariable ? TOOLS : undefined),
    supportsAssistantWithoutUser: rendersInOrder(ASSISTANT_MESSAGE),
    supportsDocuments:
      tryRender([USER_MESSAGE], { templateArguments: { documents: [DOCUMENT] } }) !== tryRender([USER_MESSAGE]),
  };
}

/** A template may raise an error, drop the message, or render it as the user's, as Llama 3's does with tools. */
function rendersAssistantFirst(tryRender: ProbeRenderer, tools?: Chat['tools']): boolean {
  return [[], [SYSTEM_MESSAGE]].every((leadingMessages) => {
    const render = (...messages: ChatMessage[]) => tryRender([...leadingMessages, ...messages], { tools });
    if (render(USER_MESSAGE) === '') return true;
    const text = render(ASSISTANT_MESSAGE, USER_MESSAGE);
    return (
      text.includes(ASSISTANT_MESSAGE.content) && text !== render({ ...ASSISTANT_MESSAGE, role: 'user' }, USER_MESSAGE)
    );
  });
}
