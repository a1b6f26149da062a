import { MessageChannel, receiveMessageOnPort } from 'node:worker_threads';
import { SetupError } from '../../common/errors.ts';
import type { PageTransfer } from '../../common/page-layout.ts';
import { spawnWorker } from '../../common/threads/worker-thread.ts';
import { allocateStaging } from './buffer-pool.ts';
import type { FromTransferWorker, TransferChannel, TransferReadyMessage } from './protocol.ts';
import type { TierConfig } from './tier.ts';

/** Opens the tiers on a worker thread. `onMessage` is called if a message arrives while the caller is idle. */
export async function startTransferWorker(
  tierConfig: TierConfig,
  transfer: PageTransfer,
  fingerprint: string,
  onMessage: () => void,
): Promise<TransferChannel> {
  const { layout } = transfer;
  const staging = allocateStaging(layout);
  transfer.prepare(staging);
  const { port1: port, port2 } = new MessageChannel();
  const { worker, ready } = spawnWorker<TransferReadyMessage>(new URL('./transfer-worker-main.ts', import.meta.url), {
    workerData: { tierConfig, fingerprint, layout, staging, port: port2 },
    transferList: [port2],
  });
  const readyMessage = await ready.catch((error) => {
    throw error.syscall ? new SetupError(`The data directory cannot be used (${error.message}).`) : error;
  });
  // A crash of the transfer worker stops the engine thread too, which would otherwise wait for its transfers forever.
  worker.on('error', (error) => {
    throw error;
  });
  const receivedMessages: FromTransferWorker[] = [];
  port.on('message', (message: FromTransferWorker) => {
    receivedMessages.push(message);
    onMessage();
  });
  return {
    ...readyMessage,
    staging,
    send: (message) => port.postMessage(message),
    poll: () => receivedMessages.shift() ?? receiveMessageOnPort(port)?.message,
  };
}
