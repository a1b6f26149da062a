import { expect } from 'vitest';
import { sendCommand, startRedis } from '../../bench/support/redis-server.ts';
import { findFreePort } from '../../bench/support/subprocess.ts';
import { waitUntil } from './test-server.ts';
import { createTempDirectory } from './tiny-models.ts';

const SLOT_COUNT = 16_384;
/** A failover waits this long. With much less, a busy machine makes healthy nodes fail too. */
const NODE_TIMEOUT_MS = '2000';

/** A loopback cluster whose first `primaryCount` nodes split the slots. The other `emptyCount` own none. */
export async function startRedisCluster({ primaryCount, emptyCount, password }) {
  async function startNode() {
    const busPort = String(await findFreePort());
    const cluster = ['--cluster-enabled', 'yes', '--cluster-port', busPort, '--cluster-node-timeout', NODE_TIMEOUT_MS];
    const access = ['--requirepass', password, '--masterauth', password, '--repl-diskless-sync-delay', '0'];
    const server = await startRedis({ flags: [...cluster, ...access, '--dir', createTempDirectory()] });
    const node = { ...server, busPort, url: server.url.replace('//', `//:${password}@`) };
    return { ...node, id: await sendCommand(node, 'CLUSTER', 'MYID') };
  }
  const nodes = [];
  for (let index = 0; index < primaryCount + emptyCount; index++) nodes.push(await startNode());
  const getFirstSlot = (index) => Math.floor((index * SLOT_COUNT) / primaryCount);
  for (const [index, node] of nodes.entries()) {
    const range = [getFirstSlot(index), getFirstSlot(index + 1) - 1].map(String);
    if (index < primaryCount) await sendCommand(node, 'CLUSTER', 'ADDSLOTSRANGE', ...range);
    await sendCommand(node, 'CLUSTER', 'SET-CONFIG-EPOCH', String(index + 1));
    for (const other of nodes.slice(0, index)) {
      await sendCommand(node, 'CLUSTER', 'MEET', '127.0.0.1', String(other.port), other.busPort);
    }
  }
  for (const node of nodes) {
    await waitUntil(async () => expect(await sendCommand(node, 'CLUSTER', 'INFO')).toContain('cluster_state:ok'));
  }

  /** Moves the slot of `key` from one node to another. `onMigrating` runs while the source replies ASK for it. */
  async function moveSlot(key, source, target, onMigrating) {
    const slot = String(await sendCommand(source, 'CLUSTER', 'KEYSLOT', key));
    await sendCommand(target, 'CLUSTER', 'SETSLOT', slot, 'IMPORTING', source.id);
    await sendCommand(source, 'CLUSTER', 'SETSLOT', slot, 'MIGRATING', target.id);
    const keys = await sendCommand(source, 'CLUSTER', 'GETKEYSINSLOT', slot, '1000');
    const destination = ['127.0.0.1', String(target.port), '', '0', '5000', 'AUTH', password];
    await sendCommand(source, 'MIGRATE', ...destination, 'KEYS', ...keys);
    await onMigrating?.();
    for (const node of new Set([target, source, ...nodes])) {
      await sendCommand(node, 'CLUSTER', 'SETSLOT', slot, 'NODE', target.id);
    }
  }
  return { nodes, moveSlot, stop: () => Promise.all(nodes.map((node) => node.stop())) };
}
