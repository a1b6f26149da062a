import {
  formatMessageHeader,
  listClosingMarkup,
  type ReasoningSyntax,
  THINK_TAGS,
} from '../../common/output-syntax.ts';
import { TextReader } from '../../common/parsing/text-reader.ts';
import type { ReasoningState } from '../../engine/structured-output/grammar-source.ts';
import { parseMessageHeader } from './message-header.ts';
import { NamedCallParser } from './named-call-parser.ts';
import { type CallParser, JsonCallParser, type ToolCallListener, type ToolCallRules } from './tool-call-parser.ts';
import { findUntaggedCall } from './untagged-call.ts';

export interface OutputListener extends ToolCallListener {
  onText(delta: string): void;
  onReasoning(delta: string): void;
}

/** The structure to parse in a model's output. */
export interface OutputFormat {
  readonly reasoning: ReasoningState;
  /** Defaults to `THINK_TAGS`. */
  readonly reasoningSyntax?: ReasoningSyntax;
  /** If absent, everything after the reasoning is text. */
  readonly toolCalls?: ToolCallRules;
  /** Whether a grammar constrains the output. */
  readonly isConstrained?: boolean;
  /** The content matches a `TextFormat`, so only the two line breaks that may follow reasoning are removed from it. */
  readonly isVerbatim?: boolean;
  /** Whether the content must have a format, such as JSON, which is then never parsed as a call in another syntax. */
  readonly hasContentGrammar?: boolean;
  /** `ToolCallSyntax.textHeader`, which applies without tools too. */
  readonly textHeader?: string;
}

type ParserState =
  'start' | 'header' | 'reasoning' | 'contentStart' | 'unmarked' | 'text' | 'afterMarker' | 'call' | 'afterCall';

/** The punctuation that models generate between and after tool calls. */
const CALL_SEPARATOR = /^[\s,;\]}]+/;

/**
 * Incrementally splits output into reasoning, text and tool calls. It buffers any possible marker prefix, with the
 * whitespace before it, so the result does not depend on chunk boundaries.
 */
export class OutputParser {
  private readonly syntax: ReasoningSyntax;
  private readonly toolCalls?: ToolCallRules;
  private readonly listener: OutputListener;
  private readonly reader = new TextReader();
  /** Muse at times starts a call's message without ending its reasoning, which a grammar would not allow. */
  private readonly callHeaders: readonly string[] = [];
  private readonly isVerbatim: boolean;
  private readonly format: OutputFormat;
  private state: ParserState;
  /** What may follow the current call. */
  private closingMarkup: readonly string[];
  /** Whether the current calls are JSON objects without the markup of the model's syntax. */
  private isUntagged = false;
  /** Whether a start marker announced the current calls. */
  private isMarked = false;
  private callParser?: CallParser;
  /** The marker and whitespace before the current call. They are emitted as text if it is malformed. */
  private textBeforeCall = '';
  /** The tool that the current message's header names, until its body is known to be arguments or not. */
  private headerCallName?: string;
  private dropsLineBreaks = false;
  private hasReasoned = false;
  /** Whether `contentEnd` ends the text. */
  private isContentDelimited: boolean;
  /** False in a message to the user, where the text of a tool call is only quoted. */
  private allowsCalls: boolean;

  constructor(format: OutputFormat, listener: OutputListener) {
    const { reasoning, reasoningSyntax = THINK_TAGS, toolCalls, isConstrained } = format;
    const { messages } = reasoningSyntax;
    const hasMessages = messages !== undefined;
    if (messages && !messages.channelStart && toolCalls && !isConstrained)
      this.callHeaders = Array.from(toolCalls.names, (name) => formatMessageHeader(messages, name).trimStart());
    this.format = format;
    this.closingMarkup = toolCalls ? listClosingMarkup(toolCalls.syntax) : [];
    this.syntax = reasoningSyntax;
    this.isVerbatim = format.isVerbatim ?? false;
    this.toolCalls = toolCalls;
    this.listener = listener;
    this.isContentDelimited = hasMessages && !this.isVerbatim;
    this.allowsCalls = !toolCalls?.syntax.messages;
    if (reasoning === 'possible') this.state = hasMessages ? 'header' : 'start';
    else this.state = reasoning === 'open' ? this.startReasoning() : 'contentStart';
  }

  get isReasoning(): boolean {
    return this.state === 'reasoning';
  }

  get isInToolCall(): boolean {
    return this.state === 'afterMarker' || this.state === 'call' || this.state === 'afterCall';
  }

  push(text: string): void {
    this.reader.text += text;
    for (let next: ParserState | undefined = this.state; next; next = this.parsePending()) this.state = next;
  }

