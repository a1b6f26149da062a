import { dirname, join } from 'node:path';
import { workerData } from 'node:worker_threads';
import { Tokenizer } from '@huggingface/tokenizers';
import { InferenceSession, Tensor } from 'onnxruntime-node';
import { readJsonFile } from '../../common/json/json-file.ts';
import { serveRpc } from '../../common/threads/worker-rpc.ts';
import { sendReadyMessage } from '../../common/threads/worker-thread.ts';
import { dotProduct, EMBEDDING_DIMENSIONS, type Embedding } from './embedder.ts';

export interface EmbeddingRequest {
  readonly text: string;
  readonly maxTokens: number;
  readonly truncates: boolean;
}

const graphPath: string = workerData;
const readModelFile = (file: string) => readJsonFile(join(dirname(graphPath), '..', file));
const tokenizer = new Tokenizer(readModelFile('tokenizer.json'), readModelFile('tokenizer_config.json'));
const unknownToken = tokenizer.token_to_id('[UNK]')!;
// One thread, since the language model uses the others.
const session = await InferenceSession.create(graphPath, { executionProviders: ['cpu'], intraOpNumThreads: 1 });

async function embed({ text, maxTokens, truncates }: EmbeddingRequest): Promise<Embedding | undefined> {
  const { ids } = tokenizer.encode(text.toWellFormed());
  if (ids.length > maxTokens && !truncates) return undefined;
  // The last token, `[SEP]`, is kept.
  ids.splice(maxTokens - 1, ids.length - maxTokens);
  const toRowTensor = (values: number[]) => new Tensor('int64', BigInt64Array.from(values, BigInt), [1, values.length]);
  const { last_hidden_state } = await session.run({
    input_ids: toRowTensor(ids),
    attention_mask: toRowTensor(ids.map(() => 1)),
    token_type_ids: toRowTensor(ids.map(() => 0)),
  });
  // Mean pooling. The sum has the same direction as the mean, and is normalized below.
  const hiddenStates = last_hidden_state!.data as Float32Array;
  const sum = new Float32Array(EMBEDDING_DIMENSIONS);
  for (let index = 0; index < hiddenStates.length; index++) sum[index % EMBEDDING_DIMENSIONS]! += hiddenStates[index]!;
  const norm = Math.sqrt(dotProduct(sum, sum));
  const vector = sum.map((value) => value / norm);
  return { vector, tokenCount: ids.length, hasUnknownTokens: ids.includes(unknownToken) };
}

serveRpc(embed);
sendReadyMessage();
