import { workerData } from 'node:worker_threads';
import { SetupError } from '../common/errors.ts';
import { runInSlices } from '../common/threads/time-slices.ts';
import { serveRpc } from '../common/threads/worker-rpc.ts';
import { reportSetupError, sendReadyMessage } from '../common/threads/worker-thread.ts';
import type { InfillFormat } from './infill.ts';
import { type EncodeRequest, PromptEncoder, type TokenizerOptions } from './prompt-encoder.ts';
import type { ChatTemplateConfig } from './template/rendered-chat.ts';
import type { TemplateCapabilities } from './template/template-capabilities.ts';
import type { TokenTable } from './token-table.ts';
import { readTokenizerFiles } from './tokenizer-files.ts';

export interface TokenizerWorkerConfig extends TokenizerOptions {
  readonly directory: string;
}

export type TokenizerRequest = EncodeRequest | { readonly kind: 'clearCache' };

/** The worker's ready message. */
export interface TokenizerMetadata {
  /** The EOS tokens that the tokenizer's files declare, and the stop tokens of the tool call syntax. */
  readonly eosTokenIds: readonly number[];
  readonly tokenTable: TokenTable;
  readonly templateCapabilities: TemplateCapabilities;
  readonly templateConfig: ChatTemplateConfig;
  /** Undefined if the model has no fill-in-the-middle tokens. */
  readonly infillFormat: InfillFormat | undefined;
  /** The class that transformers loads. */
  readonly tokenizerClass: string;
}

const config = workerData as TokenizerWorkerConfig;

/** A function, so that the parsed files can be garbage-collected. */
function loadEncoder() {
  const files = readTokenizerFiles(config.directory, config.chatTemplatePath);
  const tokenizerClass = String(files.config.tokenizer_class ?? 'PreTrainedTokenizerFast');
  return { encoder: new PromptEncoder(files, config), tokenizerClass };
}

try {
  const { encoder, tokenizerClass } = loadEncoder();
  serveRpc(
    async (request: TokenizerRequest) =>
      request.kind === 'clearCache' ? encoder.clearCache() : runInSlices(encoder.encode(request)),
    (result) => (result ? [result.tokens.buffer] : []),
  );
  const { eosTokenIds, controlTokenMatcher } = encoder.tokenizer;
  const { stopTokens = [] } = encoder.template.capabilities.toolCallSyntax;
  const stopTokenIds = controlTokenMatcher.tokens
    .filter(({ content }) => stopTokens.includes(content))
    .map(({ id }) => id);
  sendReadyMessage<TokenizerMetadata>({
    eosTokenIds: [...eosTokenIds, ...stopTokenIds],
    tokenTable: encoder.tokenizer.tokenTable,
    templateCapabilities: encoder.template.capabilities,
    templateConfig: encoder.templateConfig,
    infillFormat: encoder.infillFormat,
    tokenizerClass,
  });
} catch (error) {
  const message =
    error instanceof SetupError ? error.message : `The tokenizer in ${config.directory} is malformed (${error}).`;
  reportSetupError(new SetupError(message.replace(/\s*\n\s*/g, ' ')));
}