  /** Emits the buffered text. If `isTruncated`, a header or a tool call with no name yet is dropped instead. */
  flush(isTruncated = false): void {
    // A message to a tool that needs no arguments may have no body.
    if (this.headerCallName && !isTruncated && !this.toolCalls!.requiresArguments?.(this.headerCallName))
      this.push('{}');
    const { state, listener } = this;
    if (isTruncated && (state === 'header' || (this.isInToolCall && this.isMarked))) return;
    if (state === 'contentStart' && this.isVerbatim) return;
    const rest = this.reader.consume();
    if (state === 'reasoning') listener.onReasoning(rest);
    else if (state === 'call') listener.onText(this.getNonCallText());
    else if (state !== 'afterCall' || !this.closingMarkup.some((markup) => markup.startsWith(rest)))
      listener.onText(this.textBeforeCall + rest);
  }

  /** Consumes as much text as the state can. Returns the next state, or undefined to wait for input. */
  private parsePending(): ParserState | undefined {
    switch (this.state) {
      case 'start':
        return this.parseStart();
      case 'header':
        return this.parseHeader();
      case 'reasoning':
        return this.parseReasoning();
      case 'contentStart':
        return this.parseContentStart();
      case 'unmarked':
        return this.parseUnmarkedStart();
      case 'text':
        return this.parseText();
      case 'afterMarker':
        return this.parseAfterMarker();
      case 'call':
        return this.parseCall();
      case 'afterCall':
        return this.parseAfterCall();
    }
  }

  private parseStart(): ParserState | undefined {
    const [text, { start }] = [this.isVerbatim ? this.reader.text : this.reader.text.trimStart(), this.syntax];
    if (!text.startsWith(start)) return start.startsWith(text) ? undefined : 'contentStart';
    this.reader.text = text.slice(start.length);
    return this.startReasoning();
  }

  private startReasoning(): ParserState {
    this.dropsLineBreaks = !this.syntax.messages;
    return 'reasoning';
  }

  /** A message without a recipient is content, and so is output without a header. */
  private parseHeader(): ParserState | undefined {
    const header = parseMessageHeader(this.reader.text, this.syntax);
    if (header === 'incomplete') return undefined;
    if (header === 'absent') return 'text';
    const { body, isReasoning, recipient } = header;
    this.reader.text = body;
    if (isReasoning) return this.startReasoning();
    const { call, messages } = this.toolCalls?.syntax ?? {};
    this.allowsCalls = !messages || recipient !== undefined;
    if (call?.kind !== 'message' || recipient === undefined) return 'text';
    this.headerCallName = recipient.startsWith(call.namespace) ? recipient.slice(call.namespace.length) : recipient;
    return 'afterMarker';
  }

  private parseReasoning(): ParserState | undefined {
    const { end, messages } = this.syntax;
    this.dropLineBreaks();
    // A template renders a message's body verbatim, and the reasoning between tags trimmed.
    const { text, marker } = this.consumeUntil([end, ...this.callHeaders], !messages);
    this.listener.onReasoning(text);
    if (marker === undefined) return undefined;
    if (marker !== end) this.reader.text = marker + this.reader.text;
    if (messages) return 'header';
    this.dropsLineBreaks = true;
    this.hasReasoned = true;
    return 'contentStart';
  }

  private parseContentStart(): ParserState | undefined {
    if (this.isVerbatim) return this.parseVerbatimStart();
    const { contentStart } = this.syntax;
    this.dropLineBreaks();
    if (this.hasReasoned && contentStart === '') this.isContentDelimited = true;
    else if (this.hasReasoned) {
      const text = this.reader.text.trimStart();
      this.isContentDelimited = text.startsWith(contentStart);
      if (this.isContentDelimited) this.reader.text = text.slice(contentStart.length);
      else if (contentStart.startsWith(text)) return undefined;
      this.hasReasoned = false;
    }
    if (this.reader.text === '') return undefined;
    return 'unmarked';
  }

  /** The content may start with a call that no marker announces. */
  private parseUnmarkedStart(): ParserState | undefined {
    const { reader, toolCalls } = this;
    const { textHeader, hasContentGrammar } = this.format;
    if (textHeader && reader.text.startsWith(textHeader)) {
      reader.consume(textHeader.length);
      return 'text';
    }
    if (textHeader?.startsWith(reader.text)) return undefined;
    if (!toolCalls || toolCalls.syntax.messages) return 'text';
    const untagged = hasContentGrammar ? 'absent' : findUntaggedCall(reader.text, toolCalls.syntax);
    if (untagged === 'incomplete') return undefined;
    if (untagged === 'absent') return toolCalls.syntax.startMarker === '' || textHeader ? 'afterMarker' : 'text';
    this.textBeforeCall = reader.consume(untagged.openingLength);
    this.closingMarkup = [...this.closingMarkup, ...untagged.markup];
    this.isUntagged = true;
    return this.tryStartCall();
  }

