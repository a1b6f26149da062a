import type { OrderedObject } from '../../common/json/ordered-json.ts';
import type { ToolCallSyntax } from '../../common/output-syntax.ts';
import { parseToolArguments, serializeTemplateJson } from '../../tokenizer/template/template-json.ts';
import type { ParameterTypes } from './parameter-types.ts';

export interface ToolCallListener {
  onToolCall(name: string): void;
  onToolArguments(json: string): void;
}

/** Text that no marker announces is a tool call only if its name is in `names`. */
export interface ToolCallRules {
  readonly syntax: ToolCallSyntax;
  readonly names: ReadonlySet<string>;
  /** Whether a call to `name` without arguments is malformed. */
  requiresArguments?(name: string): boolean;
  getParameterTypes?(name: string): ParameterTypes;
}

/** Incrementally parses text that may be one tool call. */
export interface CallParser {
  /** The text so far. Undefined once it is known to be a tool call. */
  readonly bufferedText: string | undefined;
  /** Returns the remaining text, once the call has ended or the text cannot be one. */
  push(text: string): string | undefined;
}

/** Matches a call up to the opening brace of its arguments, in the usual key order, which allows streaming them. */
const CALL_HEADER =
  /^\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*("[^"\\\p{Cc}]+")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{$/u;
const FIRST_KEY = /^\{\s*"(?:name|type|arguments|parameters)"\s*:$/;
/** Captures the value only if it is a string. */
const FIRST_MEMBER = /^\{\s*"(name|type)"\s*:\s*(?:"((?:[^"\\]|\\.)*)")?/;
/** `function`, and the `type` of a call in other APIs, such as `tool_use`. */
const CALL_TYPE = /function|tool/;
const ENVELOPE_KEYS = new Set(['name', 'type', 'id', 'arguments', 'parameters']);

/** Incrementally parses one JSON object that may be a tool call, starting at its opening brace. */
export class JsonCallParser implements CallParser {
  private readonly rules: ToolCallRules;
  private readonly listener: ToolCallListener;
  private readonly isMarked: boolean;
  /** The depth at which the call has ended. */
  private readonly endDepth: number = 0;
  bufferedText: string | undefined = '';
  private depth = 0;
  private isInString = false;
  private isEscaped = false;
  private isInArguments = false;
  private colonCount = 0;

  /** With a `name`, the object is only the arguments. `isMarked` is whether a marker announces the call. */
  constructor(
    rules: ToolCallRules,
    listener: ToolCallListener,
    { name, isMarked = true }: { name?: string; isMarked?: boolean },
  ) {
    this.rules = rules;
    this.listener = listener;
    this.isMarked = isMarked;
    if (name === undefined) return;
    this.endDepth = 1;
    // The state after `{"name": …, "arguments":`.
    [this.bufferedText, this.isInArguments, this.depth, this.colonCount] = [undefined, true, 1, 2];
    listener.onToolCall(name);
  }

  push(text: string): string | undefined {
    let json = '';
    let rest: string | undefined;
    for (let index = 0; index < text.length && rest === undefined; index++) {
      const character = text[index]!;
      const isOutsideString = this.scanCharacter(character);
      // A closing tag ends a call whose braces are unbalanced.
      if (isOutsideString && character === '<') {
        rest = text.slice(index);
        break;
      }
      if (this.bufferedText !== undefined) this.bufferedText += character;
      else if (this.isInArguments) json += character;
      if (!isOutsideString) continue;
      if (character === '{' && this.depth === 2 && this.colonCount <= 3 && this.parseHeader()) json = character;
      if (this.depth < 2) this.isInArguments = false;
      if (this.depth === 0) this.parseCompleteObject();
      if (character === ':') this.colonCount++;
      if (this.depth === this.endDepth || (character === ':' && this.isOtherObject())) rest = text.slice(index + 1);
    }
    if (json !== '') this.listener.onToolArguments(json);
    return rest;
  }

  /** Updates the scanner state. Returns whether `character` is outside a JSON string. */
  private scanCharacter(character: string): boolean {
    if (this.isInString) {
      this.isInString = this.isEscaped || character !== '"';
      this.isEscaped = !this.isEscaped && character === '\\';
      return false;
    }
    if (character === '"') this.isInString = true;
    else if (character === '{' || character === '[') this.depth++;
    else if (character === '}' || character === ']') this.depth--;
    return true;
  }

  /** Whether the text up to a colon shows that an unmarked object is no call, so that it can be streamed as text. */
  private isOtherObject(): boolean {
    const { bufferedText, colonCount } = this;
    if (this.isMarked || bufferedText === undefined || colonCount > 2) return false;
    if (colonCount === 1) return !FIRST_KEY.test(bufferedText);
    const [, key, value] = FIRST_MEMBER.exec(bufferedText) ?? [];
    if (key === undefined) return false;
    if (value === undefined) return true;
    return key === 'type' ? !CALL_TYPE.test(value) : !value.includes('\\') && !this.rules.names.has(value);
  }

  private parseHeader(): boolean {
    const name = CALL_HEADER.exec(this.bufferedText ?? '')?.[1]?.slice(1, -1);
    this.isInArguments ||= name !== undefined && this.tryStartCall(name);
    return name !== undefined && this.isInArguments;
  }

  /** Handles a call with another key order, with no arguments, or with its arguments in a string. */
  private parseCompleteObject(): void {
    const object = parseToolArguments(this.bufferedText ?? '');
    const name = object?.get('name');
    // A tool's definition, which an answer may quote, also has a name and `parameters`.
    if (typeof name !== 'string' || (!this.isMarked && object!.has('description') && !object!.has('arguments'))) return;
    const json = this.parseArguments(object!, name);
    if (json !== undefined && this.tryStartCall(name)) this.listener.onToolArguments(json);
  }

  /** Returns undefined for a malformed call, which is then emitted as text. */
  private parseArguments(call: OrderedObject, name: string): string | undefined {
    const rawArguments = call.get('arguments') ?? call.get('parameters') ?? '';
    if (rawArguments instanceof Map) return serializeTemplateJson(rawArguments);
    if (rawArguments !== '')
      return typeof rawArguments === 'string' && parseToolArguments(rawArguments) ? rawArguments : undefined;
    // Any other key holds arguments that the model misplaced.
    const hasNoArguments = call.keys().every((key) => ENVELOPE_KEYS.has(key));
    return hasNoArguments && this.isMarked && !this.rules.requiresArguments?.(name) ? '{}' : undefined;
  }

  private tryStartCall(name: string): boolean {
    if (!this.isMarked && !this.rules.names.has(name)) return false;
    this.bufferedText = undefined;
    this.listener.onToolCall(name);
    return true;
  }
}
