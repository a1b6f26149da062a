import { serializeTemplateJson } from '../../tokenizer/template/template-json.ts';
import { createFieldError } from '../http/api-error.ts';

interface ToolDetails {
  readonly inputExamples?: unknown;
  readonly outputSchema?: unknown;
}

/** Chat templates render only a tool's name, description and parameters, so `details` goes into the description. */
export function buildToolDescription(description: string | null | undefined, details: ToolDetails): string | undefined {
  const { inputExamples, outputSchema } = details;
  if (!inputExamples && !outputSchema) return description ?? undefined;
  return [
    description,
    inputExamples && `Example inputs: ${serializeTemplateJson(inputExamples)}`,
    outputSchema && `Output schema: ${serializeTemplateJson(outputSchema)}`,
  ]
    .filter(Boolean)
    .join('\n\n');
}

/** The callers other than `direct` are the vendors' code sandboxes, which this server does not have. */
export function assertDirectCaller(allowedCallers: readonly string[] | null | undefined, toolField: string): void {
  if (allowedCallers && !allowedCallers.includes('direct')) {
    throw createFieldError(
      `${toolField}.allowed_callers`,
      'must include direct: programmatic tool calls are not supported',
    );
  }
}
