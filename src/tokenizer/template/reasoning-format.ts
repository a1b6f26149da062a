import { type ReasoningSyntax, TAG_PATTERN, THINK_TAGS } from '../../common/output-syntax.ts';
import type { ChatMessage, MessageShape } from '../chat.ts';
import { REASONING_SYNTAXES } from './known-syntaxes.ts';
import {
  ASSISTANT_MESSAGE,
  createMessage,
  createToolLoop,
  type ProbeRenderer,
  SECOND_USER_MESSAGE,
  TOOLS,
  USER_MESSAGE,
} from './probe-chats.ts';

/** How a model writes its reasoning, and the template variables that control it. */
export interface ReasoningFormat {
  /** Undefined if the model does not reason. */
  readonly reasoningSyntax?: ReasoningSyntax;
  /** The boolean variable that turns reasoning on and off, if the template has one. */
  readonly thinkingVariable?: string;
  /** The variable for the reasoning effort and the levels that it accepts, if the template has one. */
  readonly effort?: { readonly variable: string; readonly levels: readonly string[] };
}

const THINKING_VARIABLES = ['enable_thinking', 'thinking'];
/** In ascending order. */
const EFFORT_LEVELS = ['none', 'minimal', 'low', 'medium', 'high', 'xhigh', 'max'];
const EFFORT_VARIABLES = ['reasoning_effort', 'reasoning_strength'];
const REASONING_TEXT = 'A thought';
const REASONED_ANSWER = { ...ASSISTANT_MESSAGE, reasoning: REASONING_TEXT };
const TAGGED_REASONING = new RegExp(
  String.raw`(${TAG_PATTERN})\s*${REASONING_TEXT}\s*(${TAG_PATTERN})\s*${ASSISTANT_MESSAGE.content}`,
);

/** How the template expects an assistant message's reasoning. */
export function detectReasoningShape(render: ProbeRenderer): MessageShape {
  const renderAnswer = (answer: ChatMessage, messageShape: MessageShape) =>
    render([USER_MESSAGE, answer], { generationPromptMode: 'none', messageShape });
  if (renderAnswer(REASONED_ANSWER, {}).includes(REASONING_TEXT))
    return renderAnswer(ASSISTANT_MESSAGE, {}) === '' ? { hasEmptyReasoning: true } : {};
  const blockShape = { hasThinkingBlocks: true };
  return TAGGED_REASONING.test(renderAnswer(REASONED_ANSWER, blockShape)) ? blockShape : {};
}

export function detectReasoningFormat(render: ProbeRenderer): ReasoningFormat {
  const renderWith = (templateArguments: Record<string, unknown>) => render([USER_MESSAGE], { templateArguments });
  const thinkingVariable = THINKING_VARIABLES.find(
    (name) => renderWith({ [name]: true }) !== renderWith({ [name]: false }),
  );
  const thinkingArguments = (isEnabled: boolean) => ({ [thinkingVariable ?? THINKING_VARIABLES[0]!]: isEnabled });
  const templateArguments = thinkingArguments(true);
  const text = [
    renderWith(templateArguments),
    renderWith(thinkingArguments(false)),
    render([USER_MESSAGE, REASONED_ANSWER], { generationPromptMode: 'none', templateArguments }),
    render(createToolLoop({ reasoning: REASONING_TEXT }), { tools: TOOLS, templateArguments }),
  ].join('');
  const match: (typeof REASONING_SYNTAXES)[number] | undefined =
    REASONING_SYNTAXES.find(({ syntax }) => hasMarkers(text, syntax)) ??
    deriveReasoningTags(text) ??
    REASONING_SYNTAXES.find(({ syntax, cue }) => (cue && text.includes(cue)) || stripsReasoning(render, syntax));

  const effort = EFFORT_VARIABLES.values()
    .map((variable) => {
      const levels = match?.effortLevels?.[variable] ?? EFFORT_LEVELS;
      const texts = levels.map((level) => renderWith({ ...thinkingArguments(true), [variable]: level }));
      return new Set(texts).size > 1 && { variable, levels: levels.filter((_, index) => texts[index] !== '') };
    })
    .find((candidate) => candidate !== false);
  return { reasoningSyntax: match?.syntax, thinkingVariable, effort };
}

function deriveReasoningTags(text: string): { syntax: ReasoningSyntax } | undefined {
  const [, start, end] = TAGGED_REASONING.exec(text) ?? [];
  return start && end ? { syntax: { ...THINK_TAGS, start, end } } : undefined;
}

/** Messages need parsing even if the template never renders one with reasoning. */
function hasMarkers(text: string, { start, contentStart, messages }: ReasoningSyntax): boolean {
  return text.includes(contentStart) && (messages !== undefined || text.includes(start));
}

/** Whether the template removes reasoning in `syntax` from the content of an earlier turn. */
function stripsReasoning(render: ProbeRenderer, { start, end, contentStart }: ReasoningSyntax): boolean {
  if (contentStart !== '') return false;
  const answer = createMessage('assistant', `${start}\n${REASONING_TEXT}\n${end}${ASSISTANT_MESSAGE.content}`);
  const text = render([USER_MESSAGE, answer, SECOND_USER_MESSAGE]);
  return text.includes(ASSISTANT_MESSAGE.content) && !text.includes(REASONING_TEXT);
}

/**
 * Maps a request's reasoning fields to the template's own variables. If the template cannot turn reasoning off, it gets
 * its lowest effort instead.
 */
export function createReasoningArguments(
  { reasoningSyntax, thinkingVariable, effort }: ReasoningFormat,
  thinking?: boolean,
  requestedLevel?: string,
): Record<string, unknown> {
  const level = reasoningSyntax && effort && !thinkingVariable && thinking === false ? 'none' : requestedLevel;
  return {
    [thinkingVariable ?? THINKING_VARIABLES[0]!]: reasoningSyntax && thinking,
    [effort?.variable ?? EFFORT_VARIABLES[0]!]: level && effort ? findNearestLevel(level, effort.levels) : level,
  };
}

/** A tie goes to the higher level. An unknown `level` is left for the template to accept or reject. */
function findNearestLevel(level: string, levels: readonly string[]): string {
  const rank = EFFORT_LEVELS.indexOf(level);
  const getDistance = (other: string) => Math.abs(EFFORT_LEVELS.indexOf(other) - rank);
  return rank < 0 ? level : levels.reduce((best, next) => (getDistance(next) <= getDistance(best) ? next : best));
}
