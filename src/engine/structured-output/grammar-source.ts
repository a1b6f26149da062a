import type { ReasoningSyntax, ToolCallSyntax } from '../../common/output-syntax.ts';

/**
 * A client's schema. Unless it is `strict`, keywords that are malformed or too complex are ignored instead of rejected.
 */
export interface SchemaSource {
  /** Plain data, or JSON text as a boxed string. */
  readonly schema: unknown;
  readonly field: string;
  readonly strict: boolean;
}

/** A schema as JSON text, which is cheap to hash and to send to a worker. */
export interface SerializedSchema extends Omit<SchemaSource, 'schema'> {
  readonly text: string;
}

/** A language of plain text. `field` is the request field that errors name. */
export interface TextFormat {
  /** `grammar` is GBNF or Lark, whichever the definition is written in. */
  readonly syntax: 'choice' | 'regex' | 'grammar' | 'lark';
  /** For `choice`, an array of strings as JSON text. */
  readonly definition: string;
  readonly field: string;
}

/**
 * The state at the end of the prompt: reasoning cannot start (`closed`), may start (`possible`), or has started
 * (`open`).
 */
export type ReasoningState = 'closed' | 'possible' | 'open';

/** The structure that the output must have. */
export interface GrammarSpec<Schema = SchemaSource> {
  readonly reasoning: ReasoningState;
  /** Defaults to `THINK_TAGS`. */
  readonly reasoningSyntax?: ReasoningSyntax;
  readonly json?: Schema;
  /** If true, `json` has no whitespace between its tokens. */
  readonly isCompact?: boolean;
  /** Excludes `json` and `calls`. */
  readonly text?: TextFormat;
  readonly calls?: {
    readonly syntax: ToolCallSyntax;
    /** If empty, tool calls are forbidden. */
    readonly tools: readonly (Schema & { readonly name: string; readonly inputFormat?: TextFormat })[];
    readonly required: boolean;
    readonly parallel: boolean;
  };
}

/** Plain data, from which a worker compiles the grammar. */
export type GrammarSource = GrammarSpec<SerializedSchema>;

/** Only serializes the schemas. `compileGrammar` parses them on the worker. */
export function createGrammarSource({ json, calls, ...rest }: GrammarSpec): GrammarSource {
  const tools = calls?.tools.map(({ name, inputFormat, ...tool }) => ({ name, inputFormat, ...serializeSchema(tool) }));
  return {
    ...rest,
    json: json && serializeSchema(json),
    calls: calls && { ...calls, tools: tools! },
  };
}

export function serializeSchema({ schema, field, strict }: SchemaSource): SerializedSchema {
  return { text: schema instanceof String ? schema.valueOf() : JSON.stringify(schema), field, strict };
}
