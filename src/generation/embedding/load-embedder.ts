import { join } from 'node:path';
import { RequestError, SetupError } from '../../common/errors.ts';
import { WorkerRpcClient } from '../../common/threads/worker-rpc.ts';
import { type DownloadProgress, fetchSnapshot } from '../../model/hub/fetch-snapshot.ts';
import { EMBEDDING_MODEL, type Embedder, type Embedding } from './embedder.ts';
import type { EmbeddingRequest } from './embedding-worker.ts';

const GRAPH_FILE = 'onnx/model.onnx';
export const MAX_QUEUED_TEXTS = 1024;
/** Well above natural text. A longer text is rejected without being tokenized. */
const MAX_CHARACTERS_PER_TOKEN = 32;

/**
 * Downloads the embedding model if necessary, and runs it in a worker, since `InferenceSession.run` blocks its thread.
 */
export async function loadEmbedder(onProgress?: (progress: DownloadProgress) => void): Promise<Embedder> {
  const extraFiles = [GRAPH_FILE];
  const directory = await fetchSnapshot(EMBEDDING_MODEL, {
    env: process.env,
    includeWeights: false,
    extraFiles,
    onProgress,
  });
  // A worker's process.env is a copy, which ONNX Runtime does not see.
  process.env.ORT_DISABLE_TELEMETRY = '1';
  const embedder = new WorkerEmbedder(join(directory, GRAPH_FILE));
  await embedder.waitUntilReady().catch(({ message }: Error) => {
    throw new SetupError(`Cannot load ${EMBEDDING_MODEL} from ${directory}: ${message.split('\n')[0]}`);
  });
  return embedder;
}

/** Embeds one text at a time, so that a cache lookup waits for one text of a large batch, not for all of it. */
class WorkerEmbedder implements Embedder {
  private readonly graphPath: string;
  private worker: WorkerRpcClient<EmbeddingRequest>;
  private queueTail: Promise<unknown> = Promise.resolve();
  private queuedCount = 0;

  constructor(graphPath: string) {
    this.graphPath = graphPath;
    this.worker = this.startWorker();
  }

  waitUntilReady(): Promise<void> {
    return this.worker.ready;
  }

  async embed(text: string, maxTokens: number, { truncates = false } = {}): Promise<Embedding | undefined> {
    const maxLength = maxTokens * MAX_CHARACTERS_PER_TOKEN;
    if (text.length > maxLength && !truncates) return undefined;
    if (this.queuedCount >= MAX_QUEUED_TEXTS) {
      throw new RequestError('queue_full', `The embedding queue is full: ${this.queuedCount} texts are waiting.`);
    }
    this.queuedCount++;
    const result = this.queueTail.then(() =>
      this.embedInWorker({ text: text.slice(0, maxLength), maxTokens, truncates }),
    );
    this.queueTail = result.catch(() => {}).then(() => this.queuedCount--);
    return result;
  }

  async close(): Promise<void> {
    await this.queueTail;
    await this.worker.close();
  }

  private embedInWorker(request: EmbeddingRequest): Promise<Embedding | undefined> {
    if (this.worker.isStopped) this.worker = this.startWorker();
    return this.worker.call(request);
  }

  private startWorker(): WorkerRpcClient<EmbeddingRequest> {
    return new WorkerRpcClient('embedding', new URL('./embedding-worker.ts', import.meta.url), this.graphPath);
  }
}
