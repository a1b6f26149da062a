import { join } from 'node:path';
import { type MessagePort, workerData } from 'node:worker_threads';
import { sendReadyMessage } from '../../common/threads/worker-thread.ts';
import { DeletionLog } from './deletion-log.ts';
import type { DeletionSync } from './deletion-sync.ts';
import { DiskTier } from './disk-tier.ts';
import { LeaseStore } from './lease-store.ts';
import type { FromTransferWorker, ToTransferWorker, TransferConfig, TransferReadyMessage } from './protocol.ts';
import { DEFAULT_DISK_CACHE_BYTES, type Tier } from './tier.ts';
import { KvTransferWorker } from './transfer-worker.ts';

const STATS_INTERVAL_MS = 1000;

const { port, ...config } = workerData as TransferConfig & { readonly port: MessagePort };
const { dataDirectory, remoteCacheUrl, maxRetentionMs } = config.tierConfig;
const { diskCacheBytes = DEFAULT_DISK_CACHE_BYTES } = config.tierConfig;

const tiers: Tier[] = [];
const notes: string[] = [];
if (dataDirectory) {
  tiers.push(new DiskTier(join(dataDirectory, 'pages'), diskCacheBytes, maxRetentionMs));
}
const keySpace = { fingerprint: config.fingerprint, pageTokens: config.layout.pageSize };
const deletionLog = new DeletionLog(keySpace, { dataDirectory, hasRemote: Boolean(remoteCacheUrl) });
let deletionSync: DeletionSync | undefined;
if (remoteCacheUrl) {
  const [{ RedisTier }, sync] = await Promise.all([import('./redis-tier.ts'), import('./deletion-sync.ts')]);
  deletionSync = new sync.DeletionSync(new RedisTier(remoteCacheUrl, maxRetentionMs), deletionLog);
  tiers.push(deletionSync.tier);
}

const leases = dataDirectory ? new LeaseStore(join(dataDirectory, 'records', 'leases'), maxRetentionMs) : undefined;
const send = (message: FromTransferWorker) => port.postMessage(message);
const transferWorker = new KvTransferWorker(config, tiers, send, { leases, deletionLog, deletionSync });
if (deletionSync) {
  const connectionError = await deletionSync.tier.getConnectionError();
  // Sync before reporting ready, so that no request hits pages that were deleted while this replica was down.
  const syncError = await deletionSync.start();
  const error = connectionError ?? syncError;
  if (error) notes.push(`The remote cache is unreachable (${error}). It will be used once it is available.`);
}
port.on('message', (message: ToTransferWorker) => transferWorker.receive(message));
sendReadyMessage<TransferReadyMessage>({
  stats: transferWorker.getStats(),
  notes,
  storedLeases: leases?.load(),
  remoteResets: deletionLog.resets,
});

// Expiry and retried deletes change the stats without a job whose `done` message would report them.
let lastStatsJson = JSON.stringify(transferWorker.getStats());
setInterval(() => {
  const stats = transferWorker.getStats();
  if (JSON.stringify(stats) !== lastStatsJson) send({ type: 'stats', stats });
  lastStatsJson = JSON.stringify(stats);
}, STATS_INTERVAL_MS);
