// How a model writes reasoning and tool calls. The output parser and the grammar both read these descriptions, and
// tokenizer/template derives them from a template's renderings. They are plain data, because they cross threads.

/** The literal text around a model's reasoning, and around the content that follows it. */
export interface ReasoningSyntax {
  readonly start: string;
  readonly end: string;
  /** Empty if the content has no delimiters. */
  readonly contentStart: string;
  readonly contentEnd: string;
  /** Another `contentStart`, for text that comes before tool calls. */
  readonly preambleStart?: string;
  /** Present if the output is a sequence of messages. `start` and `contentStart` are then message headers. */
  readonly messages?: MessageSyntax;
}

/** Each message is a header that names its recipient, then a body. The prompt ends with the first message's `start`. */
export interface MessageSyntax {
  readonly start: string;
  readonly recipientStart: string;
  readonly recipientEnd: string;
  /** Present if a header also names a channel, before or after the recipient, which is then optional. */
  readonly channelStart?: string;
  readonly end: string;
}

/** The literal text around a model's tool calls. */
export interface ToolCallSyntax {
  /** Starts the tool calls, anywhere in the content. If empty, a call is recognized only at the start of the content. */
  readonly startMarker: string;
  /** Some models generate this instead of `startMarker`. */
  readonly otherStartMarker?: string;
  /** Present if the prompt ends with `startMarker`. The output then starts with a call, or with this and text. */
  readonly textHeader?: string;
  readonly beforeFirstCall: string;
  readonly separator: string;
  readonly afterLastCall: string;
  readonly call: NamedCallSyntax | MessageCallSyntax;
  /** Whether the text of `call` has a `CALL_ID_PLACEHOLDER`. */
  readonly hasCallIds: boolean;
  /** Present if each call is a message to its tool, whose body starts with `startMarker`. */
  readonly messages?: MessageSyntax;
  /** Tokens that end the model's turn, even if its checkpoint does not list them as EOS tokens. */
  readonly stopTokens?: readonly string[];
}

/** A message whose recipient is `namespace` and the tool's name, and whose body is the arguments as JSON. */
export interface MessageCallSyntax {
  readonly kind: 'message';
  readonly namespace: string;
  /** The headers that a grammar allows, with `RECIPIENT` for the recipient. */
  readonly headers: readonly string[];
}

export type NamedCallSyntax = JsonCallSyntax | TaggedCallSyntax | DelimitedCallSyntax | PythonicCallSyntax;

/** A call is `nameStart`, the tool's name, `nameEnd`, the arguments and `argumentsEnd`. */
interface NamedCallFields {
  readonly nameStart: string;
  readonly nameEnd: string;
  readonly argumentsEnd: string;
}

/** The template's text for `true`, `false` and `null`, by their JSON text. */
export type LiteralSpellings = Readonly<Record<string, string>>;

/** The arguments are a JSON object. With the kind `json`, so is the whole call: `{"name": …, "arguments": …}`. */
export interface JsonCallSyntax extends NamedCallFields {
  readonly kind: 'json' | 'jsonArguments';
  readonly spacing: 'compact' | 'spaced' | 'indented';
}

/** Each argument is between tags. A string is unescaped text, and any other value is JSON. */
export interface TaggedCallSyntax extends NamedCallFields {
  readonly kind: 'tagged';
  readonly keyStart: string;
  readonly keyEnd: string;
  readonly valueEnd: string;
  /** Whether a string that has markup is between `CDATA_START` and `CDATA_END`. */
  readonly usesCdata: boolean;
  /** Whether an array or an object is written as Python prints it, instead of as JSON. */
  readonly usesPythonContainers: boolean;
  readonly literals: LiteralSpellings;
}

/** The arguments are JSON, except that keys are bare and strings are unescaped text between delimiters. */
export interface DelimitedCallSyntax extends NamedCallFields {
  readonly kind: 'delimited';
  readonly stringDelimiter: string;
  /** Whether the template puts an argument of any type between delimiters, so that the schema determines its type. */
  readonly delimitsAllValues: boolean;
  readonly literals: LiteralSpellings;
}

