// Serializes one chat request in each API dialect and parses the response, without an SDK.

export interface ToolDefinition {
  readonly name: string;
  readonly description?: string;
  readonly parameters: object;
}

export interface ChatRequest {
  /** Alternating user and assistant messages, starting with the user. */
  readonly turns: readonly string[];
  readonly system?: string;
  readonly tools?: readonly ToolDefinition[];
  readonly schema?: object;
  readonly stop?: readonly string[];
  readonly choices?: number;
  readonly maxTokens?: number;
  /** Selects sampling at temperature 1, in dialects that accept a seed. */
  readonly seed?: number;
  /** Whether to send Anthropic's `cache_control`. */
  readonly cacheControl?: boolean;
  readonly stream?: boolean;
}

export interface ChatOutput {
  readonly text: string;
  readonly logprobs: readonly number[];
}

interface WireFormat<Payload> {
  getPath(chat: ChatRequest): string;
  buildBody(chat: ChatRequest): object;
  /** `payload` is a non-streaming response body or one stream event. */
  extractOutput(payload: Payload): Partial<ChatOutput>;
}

export interface PostOptions {
  readonly apiKey?: string;
  readonly signal?: AbortSignal;
  /** Modifies the serialized body before it is sent. */
  readonly transformJson?: (json: string) => string;
}

type TextPart = { text?: string };

const getRole = (index: number, assistantRole = 'assistant') => (index % 2 === 0 ? 'user' : assistantRole);
const toMessages = ({ turns }: ChatRequest) => turns.map((content, index) => ({ role: getRole(index), content }));
const getSampling = ({ seed }: ChatRequest) => (seed === undefined ? { temperature: 0 } : { temperature: 1, seed });

const CHAT_COMPLETIONS: WireFormat<{
  choices: {
    message?: { content?: string };
    delta?: { content?: string };
    logprobs?: { content: { logprob: number }[] };
  }[];
}> = {
  getPath: () => '/v1/chat/completions',
  buildBody: (chat) => ({
    messages: [...(chat.system ? [{ role: 'system', content: chat.system }] : []), ...toMessages(chat)],
    tools: chat.tools?.map((tool) => ({ type: 'function', function: tool })),
    response_format: chat.schema && { type: 'json_schema', json_schema: { schema: chat.schema } },
    stop: chat.stop,
    n: chat.choices,
    max_tokens: chat.maxTokens,
    logprobs: true,
    stream: chat.stream,
    ...getSampling(chat),
  }),
  extractOutput: ({ choices: [choice] }) => ({
    text: (choice?.message ?? choice?.delta)?.content,
    logprobs: choice?.logprobs?.content.map(({ logprob }) => logprob),
  }),
};

const RESPONSES: WireFormat<{ type?: string; delta?: string; output?: { content: TextPart[] }[] }> = {
  getPath: () => '/v1/responses',
  buildBody: (chat) => ({
    instructions: chat.system,
    input: toMessages(chat),
    tools: chat.tools?.map((tool) => ({ type: 'function', ...tool })),
    text: chat.schema && { format: { type: 'json_schema', name: 'output', schema: chat.schema } },
    max_output_tokens: chat.maxTokens,
    temperature: 0,
    store: false,
    stream: chat.stream,
  }),
  extractOutput: ({ type, delta, output }) => ({
    text: type === 'response.output_text.delta' ? delta : output?.[0]?.content[0]?.text,
  }),
};

const ANTHROPIC: WireFormat<{ content?: TextPart[]; delta?: TextPart }> = {
  getPath: () => '/v1/messages',
  buildBody: (chat) => ({
    system: chat.system,
    messages: toMessages(chat),
    tools: chat.tools?.map(({ parameters, ...tool }) => ({ ...tool, input_schema: parameters })),
    output_config: chat.schema && { format: { type: 'json_schema', schema: chat.schema } },
    cache_control: chat.cacheControl ? { type: 'ephemeral' } : undefined,
    stop_sequences: chat.stop,
    max_tokens: chat.maxTokens,
    temperature: 0,
    stream: chat.stream,
  }),
  extractOutput: ({ content, delta }) => ({ text: (content?.[0] ?? delta)?.text }),
};

const GEMINI: WireFormat<{ candidates: [{ content: { parts?: TextPart[] } }] }> = {
  getPath: ({ stream }) => `/v1beta/models/any:${stream ? 'streamGenerateContent?alt=sse' : 'generateContent'}`,
  buildBody: (chat) => ({
    systemInstruction: chat.system && { parts: [{ text: chat.system }] },
    contents: chat.turns.map((text, index) => ({ role: getRole(index, 'model'), parts: [{ text }] })),
    tools: chat.tools?.map(({ parameters, ...tool }) => ({
      functionDeclarations: [{ ...tool, parametersJsonSchema: parameters }],
    })),
    generationConfig: {
      ...(chat.schema && { responseMimeType: 'application/json', responseJsonSchema: chat.schema }),
      stopSequences: chat.stop,
      candidateCount: chat.choices,
      maxOutputTokens: chat.maxTokens,
      ...getSampling(chat),
    },
  }),
  extractOutput: ({ candidates }) => ({ text: candidates[0].content.parts?.map(({ text }) => text).join('') }),
};

export const WIRE_FORMATS = { chat: CHAT_COMPLETIONS, responses: RESPONSES, anthropic: ANTHROPIC, gemini: GEMINI };

export type DialectName = keyof typeof WIRE_FORMATS;

export const DIALECT_NAMES = Object.keys(WIRE_FORMATS) as DialectName[];

/** Whether the request body of `dialect` has an equivalent of `field`. */
export function supportsField(dialect: DialectName, field: 'stop' | 'choices'): boolean {
  return JSON.stringify(WIRE_FORMATS[dialect].buildBody({ turns: [], [field]: 'sentinel' })).includes('sentinel');
}

export function postChat(url: string, dialect: DialectName, chat: ChatRequest, options: PostOptions = {}) {
  const { apiKey = 'unused', signal, transformJson = (json) => json } = options;
  const { getPath, buildBody } = WIRE_FORMATS[dialect];
  const headers = { 'content-type': 'application/json', authorization: `Bearer ${apiKey}` };
  const body = transformJson(JSON.stringify(buildBody(chat)));
  return fetch(url + getPath(chat), { method: 'POST', headers, body, signal });
}

/** Returns the JSON text of each server-sent event in `body`. */
export function splitSseEvents(body: string): string[] {
  return Array.from(body.matchAll(/^data: (\{[^\r\n]*)/gm), ([, json]) => json!);
}

/** Parses a streaming or non-streaming response `body`. */
export function parseResponse(dialect: DialectName, { stream }: ChatRequest, body: string): ChatOutput {
  const chunks = (stream ? splitSseEvents(body) : [body]).map((json) =>
    WIRE_FORMATS[dialect].extractOutput(JSON.parse(json)),
  );
  return { text: chunks.map(({ text }) => text).join(''), logprobs: chunks.flatMap(({ logprobs }) => logprobs ?? []) };
}
