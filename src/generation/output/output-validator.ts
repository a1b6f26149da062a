import type { GrammarHandle } from '../../engine/structured-output/grammar-pool.ts';
import type { ValidationSchema } from '../../engine/structured-output/grammar-protocol.ts';
import { type GrammarSpec, serializeSchema } from '../../engine/structured-output/grammar-source.ts';
import type { CollectedChoice } from '../generation.ts';
import { type OutputFormat, OutputParser } from './output-parser.ts';

type ParsedOutput = Pick<CollectedChoice, 'text'> & {
  readonly toolCalls: readonly { readonly name: string; readonly argumentsJson: string }[];
};

export interface SchemaViolation {
  /** A sentence without its final period. */
  readonly description: string;
  readonly field: string;
}

/** Validates the content and tool calls of a finished choice against the request's schemas. */
export class OutputValidator {
  /** The schemas to open the grammar with: one per tool, then the one for JSON output. */
  readonly schemas: readonly ValidationSchema[];
  private readonly spec: GrammarSpec;
  private readonly format: OutputFormat;
  private readonly assistantPrefill: string;

  constructor(spec: GrammarSpec, format: OutputFormat, assistantPrefill: string) {
    const { json, calls } = spec;
    const sources = [...(calls?.tools ?? []), ...(json ? [json] : [])];
    this.schemas = sources.map(serializeSchema).map(({ text, field, strict }) => ({ json: text, field, strict }));
    this.spec = spec;
    this.format = format;
    this.assistantPrefill = assistantPrefill;
  }

  async findViolation(grammar: GrammarHandle, generated: ParsedOutput): Promise<SchemaViolation | undefined> {
    const { json, calls } = this.spec;
    const { text, toolCalls } = this.prependPrefill(generated);
    if (calls?.required && toolCalls.length === 0) {
      return {
        description: "The output has no complete tool call, which 'tool_choice' requires",
        field: 'tool_choice',
      };
    }
    const documents = toolCalls.map(({ name, argumentsJson }) => ({
      schemaIndex: calls!.tools.findIndex((tool) => tool.name === name),
      json: argumentsJson,
    }));
    if (documents.some(({ schemaIndex }) => schemaIndex < 0)) {
      return { description: "The output calls a tool that 'tool_choice' does not allow", field: 'tool_choice' };
    }
    if (json && !calls?.required && (toolCalls.length === 0 || text.trim() !== '')) {
      documents.push({ schemaIndex: this.schemas.length - 1, json: text });
    }
    const violation = documents.length > 0 ? await grammar.validate(documents) : undefined;
    if (!violation) return undefined;
    const { field } = this.schemas[documents[violation.documentIndex]!.schemaIndex]!;
    const subject = violation.documentIndex < toolCalls.length ? 'A tool call' : 'The output';
    return { description: `${subject} does not match the schema in '${field}': ${violation.description}`, field };
  }

  /** The assistant prefill may end inside a tool call, whose remainder the choice has then emitted as text. */
  private prependPrefill(generated: ParsedOutput): ParsedOutput {
    if (this.assistantPrefill === '') return generated;
    let text = '';
    const toolCalls: { name: string; argumentsJson: string }[] = [];
    const parser = new OutputParser(this.format, {
      onText: (delta) => (text += delta),
      onReasoning() {},
      onToolCall: (name) => toolCalls.push({ name, argumentsJson: '' }),
      onToolArguments: (json) => (toolCalls.at(-1)!.argumentsJson += json),
    });
    parser.push(this.assistantPrefill + generated.text);
    parser.flush();
    return { text, toolCalls: [...toolCalls, ...generated.toolCalls] };
  }
}
