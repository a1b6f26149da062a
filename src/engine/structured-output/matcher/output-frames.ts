import { type ReasoningSyntax, THINK_TAGS } from '../../../common/output-syntax.ts';
import type { GrammarSource } from '../grammar-source.ts';
import { SchemaPlanner } from '../plan/schema-planner.ts';
import { allowText, END, expectAny, expectFrame, expectText } from './continuations.ts';
import { excludePrefix } from './exclude-prefix.ts';
import { type Continuation, type Frame, toByteString } from './frame.ts';
import { JsonReader } from './json-reader.ts';
import { createTextFrame } from './text-frame.ts';
import { compileToolCalls, expectTextWithoutCall } from './tool-call-frames.ts';
import { COMPACT_STYLE, INDENTED_STYLE } from './whitespace-frame.ts';

/** What may follow the reasoning. */
interface ContentGrammar {
  readonly toolCalls?: Continuation;
  /** Reads the JSON, or the text of a `TextFormat`. Absent if the output must be neither. */
  readonly expectValue?: (next: Continuation) => Continuation;
  readonly allowsText: boolean;
}

/**
 * Compiles the entire output: reasoning, and then tool calls, JSON or text. Throws a `RequestError` for an invalid
 * schema.
 */
export function compileOutputGrammar(source: GrammarSource, tenant: string): Continuation {
  const { reasoningSyntax = THINK_TAGS, json, calls } = source;
  const planner = new SchemaPlanner(tenant);
  const toolCalls = calls?.tools.length ? compileToolCalls(calls, planner) : undefined;
  const jsonPlan = json && !calls?.required ? planner.planValue(json) : undefined;
  const reader = new JsonReader(source.isCompact ? COMPACT_STYLE : INDENTED_STYLE);
  const content: ContentGrammar = {
    toolCalls,
    // SentencePiece models begin with a space.
    expectValue: jsonPlan && ((next) => allowText(' ', reader.compileValue(jsonPlan, next))),
    allowsText: !json && calls?.required === false,
  };
  return (reasoningSyntax.messages ? compileMessages : compileSingleMessage)(source, reasoningSyntax, content);
}

/**
 * Compiles an output of reasoning, and then the text that `frame` reads. That text never starts with what the output
 * parser would remove from it: the start of reasoning, or one of the two line breaks that may follow its end.
 */
export function compileTextOutput(source: GrammarSource, frame: Frame): Continuation {
  const { reasoning, reasoningSyntax = THINK_TAGS } = source;
  const { start, end, messages } = reasoningSyntax;
  const content = expectFrame(frame);
  if (messages) return compileMessages(source, reasoningSyntax, { expectValue: () => content, allowsText: false });
  if (reasoning === 'closed') return content;
  const earlyContent = expectFrame(excludePrefix(frame, '\n'));
  const next = expectAny(earlyContent, expectText('\n', earlyContent), expectText('\n\n', content));
  const reasoningText = expectFrame(createTextFrame({ marker: end, next, canEnd: false }));
  if (reasoning === 'open') return reasoningText;
  return expectAny(expectText(start, reasoningText), expectFrame(excludePrefix(frame, toByteString(start))));
}

function compileSingleMessage(
  { reasoning, calls }: GrammarSource,
  { start, end, contentStart, contentEnd }: ReasoningSyntax,
  { toolCalls, expectValue, allowsText }: ContentGrammar,
): Continuation {
  const marker = calls?.syntax.startMarker ?? '';
  const { otherStartMarker: otherMarker, textHeader } = calls?.syntax ?? {};
  const markers = textHeader ? [''] : otherMarker ? [marker, otherMarker] : [marker];
  const alternatives = toolCalls ? markers.map((text) => allowText(' ', expectText(text, toolCalls))) : [];
  if (expectValue) alternatives.push(expectValue(END));
  if (allowsText) {
    const text =
      marker === ''
        ? expectTextWithoutCall(calls!.syntax)
        : expectFrame(createTextFrame({ marker, otherMarker, next: toolCalls, canEnd: true }));
    alternatives.push(expectText(textHeader ?? '', text));
  }
  const content = expectAny(...alternatives);
  if (reasoning === 'closed') return content;
  if (expectValue && contentStart !== '')
    alternatives.push(expectText(contentStart, allowText('\n', expectValue(allowText(contentEnd, END)))));
  const next = allowText('\n', allowText('\n', expectAny(...alternatives)));
  const reasoningText = expectFrame(createTextFrame({ marker: end, next, canEnd: false }));
  return reasoning === 'open' ? reasoningText : expectAny(expectText(start, reasoningText), content);
}

/** Any number of messages of reasoning or text, then the tool calls or the JSON. */
function compileMessages(
  { reasoning }: GrammarSource,
  { start, end, contentStart, contentEnd, preambleStart, messages }: ReasoningSyntax,
  { toolCalls, expectValue, allowsText }: ContentGrammar,
): Continuation {
  const nextMessage = expectText(messages!.start, (step) => message(step));
  const reasoningText = expectFrame(createTextFrame({ marker: end, next: nextMessage, canEnd: false }));
  const text = expectFrame(createTextFrame({ marker: contentEnd, next: nextMessage, canEnd: true }));
  const content = allowsText ? text : expectValue?.(END);
  const message: Continuation = expectAny(
    expectText(start, reasoningText),
    ...(content ? [expectText(contentStart, content)] : []),
    ...(preambleStart && allowsText ? [expectText(preambleStart, text)] : []),
    ...(toolCalls ? [toolCalls] : []),
  );
  if (reasoning === 'closed') return content ?? expectText(contentEnd, nextMessage);
  return reasoning === 'open' ? reasoningText : message;
}
