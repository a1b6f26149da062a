import { RequestError } from '../common/errors.ts';
import type { SerializedBatches } from '../common/threads/batched-clone.ts';
import { WorkerRpcClient } from '../common/threads/worker-rpc.ts';
import type { Chat, ChatLocation, ForkQuery } from './chat.ts';
import type { Infill } from './infill.ts';
import type { EncodedPrompt, EncodeRequest, TokenizerOptions } from './prompt-encoder.ts';
import { createTokenDecoder, type DecoderOptions, getTokenBytes, type TokenDecoder } from './token-table.ts';
import type { TokenizerMetadata, TokenizerRequest, TokenizerWorkerConfig } from './tokenizer-worker.ts';

/** One model's tokenizer and chat template. It encodes on the tokenizer worker, and decodes on the caller's thread. */
export interface TokenizerClient extends TokenizerMetadata {
  /**
   * Applies the chat template and encodes the result. Control-token text in `chat` is encoded as ordinary text.
   * Rejects with a `RequestError` if the template raises an error. Encodings are cached per `scopeKey`.
   */
  encodeChat(chat: Chat, scopeKey: string): Promise<Int32Array>;
  /** Like `encodeChat`, and also counts the tokens before each of `locations`, which never change the tokens. */
  encodeChatWithLocations(
    chat: Chat,
    locations: readonly ChatLocation[],
    scopeKey: string,
    forkQuery?: ForkQuery,
  ): Promise<EncodedPrompt>;
  /** Like `encodeChatWithLocations`, for a serialized `PackedRenderedChat`. Transfers the buffers of `renderedChat`. */
  encodeRenderedChat(renderedChat: SerializedBatches, scopeKey: string): Promise<EncodedPrompt>;
  /** Encodes a raw prompt, in which control-token text becomes a control token. */
  encodeText(text: string, options: { readonly addSpecialTokens: boolean }, scopeKey: string): Promise<Int32Array>;
  /** Like `encodeText`, and also counts the tokens that appending text cannot change. */
  encodeTextWithForks(
    text: string,
    options: { readonly addSpecialTokens: boolean },
    scopeKey: string,
  ): Promise<EncodedPrompt>;
  /** Rejects with a `RequestError` if the model has no `infillFormat`. */
  encodeInfill(
    infill: Infill,
    options: { readonly addSpecialTokens: boolean },
    scopeKey: string,
  ): Promise<EncodedPrompt>;
  /** The bytes that `token` decodes to in the middle of a text. Empty for an id outside the vocabulary. */
  getTokenBytes(token: number): Uint8Array;
  createDecoder(options: DecoderOptions): TokenDecoder;
  /** Deletes the cached encodings of every scope. */
  clearCache(): void;
  close(): Promise<void>;
}

/** Loads the tokenizer and chat template in `directory` on a worker thread. Rejects with a `SetupError`. */
export async function loadTokenizer(directory: string, options: TokenizerOptions = {}): Promise<TokenizerClient> {
  const { chatTemplatePath, templateDate, defaultTemplateArguments, maxModelLength, vocabularySize } = options;
  const config: TokenizerWorkerConfig = {
    directory,
    chatTemplatePath,
    templateDate,
    defaultTemplateArguments,
    maxModelLength,
    vocabularySize,
  };
  const workerUrl = new URL('./tokenizer-worker.ts', import.meta.url);
  const startWorker = () => new WorkerRpcClient<TokenizerRequest, TokenizerMetadata>('tokenizer', workerUrl, config);
  let worker = startWorker();
  let isClosed = false;
  const metadata = await worker.ready;
  const { tokenTable } = metadata;
  const tokenViews = Array<Uint8Array | undefined>(tokenTable.offsets.length).fill(undefined);

  async function encode(request: EncodeRequest): Promise<EncodedPrompt> {
    if (isClosed) throw new RequestError('engine_failed', 'The tokenizer is closed.');
    // A crash, such as running out of memory, fails only the requests that were in flight.
    if (worker.isStopped) worker = startWorker();
    try {
      return await worker.call(request, request.kind === 'renderedChat' ? request.renderedChat : []);
    } catch (error) {
      // The structured clone overflowed the stack.
      if (!(error instanceof RangeError)) throw error;
      throw new RequestError('invalid_request', 'The tools or template arguments are nested too deeply.', 'tools');
    }
  }

  return {
    ...metadata,
    encodeChat: async (chat, scopeKey) => (await encode({ kind: 'chat', chat, scopeKey })).tokens,
    encodeChatWithLocations: (chat, locations, scopeKey, forkQuery) =>
      encode({ kind: 'chat', chat, locations, scopeKey, forkQuery }),
    encodeRenderedChat: (renderedChat, scopeKey) => encode({ kind: 'renderedChat', renderedChat, scopeKey }),
    encodeText: async (text, { addSpecialTokens }, scopeKey) =>
      (await encode({ kind: 'text', text, addSpecialTokens, scopeKey })).tokens,
    encodeTextWithForks: (text, { addSpecialTokens }, scopeKey) =>
      encode({ kind: 'text', text, addSpecialTokens, scopeKey, findsForks: true }),
    encodeInfill: (infill, { addSpecialTokens }, scopeKey) =>
      encode({ kind: 'infill', infill, addSpecialTokens, scopeKey }),
    // Without `tokenViews`, logprobs would hold a separate view for each alternative of each token.
    getTokenBytes: (token) => (tokenViews[token] ??= getTokenBytes(tokenTable, token)),
    createDecoder: (decoderOptions) => createTokenDecoder(tokenTable, decoderOptions),
    // The call fails only if the worker has stopped, and then its cache is gone too.
    clearCache: () => void worker.call({ kind: 'clearCache' }).catch(() => {}),
    close() {
      isClosed = true;
      return worker.close();
    },
  };
}
