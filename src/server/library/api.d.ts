// The package's public types. They import nothing, so a package from a git URL has them without a build.

/** Each is the `reprise serve` flag of the same name. REPRISE_* variables are not read. */
export interface ModelOptions {
  /** A Hub id, a directory, or a name from the catalog. */
  readonly model?: string;
  readonly device?: 'auto' | 'cpu' | 'cuda' | 'webgpu';
  readonly quantize?: 'fp8' | 'int8' | 'int4';
  readonly threads?: number;
  /** Such as `4GiB`. */
  readonly kvMemory?: string;
  readonly kvTokens?: number;
  /** Any other flags, as on the command line: `['--kv-dtype', 'int8']`. */
  readonly flags?: readonly string[];
  readonly onProgress?: (download: { readonly doneBytes: number; readonly totalBytes: number }) => void;
}

export interface ServerOptions extends ModelOptions {
  readonly host?: string;
  /** 0 selects any free port. */
  readonly port?: number;
  /** A non-empty list turns authentication on. */
  readonly apiKeys?: readonly { readonly tenant: string; readonly key: string }[];
  readonly adminKey?: string;
}

export interface Server {
  readonly url: string;
  /** Resolves only if the engine crashes. Requests then fail, and the server should be closed. */
  readonly crashed: Promise<Error>;
  /** Lets open requests finish for up to `drainMs`, 0 by default, then releases everything. */
  close(drainMs?: number): Promise<void>;
}

export interface Message {
  readonly role: 'system' | 'developer' | 'user' | 'assistant' | 'tool';
  readonly content?: string | null;
  readonly reasoning_content?: string;
  readonly tool_calls?: readonly ToolCall[];
  readonly tool_call_id?: string;
  /** For a tool's result: the call failed. */
  readonly is_error?: boolean;
}

export interface ToolCall {
  readonly id: string;
  readonly type: 'function';
  readonly function: { readonly name: string; readonly arguments: string };
}

export interface Tool {
  readonly type: 'function';
  readonly function: {
    readonly name: string;
    readonly description?: string;
    readonly parameters?: object;
    readonly strict?: boolean;
  };
}

/** The body of an OpenAI chat or text completion, for one choice. */
export type GenerateRequest = (
  | { readonly messages: readonly Message[]; readonly logprobs?: boolean; readonly top_logprobs?: number }
  | { readonly prompt: string; readonly logprobs?: number; readonly echo?: boolean }
) & {
  readonly max_tokens?: number;
  readonly temperature?: number;
  readonly top_p?: number;
  readonly top_k?: number;
  readonly seed?: number;
  readonly stop?: string | readonly string[];
  readonly tools?: readonly Tool[];
  readonly tool_choice?: 'auto' | 'none' | 'required' | { readonly function: { readonly name: string } };
  readonly response_format?:
    | { readonly type: 'text' | 'json_object' }
    | { readonly type: 'json_schema'; readonly json_schema: { readonly schema: object } };
  /** Constrains the text to one of several strings, a regular expression, or a grammar in GBNF or Lark. */
  readonly structured_outputs?:
    | { readonly choice: readonly string[] }
    | { readonly regex: string }
    | { readonly grammar: string };
  readonly reasoning_effort?: string;
  readonly cache_salt?: string;
};

export interface GenerateOptions {
  readonly signal?: AbortSignal;
  /** Called with each text delta. */
  readonly onText?: (delta: string) => void;
}

export interface TokenLogprob {
  /** A token that holds part of a character is formatted as `bytes:\xe6\x97`. */
  readonly token: string;
  readonly bytes: readonly number[];
  /** Null for the first token of an echoed prompt. */
  readonly logprob: number | null;
}

export interface Reply {
  readonly text: string;
  readonly reasoning: string;
  readonly toolCalls: readonly ToolCall[];
  /** One entry for each token of `text`, if the request has `logprobs`. */
  readonly logprobs?: readonly (TokenLogprob & { readonly top_logprobs: readonly TokenLogprob[] })[];
  /** The number of images, audio clips, videos and files that were replaced with placeholders, if any were. */
  readonly omittedAttachmentCount?: number;
  readonly finishReason: 'endToken' | 'stopString' | 'toolCalls' | 'length';
  readonly usage: { readonly promptTokens: number; readonly cachedTokens: number; readonly outputTokens: number };
}

export interface Model {
  readonly name: string;
  /** The maximum number of prompt and output tokens together. */
  readonly contextTokens: number;
  /** Calls made together run as a batch. A rejected request is an Error with a `code`, such as `context_length_exceeded`. */
  generate(request: GenerateRequest, options?: GenerateOptions): Promise<Reply>;
  /** Fails open calls and releases everything. */
  close(): Promise<void>;
}

/** Loads a model and serves it over HTTP. If that fails, nothing is left running. */
export function startServer(options?: ServerOptions): Promise<Server>;

/** Loads a model for this process alone. No port is opened. */
export function loadModel(options?: ModelOptions): Promise<Model>;
