import {
  CALL_ID_PLACEHOLDER,
  CDATA_END,
  CDATA_START,
  listClosingMarkup,
  type NamedCallSyntax,
  type TaggedCallSyntax,
} from '../../common/output-syntax.ts';
import { convertDelimitedJson } from '../../common/parsing/delimited-json.ts';
import { type Parser, TextReader } from '../../common/parsing/text-reader.ts';
import { ALL_TYPES, type TypeSet } from './parameter-types.ts';
import { convertKeywordArguments, peekKeywordArguments } from './pythonic-arguments.ts';
import { type CallParser, JsonCallParser, type ToolCallListener, type ToolCallRules } from './tool-call-parser.ts';
import { UnquotedValueConverter } from './unquoted-value.ts';

/** Far above any tool name or call id that a model generates. */
const MAX_NAME_LENGTH = 512;

/** Incrementally parses a call whose name precedes its arguments, from its `nameStart`. It emits the arguments as JSON. */
export class NamedCallParser implements CallParser {
  bufferedText: string | undefined = '';
  private readonly rules: ToolCallRules;
  private readonly listener: ToolCallListener;
  private readonly reader = new TextReader();
  private readonly closingTags: readonly string[];
  private readonly steps: Parser;
  private pendingJson = '';

  /** Unless it `isMarked` as a call by the text before its name, it is a call only to a tool in `rules.names`. */
  constructor(call: NamedCallSyntax, rules: ToolCallRules, listener: ToolCallListener, isMarked: boolean) {
    this.rules = rules;
    this.listener = listener;
    this.closingTags = listClosingMarkup(rules.syntax);
    this.steps = this.parseCall(call, isMarked);
  }

  push(text: string): string | undefined {
    if (this.bufferedText !== undefined) this.bufferedText += text;
    this.reader.text += text;
    const { done } = this.steps.next();
    if (this.pendingJson !== '') this.listener.onToolArguments(this.pendingJson);
    this.pendingJson = '';
    if (!done) return undefined;
    const rest = this.reader.text;
    this.bufferedText &&= this.bufferedText.slice(0, this.bufferedText.length - rest.length);
    return rest;
  }

  private readonly emit = (json: string): void => {
    this.pendingJson += json;
  };

  private *parseCall(call: NamedCallSyntax, isMarked: boolean): Parser {
    const { reader, emit } = this;
    if (!(yield* this.skipMarkup(call.nameStart))) return;
    const name = yield* this.readName(listWords(call.nameEnd)[0] ?? '{', isMarked);
    if (name === undefined || !(yield* this.skipMarkup(call.nameEnd))) return;
    yield* reader.skipWhitespace();
    // Any other text holds arguments that the model misplaced.
    if (!(yield* this.peekArguments(call))) return;
    this.bufferedText = undefined;
    if (call.kind === 'json' || call.kind === 'jsonArguments') {
      const parser = new JsonCallParser(this.rules, this.listener, { name });
      let rest = parser.push(reader.consume());
      for (; rest === undefined; rest = parser.push(reader.consume())) yield;
      reader.text = rest;
      return;
    }
    this.listener.onToolCall(name);
    const getTypes = (key: string) => {
      const types = this.rules.getParameterTypes?.(name);
      return types?.byName.get(key) ?? types?.other ?? ALL_TYPES;
    };
    if (call.kind === 'tagged') yield* this.convertTaggedArguments(call, getTypes);
    else if (call.kind === 'pythonic') yield* convertKeywordArguments(reader, getTypes, emit);
    else if (call.kind === 'delimited') {
      const createConverter = call.delimitsAllValues
        ? (key: string) => new UnquotedValueConverter(getTypes(key), emit)
        : undefined;
      yield* convertDelimitedJson(reader, call.stringDelimiter, this.closingTags, emit, createConverter);
    }
  }

  private *peekArguments(call: NamedCallSyntax): Parser<boolean> {
    if (call.kind === 'pythonic') return yield* peekKeywordArguments(this.reader);
    return (yield* this.reader.peek(call.kind === 'tagged' ? this.listValueFollowers(call) : ['{'])) !== undefined;
  }

  private listValueFollowers({ keyStart, argumentsEnd }: TaggedCallSyntax): string[] {
    return [keyStart, argumentsEnd.trim(), ...this.closingTags];
  }

  /** The whitespace between tags is optional. */
  private *convertTaggedArguments(call: TaggedCallSyntax, getTypes: (key: string) => TypeSet): Parser {
    const { reader, emit } = this;
    const valueEnds = [call.valueEnd.trimEnd(), call.valueEnd.trim()];
    const followers = this.listValueFollowers(call);
    emit('{');
    for (let separator = ''; yield* reader.skip(call.keyStart); separator = ', ') {
      const key = yield* reader.readUntil(listWords(call.keyEnd).slice(0, 1));
      yield* this.skipMarkup(call.keyEnd);
      emit(`${separator}${JSON.stringify(key)}: `);
      // Only the padding that the template adds is removed, because a string's own whitespace is significant.
      yield* reader.skip(call.keyEnd.slice(call.keyEnd.trimEnd().length));
      const isCdata = call.usesCdata && (yield* reader.skip(CDATA_START));
      const value = new UnquotedValueConverter(isCdata ? new Set(['string']) : getTypes(key), emit);
      const ends = isCdata ? valueEnds.map((end) => CDATA_END + end) : valueEnds;
      yield* reader.streamUntil(ends, followers, (text) => value.push(text));
      value.end();
      yield* reader.skipWhitespace();
    }
    yield* reader.skip(call.argumentsEnd.trim());
    emit('}');
  }

  /** Consumes `markup` with any whitespace before its words and with any call id. Returns whether all of it was there. */
  private *skipMarkup(markup: string): Parser<boolean> {
    const { reader } = this;
    for (const word of listWords(markup)) {
      yield* reader.skipWhitespace();
      if (word === CALL_ID_PLACEHOLDER) yield* reader.skipWhile(/^[\w-]*/);
      else if (!(yield* reader.skip(word))) return false;
    }
    return true;
  }

  /** Stops before `nameEnd`, a tag or a line break. Returns undefined, and consumes nothing, if the text is not a name. */
  private *readName(nameEnd: string, isMarked: boolean): Parser<string | undefined> {
    const { reader, rules } = this;
    for (; ; yield) {
      const { index, marker } = reader.findMarker([nameEnd, '\n', '<']);
      const name = reader.text.slice(0, index).trim();
      if (index > MAX_NAME_LENGTH) return undefined;
      if (marker === undefined) {
        if (isMarked || rules.names.values().some((other) => other.startsWith(name))) continue;
        return undefined;
      }
      if (name === '' || !(isMarked || rules.names.has(name))) return undefined;
      reader.consume(index);
      return name;
    }
  }
}

const WORDS = new RegExp(
  String.raw`${CALL_ID_PLACEHOLDER}|<[^<>\s${CALL_ID_PLACEHOLDER}]+>|[^\s${CALL_ID_PLACEHOLDER}]+`,
  'g',
);

function listWords(markup: string): string[] {
  return markup.match(WORDS) ?? [];
}
