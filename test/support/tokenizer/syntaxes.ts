import { readFileSync } from 'node:fs';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { OutputParser } from '../../../src/generation/output/output-parser.ts';
import { createToolCallRules } from '../../../src/generation/output/tool-call-rules.ts';
import { createChatTemplate } from '../../../src/tokenizer/template/rendered-chat.ts';

export const getSyntaxTemplatePath = (name) => resolvePackagePath(`test/fixtures/syntaxes/${name}.jinja`);
export const readSyntaxTemplate = (name) => readFileSync(getSyntaxTemplatePath(name), 'utf8');

export const NAMED_TOKENS = { bos_token: '<s>', eos_token: '</s>' };

export function createTemplate(source) {
  const namedTokens = new Map(Object.entries(NAMED_TOKENS));
  return createChatTemplate({ sources: new Map([['default', source]]), controlTokens: [], namedTokens });
}

/** The `OutputFormat` of `template` for `tools`, which have a `name` and a `schema`. */
export async function createOutputFormat(template, tools, reasoning = 'possible') {
  const { reasoningSyntax, toolCallSyntax } = template.capabilities;
  const toolCalls = await createToolCallRules({ syntax: toolCallSyntax, tools });
  return { reasoning, reasoningSyntax, toolCalls, textHeader: toolCallSyntax.textHeader };
}

/** The events in order, as `kind:text`, with adjacent deltas of one kind joined. */
export function parseChunks(format, chunks, isTruncated = false) {
  const events = [];
  const createListener = (kind) => (text) => {
    if (kind !== 'call' && events.at(-1)?.[0] === kind) events.at(-1)[1] += text;
    else if (text !== '') events.push([kind, text]);
  };
  const kinds = { onText: 'text', onReasoning: 'reasoning', onToolCall: 'call', onToolArguments: 'arguments' };
  const parser = new OutputParser(
    format,
    Object.fromEntries(Object.entries(kinds).map(([name, kind]) => [name, createListener(kind)])),
  );
  for (const chunk of chunks) parser.push(chunk);
  parser.flush(isTruncated);
  return events.map(([kind, text]) => `${kind}:${text}`);
}
