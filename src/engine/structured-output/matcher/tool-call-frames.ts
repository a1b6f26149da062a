import { CALL_ID_PLACEHOLDER, listCallHeaders, type ToolCallSyntax } from '../../../common/output-syntax.ts';
import type { GrammarSource } from '../grammar-source.ts';
import type { SchemaPlanner } from '../plan/schema-planner.ts';
import type { StringPlan } from '../plan/string-plan.ts';
import type { ValuePlan } from '../plan/value-plan.ts';
import { DelimitedReader, expectMembers, PythonicReader, TaggedReader } from './argument-readers.ts';
import { END, expectAny, expectFrame, expectText } from './continuations.ts';
import { type Continuation, type Frame, LiteralFrame, toByteString } from './frame.ts';
import { JsonReader } from './json-reader.ts';
import { createRawValueRule, RawStringFrame } from './raw-string-frame.ts';
import { createTextFrame } from './text-frame.ts';
import { COMPACT_STYLE, INDENTED_STYLE, TEMPLATE_STYLE } from './whitespace-frame.ts';

const JSON_STYLES = { compact: COMPACT_STYLE, spaced: TEMPLATE_STYLE, indented: INDENTED_STYLE };
const NAME_CHARACTER = /[\w.-]/;
const CALL_ID_SCHEMA = { text: '{"type":"string","pattern":"^[a-zA-Z0-9]{9}$"}', field: '', strict: true };
/** Bytes that could begin or continue a call, and so cannot begin the text after one. */
const CALL_BYTES = new Set(Buffer.from('<{}[],;'));

/** Compiles the tool calls after `startMarker`, or from the first one's header if they are messages. */
export function compileToolCalls(
  { syntax, tools, required, parallel }: NonNullable<GrammarSource['calls']>,
  planner: SchemaPlanner,
): Continuation {
  const allowsTrailingText = required && parallel && !syntax.messages;
  const end = expectText(syntax.afterLastCall, allowsTrailingText ? expectAny(END, expectTrailingText(syntax)) : END);
  const nextCall = expectText(syntax.separator, (step) => call(step));
  const expectArguments = compileArguments(syntax, planner, parallel ? expectAny(end, nextCall) : end);
  const headers = tools.flatMap((tool) => {
    // The templates of the delimited notation sort keys, both in a tool's declaration and in a call.
    const next = expectArguments(planner.planArguments(tool, { sortsKeys: syntax.call.kind === 'delimited' }));
    return listCallHeaders(syntax, tool.name).map((text) => ({ text, next }));
  });
  const call: Continuation = expectMarkup(headers, planner);
  return syntax.messages ? call : expectText(syntax.beforeFirstCall, call);
}

/** Reads one of several texts, which may have call ids. Texts that are equal up to an id have one character after it. */
function expectMarkup(options: readonly { text: string; next: Continuation }[], planner: SchemaPlanner): Continuation {
  const groups = Map.groupBy(options, ({ text }) => text.slice(0, text.indexOf(CALL_ID_PLACEHOLDER) + 1));
  const literals = [...groups].flatMap(([prefix, group]) => {
    if (prefix === '') return group;
    const idEnd = group[0]!.text.charAt(prefix.length);
    const rest = group.map(({ text, next }) => ({ text: text.slice(prefix.length + 1), next }));
    const idPlan = planner.planValue(CALL_ID_SCHEMA).domains[0] as StringPlan;
    const id = RawStringFrame.start(idPlan, [], createRawValueRule(idEnd), expectMarkup(rest, planner));
    return [{ text: prefix.slice(0, -1), next: expectFrame(id) }];
  });
  if (literals.length === 1) return expectText(literals[0]!.text, literals[0]!.next);
  return expectFrame(new LiteralFrame(literals.map(({ text, next }) => ({ bytes: toByteString(text), next }))));
}

/** The result compiles the rest of a call after its header. */
function compileArguments(
  { call }: ToolCallSyntax,
  planner: SchemaPlanner,
  next: Continuation,
): (plan: ValuePlan) => Continuation {
  if (call.kind === 'tagged' || call.kind === 'pythonic') {
    const reader = call.kind === 'tagged' ? new TaggedReader(call) : new PythonicReader(call);
    return (plan) => (step) => expectMembers(step, plan, reader, next);
  }
  const style = 'spacing' in call ? JSON_STYLES[call.spacing] : TEMPLATE_STYLE;
  const reader = call.kind === 'delimited' ? new DelimitedReader(call) : new JsonReader(style);
  const end = call.kind === 'message' ? next : expectMarkup([{ text: call.argumentsEnd, next }], planner);
  return (plan) => reader.compileValue(plan, end);
}

/** For a syntax without a start marker: any text that does not start as a call does. */
export function expectTextWithoutCall({ beforeFirstCall, call }: ToolCallSyntax): Continuation {
  const rule = { isAnchored: true, canEnd: true };
  if (call.kind !== 'pythonic') return expectFrame(createTextFrame({ ...rule, marker: `${beforeFirstCall}{"name"` }));
  const remainingText = createTextFrame({ marker: '', canEnd: true });
  const name: Frame = {
    canEnd: true,
    advance(byte, step) {
      const character = String.fromCharCode(byte);
      if (character !== '(') step.frames.push(NAME_CHARACTER.test(character) ? name : remainingText);
    },
  };
  const next = expectFrame(name);
  return beforeFirstCall === '' ? next : expectFrame(createTextFrame({ ...rule, marker: beforeFirstCall, next }));
}

/**
 * Allows text after required tool calls, at which the tool call parser ends the output. Without it, a model that would
 * continue with text can only generate another call, and repeats that until its token limit.
 */
function expectTrailingText({ startMarker }: ToolCallSyntax): Continuation {
  const markerByte = toByteString(startMarker).charCodeAt(0);
  const remainingText = createTextFrame({ marker: '', canEnd: true });
  const first = expectFrame({
    advance(byte, step) {
      if (byte > 0x20 && byte !== markerByte && !CALL_BYTES.has(byte)) step.frames.push(remainingText);
    },
  });
  const allowSpace = (next: Continuation) => expectAny(next, expectText(' ', next), expectText('\n', next));
  return allowSpace(allowSpace(first));
}
