import type { HostTier } from '../../kv-cache/host-tier/host-tier.ts';
import type { KvCacheManager } from '../../kv-cache/kv-cache-manager.ts';
import type { TransferChannel } from '../../kv-cache/offload/protocol.ts';
import type { Runner } from '../../runner/runner.ts';
import { HostTierConnector } from './host-tier-connector.ts';
import { type KvConnector, NO_OP_KV_CONNECTOR } from './kv-connector.ts';
import { OffloadingConnector } from './offloading-connector.ts';

/** `channel` leads to the disk and remote tiers, which are searched after `hostTier`. */
export function createKvConnector(
  runner: Runner,
  kvCache: KvCacheManager,
  hostTier: HostTier | undefined,
  channel: TransferChannel | undefined,
): KvConnector {
  const next = channel
    ? new OffloadingConnector(runner, kvCache, channel, (deletion) => hostTier?.applyRemoteDeletion(deletion))
    : NO_OP_KV_CONNECTOR;
  return hostTier ? new HostTierConnector(runner, kvCache, hostTier, next) : next;
}