/** `name(key=value, …)`, with Python's literals. */
export interface PythonicCallSyntax extends NamedCallFields {
  readonly kind: 'pythonic';
  readonly literals: LiteralSpellings;
}

export const CDATA_START = '<![CDATA[';
export const CDATA_END = ']]>';
/** Stands for the id that a model generates in a call. */
export const CALL_ID_PLACEHOLDER = '\0';
/** The source of a pattern for markup that a vocabulary may have as one token, such as `</tool_call>` or `[ARGS]`. */
export const TAG_PATTERN = String.raw`<[^<>]+>|\[\/?[A-Z_]+\]`;

export const JSON_CALL: JsonCallSyntax = {
  kind: 'json',
  nameStart: '{"name": "',
  nameEnd: '", "arguments": ',
  argumentsEnd: '}',
  spacing: 'spaced',
};

export const THINK_TAGS: ReasoningSyntax = { start: '<think>', end: '</think>', contentStart: '', contentEnd: '' };

/** The spellings of the literals that templates render, and that models therefore generate. */
export const LITERAL_SPELLINGS: ReadonlyMap<string, string> = new Map(
  Object.entries({ true: 'true', false: 'false', null: 'null', True: 'true', False: 'false', None: 'null' }),
);
export const PYTHON_LITERALS: LiteralSpellings = { true: 'True', false: 'False', null: 'None' };
export const JSON_NUMBER = /^-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?$/;

/** `<tool_call>{"name": …, "arguments": …}</tool_call>` for each call. */
export const HERMES_SYNTAX: ToolCallSyntax = {
  startMarker: '<tool_call>',
  beforeFirstCall: '\n',
  separator: '\n</tool_call>\n<tool_call>\n',
  afterLastCall: '\n</tool_call>',
  call: JSON_CALL,
  hasCallIds: false,
};

export function formatMessageHeader({ recipientStart, recipientEnd }: MessageSyntax, recipient: string): string {
  return recipientStart + recipient + recipientEnd;
}

/** The spellings of a call to `name`, up to its arguments. */
export function listCallHeaders(syntax: ToolCallSyntax, name: string): string[] {
  const { call, messages, startMarker, beforeFirstCall } = syntax;
  if (call.kind === 'message')
    return call.headers.map((header) => header.replace('RECIPIENT', () => call.namespace + name));
  const messageStart = messages ? formatMessageHeader(messages, name) + startMarker + beforeFirstCall : '';
  const nameText = call.kind === 'json' ? JSON.stringify(name).slice(1, -1) : name;
  return [messageStart + call.nameStart + nameText + call.nameEnd];
}

const CLOSING_MARKUP = new RegExp(String.raw`${TAG_PATTERN}|[^\s,;\]}<]+`, 'g');

/** The tags and fences that may follow a call, up to the next `startMarker`. */
export function listClosingMarkup({ startMarker, separator, afterLastCall, messages }: ToolCallSyntax): string[] {
  const beforeNextCall = messages ? '' : startMarker === '' ? separator : separator.split(startMarker)[0]!;
  return [...new Set(`${afterLastCall} ${beforeNextCall}`.match(CLOSING_MARKUP))];
}

/** The parts of a syntax that a vocabulary may have as special tokens, which must then be decoded as text. */
export function listSyntaxMarkers(reasoning?: ReasoningSyntax, toolCalls?: ToolCallSyntax): string[] {
  const headers = toolCalls?.call.kind === 'message' ? toolCalls.call.headers : undefined;
  const texts = [reasoning, reasoning?.messages, toolCalls, toolCalls?.call, headers].flatMap((part) =>
    Object.values(part ?? {}).filter((field) => typeof field === 'string'),
  );
  // A tag with attributes may start with a token, such as `<function`.
  const markerPattern = new RegExp(String.raw`${TAG_PATTERN}|<\w+`, 'g');
  return [...new Set(texts.flatMap((text) => text.match(markerPattern) ?? []))];
}
