import {
  formatMessageHeader,
  HERMES_SYNTAX,
  JSON_CALL,
  type MessageSyntax,
  type ReasoningSyntax,
  THINK_TAGS,
  type ToolCallSyntax,
} from '../../common/output-syntax.ts';

// The syntaxes that cannot be derived from a rendering, because some templates never render them, or because the models
// generate more than their templates render. A template is matched against them in order.

const MUSE_MESSAGES: MessageSyntax = {
  start: '<|start|>assistant',
  recipientStart: ' to=',
  recipientEnd: '<|message|>',
  end: '<|eom|>',
};

const HARMONY_MESSAGES: MessageSyntax = { ...MUSE_MESSAGES, end: '<|end|>', channelStart: '<|channel|>' };

/** A template uses `syntax` if it renders or strips its markers, or if its default system prompt contains `cue`. */
export const REASONING_SYNTAXES: readonly {
  readonly syntax: ReasoningSyntax;
  readonly cue?: string;
  /** For a template variable that renders any value, the levels that the models are trained on. */
  readonly effortLevels?: Readonly<Record<string, readonly string[]>>;
}[] = [
  // gpt-oss (harmony)
  {
    syntax: {
      start: '<|channel|>analysis<|message|>',
      end: HARMONY_MESSAGES.end,
      contentStart: '<|channel|>final<|message|>',
      contentEnd: HARMONY_MESSAGES.end,
      preambleStart: '<|channel|>commentary<|message|>',
      messages: HARMONY_MESSAGES,
    },
    effortLevels: { reasoning_effort: ['low', 'medium', 'high'] },
  },
  // Muse
  {
    syntax: {
      start: formatMessageHeader(MUSE_MESSAGES, 'self'),
      end: MUSE_MESSAGES.end,
      contentStart: formatMessageHeader(MUSE_MESSAGES, 'user'),
      contentEnd: MUSE_MESSAGES.end,
      messages: MUSE_MESSAGES,
    },
    effortLevels: { reasoning_strength: ['low', 'medium', 'high', 'xhigh'] },
  },
  // Gemma 4
  { syntax: { ...THINK_TAGS, start: '<|channel>thought', end: '<channel|>' } },
  // Granite 3.2
  { syntax: { ...THINK_TAGS, start: 'Here is my thought process:', end: 'Here is my response:' } },
  // Apriel
  {
    syntax: {
      start: 'Here are my reasoning steps:',
      end: '[BEGIN FINAL RESPONSE]',
      contentStart: '',
      contentEnd: '[END FINAL RESPONSE]',
    },
    cue: '[BEGIN FINAL RESPONSE]',
  },
  // Granite 3.3
  { syntax: { ...THINK_TAGS, contentStart: '<response>', contentEnd: '</response>' } },
  // Phi-4-mini-reasoning generates the tags, but its template never renders them.
  { syntax: THINK_TAGS, cue: 'Your name is Phi, an AI math expert' },
];

/** By start marker: the tokens that end a turn of calls, although some versions of the template render others there. */
export const CALL_STOP_TOKENS: ReadonlyMap<string, readonly string[]> = new Map([
  // Gemma 4 waits for a tool's result inside its own turn.
  ['<|tool_call>', ['<|tool_response>', '<turn|>']],
]);

/** `startMarker[{…}, {…}]endMarker` */
function createJsonListSyntax(startMarker: string, endMarker = ''): ToolCallSyntax {
  const afterLastCall = `]${endMarker}`;
  return { startMarker, beforeFirstCall: '[', separator: ', ', afterLastCall, call: JSON_CALL, hasCallIds: false };
}

/** `templateHeader` is the header of a call as the template renders it. */
export function createHarmonySyntax(templateHeader: string): ToolCallSyntax {
  return {
    startMarker: '',
    beforeFirstCall: '',
    separator: HARMONY_MESSAGES.end + HARMONY_MESSAGES.start,
    afterLastCall: '',
    call: {
      kind: 'message',
      namespace: 'functions.',
      // The models usually name the channel first, unlike their template.
      headers: [
        templateHeader,
        '<|channel|>commentary to=RECIPIENT <|constrain|>json<|message|>',
        '<|channel|>commentary to=RECIPIENT<|constrain|>json<|message|>',
        '<|channel|>commentary to=RECIPIENT json<|message|>',
        '<|channel|>commentary to=RECIPIENT<|channel|>commentary json<|message|>',
      ],
    },
    hasCallIds: false,
    messages: HARMONY_MESSAGES,
    stopTokens: ['<|call|>', '<|return|>'],
  };
}

/**
 * For templates that render tools but no calls, which are then written into the content of assistant messages. A template
 * uses `syntax` if a prompt with tools contains `cue`.
 */
export const CONTENT_CALL_SYNTAXES: readonly { readonly syntax: ToolCallSyntax; readonly cue: string }[] = [
  // SmolLM3
  { syntax: HERMES_SYNTAX, cue: '<tool_call>\n{"name"' },
  // Granite 3. Version 3.1 generates another marker than its system prompt asks for.
  { syntax: { ...createJsonListSyntax('<|tool_call|>'), otherStartMarker: '<tool_call>' }, cue: '<|tool_call|>' },
  // Phi-4-mini
  { syntax: { ...createJsonListSyntax('<|tool_call|>', '<|/tool_call|>'), stopTokens: ['<|end|>'] }, cue: '<|/tool|>' },
];
