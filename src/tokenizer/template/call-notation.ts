import {
  CALL_ID_PLACEHOLDER,
  CDATA_START,
  LITERAL_SPELLINGS,
  type LiteralSpellings,
  type NamedCallSyntax,
  PYTHON_LITERALS,
  TAG_PATTERN,
} from '../../common/output-syntax.ts';

// Derives the notation of a call's arguments from the text between the keys and values of a probe call.

/** Returns the assistant's turn, split at each call's name. */
export type CallRenderer = (argumentsJson: string, callCount: number) => string[];

export const PROBE_ARGUMENTS = '{"key_a": "value_a", "key_b": "value_b"}';

export interface CallNotation {
  createSyntax(nameStart: string): NamedCallSyntax;
  /** From the first call's `argumentsEnd` to the second's name. Undefined if the template renders only one call. */
  readonly betweenCalls?: string;
  /** From the last call's `argumentsEnd` on. */
  readonly afterCalls: string;
}

/** The text around the keys and values of `PROBE_ARGUMENTS`. */
interface ArgumentGaps {
  readonly afterName: string;
  readonly afterKey: string;
  readonly afterFirstValue: string;
  readonly afterLastValue: string;
}

/** A syntax without its `nameStart`, and the text from the last value to the end of its `argumentsEnd`. */
interface NotationMatch {
  createSyntax(nameStart: string): NamedCallSyntax;
  readonly callEnd: string;
}

const ARGUMENT_GAPS =
  /^(?<afterName>.*?)key_a(?<afterKey>.*?)value_a(?<afterFirstValue>.*?)key_b\k<afterKey>value_b(?<afterLastValue>.*)$/s;
const ENVELOPE_START = /^\{\s*(?:"type":\s*"function",\s*)?"name":\s*"$/;
const ENVELOPE_NAME_END = /^",\s*"(?:arguments|parameters)":\s*$/;
/** The end of the arguments, and the rest of any JSON object that encloses them. */
const JSON_END = new RegExp(String.raw`^("\s*\})((?:,\s*"\w+":\s*"${CALL_ID_PLACEHOLDER}")?\s*\})?`);
const LEADING_TAG = new RegExp(String.raw`^\s*(?:${TAG_PATTERN})`);

/** `calls` has the text after each name of one or two calls with `PROBE_ARGUMENTS`. */
export function deriveCallNotation(calls: readonly string[], renderCalls: CallRenderer): CallNotation | undefined {
  const callGaps = calls.map((text) => ARGUMENT_GAPS.exec(text)?.groups as ArgumentGaps | undefined);
  const [first, last] = [callGaps[0], callGaps.at(-1)];
  // The calls differ if the template numbers them.
  if (!first || !last || calls.length > 2 || first.afterName !== last.afterName) return undefined;
  const renderValue = (json: string) => renderCalls(`{"key_a": ${json}}`, 1)[1]?.split('key_a')[1] ?? '';
  const match =
    matchJson(last) ??
    matchPythonic(last, renderValue) ??
    matchDelimited(last, renderValue) ??
    matchTagged(last, renderValue);
  if (!match || !first.afterLastValue.startsWith(match.callEnd)) return undefined;
  return {
    createSyntax: match.createSyntax,
    betweenCalls: first === last ? undefined : first.afterLastValue.slice(match.callEnd.length),
    afterCalls: last.afterLastValue.slice(match.callEnd.length),
  };
}

/** Returns the text after the key of an argument with the value `json`. */
type ValueRenderer = (json: string) => string;

function matchJson({ afterName, afterKey, afterLastValue }: ArgumentGaps): NotationMatch | undefined {
  const [, nameEnd, indentation] = /^(.*)\{(\s*)"$/s.exec(afterName) ?? [];
  const [callEnd, , argumentsEnd = ''] = JSON_END.exec(afterLastValue) ?? [];
  if (!nameEnd || !callEnd || !/^": ?"$/.test(afterKey)) return undefined;
  const spacing = indentation ? 'indented' : afterKey.includes(' ') ? 'spaced' : 'compact';
  return {
    callEnd,
    createSyntax(nameStart) {
      const kind = ENVELOPE_START.test(nameStart) && ENVELOPE_NAME_END.test(nameEnd) ? 'json' : 'jsonArguments';
      return { kind, nameStart, nameEnd, argumentsEnd, spacing };
    },
  };
}

function matchPythonic(gaps: ArgumentGaps, renderValue: ValueRenderer): NotationMatch | undefined {
  const quote = /^=(["']?)$/.exec(gaps.afterKey)?.[1];
  if (gaps.afterName !== '(' || quote === undefined || !gaps.afterLastValue.startsWith(`${quote})`)) return undefined;
  const literals = { ...PYTHON_LITERALS, ...readLiterals(renderValue, '=') };
  return {
    callEnd: `${quote})`,
    createSyntax: (nameStart) => ({ kind: 'pythonic', nameStart, nameEnd: '(', argumentsEnd: ')', literals }),
  };
}

function matchDelimited(gaps: ArgumentGaps, renderValue: ValueRenderer): NotationMatch | undefined {
  const stringDelimiter = /^:(<.+>)$/.exec(gaps.afterKey)?.[1];
  const callEnd = `${stringDelimiter}}`;
  if (gaps.afterName !== '{' || !stringDelimiter || !gaps.afterLastValue.startsWith(callEnd)) return undefined;
  const delimitsAllValues = renderValue('1').startsWith(gaps.afterKey);
  const fields = {
    nameEnd: '',
    argumentsEnd: '',
    stringDelimiter,
    delimitsAllValues,
    literals: readLiterals(renderValue, ':'),
  };
  return { callEnd, createSyntax: (nameStart) => ({ kind: 'delimited', nameStart, ...fields }) };
}

function matchTagged(gaps: ArgumentGaps, renderValue: ValueRenderer): NotationMatch | undefined {
  const { afterName, afterKey: keyEnd, afterFirstValue, afterLastValue } = gaps;
  const [, nameEnd = '', keyStart] = /^(.*)(<.+)$/s.exec(afterName) ?? [];
  if (!keyStart || keyEnd.trim() === '' || !afterFirstValue.endsWith(keyStart)) return undefined;
  const valueEnd = afterFirstValue.slice(0, -keyStart.length);
  if (valueEnd.trim() === '' || !afterLastValue.startsWith(valueEnd)) return undefined;
  const argumentsEnd = LEADING_TAG.exec(afterLastValue.slice(valueEnd.length))?.[0];
  // Some templates put a value's type into its tag.
  if (!argumentsEnd || !renderValue('1').startsWith(keyEnd)) return undefined;
  const usesPythonContainers = renderValue('["a"]').includes("['a']");
  const usesCdata = renderValue('"<"').includes(CDATA_START);
  const literals = readLiterals(renderValue, keyEnd);
  const fields = { nameEnd, keyStart, keyEnd, valueEnd, argumentsEnd, usesCdata, usesPythonContainers, literals };
  return { callEnd: valueEnd + argumentsEnd, createSyntax: (nameStart) => ({ kind: 'tagged', nameStart, ...fields }) };
}

function readLiterals(renderValue: ValueRenderer, keyEnd: string): LiteralSpellings {
  const entries = ['true', 'false', 'null'].map((json) => [
    json,
    /^\w*/.exec(renderValue(json).slice(keyEnd.length))![0],
  ]);
  return Object.fromEntries(entries.filter(([json, spelling]) => LITERAL_SPELLINGS.get(spelling!) === json));
}