  private parseVerbatimStart(): ParserState | undefined {
    const { reader } = this;
    if (!this.hasReasoned) return 'text';
    if (reader.text === '' || reader.text === '\n') return undefined;
    reader.text = reader.text.replace(/^\n{1,2}/, '');
    return 'text';
  }

  private parseText(): ParserState | undefined {
    const { contentEnd, messages } = this.syntax;
    const syntax = this.allowsCalls ? this.toolCalls?.syntax : undefined;
    const callMarkers = [syntax?.startMarker ?? '', syntax?.otherStartMarker ?? ''].filter((marker) => marker !== '');
    const markers = this.isContentDelimited && contentEnd !== '' ? [...callMarkers, contentEnd] : callMarkers;
    const { text, marker, whitespace } = this.consumeUntil(markers, callMarkers.length > 0);
    this.listener.onText(text);
    const startsCalls = marker !== undefined && callMarkers.includes(marker);
    this.textBeforeCall = startsCalls ? whitespace + marker : '';
    if (marker === undefined) return undefined;
    if (startsCalls) {
      [this.isMarked, this.isUntagged] = [true, false];
      return 'afterMarker';
    }
    return messages ? 'header' : 'text';
  }

  private parseAfterMarker(): ParserState | undefined {
    const { reader } = this;
    const leadingPattern = this.toolCalls!.syntax.beforeFirstCall.includes('[') ? /^[\s[]*/ : /^\s*/;
    this.textBeforeCall += reader.consume(leadingPattern.exec(reader.text)![0].length);
    const next = this.tryStartCall();
    if (next === 'text') this.listener.onText(this.textBeforeCall);
    return next;
  }

  private parseCall(): ParserState | undefined {
    const rest = this.callParser!.push(this.reader.consume());
    if (rest === undefined) return undefined;
    this.reader.text = rest;
    this.listener.onText(this.getNonCallText());
    this.textBeforeCall = '';
    return this.callParser!.bufferedText === undefined ? 'afterCall' : 'text';
  }

  private parseAfterCall(): ParserState | undefined {
    const { reader } = this;
    reader.text = reader.text.replace(CALL_SEPARATOR, '');
    const markup = this.closingMarkup.find((text) => reader.text.startsWith(text));
    if (this.closingMarkup.some((text) => text !== reader.text && text.startsWith(reader.text))) return undefined;
    if (markup === undefined) return this.tryStartCall();
    reader.consume(markup.length);
    return 'afterCall';
  }

  private tryStartCall(): ParserState | undefined {
    const { headerCallName: name, isMarked, listener, reader } = this;
    const rules = this.toolCalls!;
    const { call } = rules.syntax;
    const isJson = this.isUntagged || call.kind === 'json' || call.kind === 'message';
    const callStart = isJson ? '{' : call.nameStart.charAt(0);
    if (reader.text === '') return undefined;
    this.headerCallName = undefined;
    if (!reader.text.startsWith(callStart) || (call.kind === 'message' && !name)) return 'text';
    // Any text that follows a call could be taken for a name that has no `nameStart`.
    const isAnnounced = isMarked && (this.state === 'afterMarker' || callStart !== '');
    this.callParser = isJson
      ? new JsonCallParser(rules, listener, { name, isMarked })
      : new NamedCallParser(call, rules, listener, isAnnounced);
    return 'call';
  }

  private getNonCallText(): string {
    return this.callParser!.bufferedText === undefined ? '' : this.textBeforeCall + this.callParser!.bufferedText;
  }

  private dropLineBreaks(): void {
    if (this.dropsLineBreaks) this.reader.text = this.reader.text.replace(/^\n+/, '');
    this.dropsLineBreaks &&= this.reader.text === '';
  }

  /**
   * Consumes the text that must precede the first of `markers`, and that marker if it is complete. If `trimsEnd`, the
   * whitespace before the marker is not part of `text`.
   */
  private consumeUntil(markers: readonly string[], trimsEnd: boolean) {
    const { reader } = this;
    const { index, marker } = reader.findMarker(markers);
    const text = reader.consume(trimsEnd ? reader.text.slice(0, index).trimEnd().length : index);
    const whitespace = marker === undefined ? '' : reader.consume(index - text.length);
    reader.consume(marker?.length ?? 0);
    return { text, marker, whitespace };
  }
}
