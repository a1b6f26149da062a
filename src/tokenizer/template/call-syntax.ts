import {
  CALL_ID_PLACEHOLDER,
  formatMessageHeader,
  type ReasoningSyntax,
  TAG_PATTERN,
  type ToolCallSyntax,
} from '../../common/output-syntax.ts';
import { type CallRenderer, deriveCallNotation, PROBE_ARGUMENTS } from './call-notation.ts';
import { CALL_STOP_TOKENS } from './known-syntaxes.ts';
import {
  ASSISTANT_MESSAGE,
  createToolLoop,
  type ProbeRenderer,
  TOOL,
  TOOL_CALL_ID,
  TOOLS,
  USER_MESSAGE,
} from './probe-chats.ts';

// Derives the text around tool calls by comparing a turn of calls with a turn of text.

const TAGS = new RegExp(TAG_PATTERN, 'g');
const TAGS_AND_CHARACTERS = new RegExp(String.raw`${TAG_PATTERN}|\S`, 'g');
/** Splits the text before the first name into the start marker, `beforeFirstCall` and `nameStart`. */
const OPENINGS = [
  /^([^{]*?)([\s[]*)(\{.*)$/s,
  new RegExp(String.raw`^(${TAG_PATTERN})(\s*(?:\[$)?)(.*)$`, 's'),
  /^(.*?)(\[?)()$/s,
];

/** Undefined if the template renders no calls, or renders them in a way that `ToolCallSyntax` cannot describe. */
export function deriveCallSyntax(render: ProbeRenderer, reasoning?: ReasoningSyntax): ToolCallSyntax | undefined {
  const messages = reasoning?.messages;
  const renderTurn = (message = ASSISTANT_MESSAGE) => {
    const text = render([USER_MESSAGE, message], { tools: TOOLS, generationPromptMode: 'none' });
    const turn = (text.split(USER_MESSAGE.content)[1] ?? '').replaceAll(TOOL_CALL_ID, CALL_ID_PLACEHOLDER);
    return messages ? turn.replaceAll(formatMessageHeader(messages, TOOL.name), '') : turn;
  };
  const renderCalls: CallRenderer = (argumentsJson, callCount) =>
    renderTurn(createToolLoop({ argumentsJson, callCount })[1]).split(TOOL.name);
  const twoCalls = renderCalls(PROBE_ARGUMENTS, 2);
  const [beforeName = '', ...calls] = twoCalls.length === 3 ? twoCalls : renderCalls(PROBE_ARGUMENTS, 1);
  const notation = calls.length > 0 ? deriveCallNotation(calls, renderCalls) : undefined;
  const [header = '', footer] = renderTurn().split(ASSISTANT_MESSAGE.content);
  if (!notation || footer === undefined) return undefined;

  // A turn of calls may start with empty reasoning even if a turn of text does not.
  const afterHeader = removeCommonPrefix(beforeName, header);
  const opening = reasoning ? afterHeader.split(reasoning.end).at(-1)!.trimStart() : afterHeader;
  // The model could not generate calls that follow the end of its turn.
  if (footer.match(TAGS)?.some((tag) => opening.includes(tag))) return undefined;
  const [, startMarker = '', beforeFirstCall = '', nameStart = ''] = OPENINGS.values()
    .map((pattern) => pattern.exec(opening))
    .find((match) => match !== null)!;
  const { betweenCalls } = notation;
  if (betweenCalls !== undefined && !betweenCalls.endsWith(nameStart)) return undefined;
  const call = notation.createSyntax(nameStart);

  const ending = splitEnding(notation.afterCalls, betweenCalls ?? '', footer);
  const { afterLastCall, stopTokens = CALL_STOP_TOKENS.get(startMarker) } = ending;
  const isList = beforeFirstCall.includes('[');
  const defaultSeparator = isList ? ', ' : startMarker === '' ? '; ' : afterLastCall + startMarker + beforeFirstCall;
  const separator = betweenCalls?.slice(0, betweenCalls.length - nameStart.length) ?? defaultSeparator;
  const hasCallIds = (nameStart + call.nameEnd + call.argumentsEnd).includes(CALL_ID_PLACEHOLDER);
  if ((startMarker + separator + afterLastCall).includes(CALL_ID_PLACEHOLDER)) return undefined;
  const syntax = { startMarker, beforeFirstCall, separator, afterLastCall, call, hasCallIds, stopTokens };
  if (startMarker === '' && call.kind !== 'json' && call.kind !== 'pythonic') {
    // Only a marker at the end of the prompt can announce such a call.
    if (separator.trim() === '' || !render([USER_MESSAGE], { tools: TOOLS }).endsWith(separator)) return undefined;
    return {
      ...syntax,
      startMarker: separator,
      textHeader: header.slice(header.lastIndexOf(separator) + separator.length),
    };
  }
  if (!messages) return syntax;
  // A checkpoint may not list the end of a turn of messages as an EOS token.
  const turnEnds = footer.match(TAGS)?.slice(0, 1);
  return { ...syntax, messages, separator: afterLastCall + messages.end + messages.start, stopTokens: turnEnds };
}

/** Removes what `text` and `other` both start with. A tag is never split, and whitespace is ignored. */
export function removeCommonPrefix(text: string, other: string): string {
  const otherParts = other.match(TAGS_AND_CHARACTERS) ?? [];
  const firstDifference = text.matchAll(TAGS_AND_CHARACTERS).find(([part], index) => part !== otherParts[index]);
  return text.slice(firstDifference?.index ?? text.length);
}

/** Splits the text after the last call where the model's turn ends. */
function splitEnding(
  afterCalls: string,
  betweenCalls: string,
  footer: string,
): Pick<ToolCallSyntax, 'afterLastCall' | 'stopTokens'> {
  const footerTags = footer.match(TAGS) ?? [];
  const [firstEnd] = [footer, ...footerTags]
    .map((end) => (end.trim() === '' ? -1 : afterCalls.indexOf(end)))
    .filter((index) => index >= 0)
    .sort((left, right) => left - right);
  if (firstEnd !== undefined) return { afterLastCall: afterCalls.slice(0, firstEnd) };
  // A turn of calls has its own end token, such as `<|eom_id|>`, which a checkpoint may not list as an EOS token.
  const lastTag = afterCalls.match(TAGS)?.at(-1);
  if (footerTags.length === 0 || lastTag === undefined || betweenCalls.includes(lastTag))
    return { afterLastCall: afterCalls };
  return { afterLastCall: afterCalls.slice(0, afterCalls.lastIndexOf(lastTag)), stopTokens: [lastTag, footerTags[0]!] };
}
