import { createClient, createCluster, RESP_TYPES, type RedisArgument } from '@redis/client';
import { withTimeout } from './timeout.ts';

const RECONNECT_DELAY_MS = 500;
const CONNECT_TIMEOUT_MS = 2000;
const KEYS_PER_SCAN = 1000;
const MAX_SCAN_ATTEMPTS = 3;
const CLIENT_OPTIONS = { RESP: 2, disableOfflineQueue: true, disableClientInfo: true } as const;
const AS_BUFFERS = { typeMapping: { [RESP_TYPES.BLOB_STRING]: Buffer } };

interface Address {
  readonly host: string;
  readonly port: number;
}

/** The library's reconnection is disabled, so that commands fail immediately while a node is down. */
const createNodeClient = (url: string) =>
  createClient({ ...CLIENT_OPTIONS, url, socket: { reconnectStrategy: false } });

function createClusterClient(url: string, knownNodes: readonly Address[]) {
  const { username, password, socket } = createNodeClient(url).options;
  const { host, port = 6379, tls } = socket as Address & { tls?: true };
  return createCluster({
    RESP: 2,
    rootNodes: [{ host, port }, ...knownNodes].map((address) => ({ socket: address })),
    defaults: { ...CLIENT_OPTIONS, username, password, socket: { tls, reconnectStrategy: false } },
    minimizeConnections: true,
    // A node that has not yet met any peer reports an empty host.
    nodeAddressMap: (address) => (address.startsWith(':') ? { host, port: Number(address.slice(1)) } : undefined),
  });
}

type NodeClient = ReturnType<typeof createNodeClient>;
type ClusterClient = ReturnType<typeof createClusterClient>;
type Client = NodeClient | ClusterClient;

/** A connection to a Redis server or a Redis Cluster, detected from the node at `url`. It reconnects indefinitely. */
export class RedisConnection {
  private readonly url: string;
  /** Resolves after the first connection attempt, to an error message if it failed. */
  readonly firstAttempt: Promise<string | undefined>;
  private client: Client | undefined;
  /** Set once the server is known to be a cluster: the seed nodes to use when the node at `url` is down. */
  private clusterNodes: Address[] | undefined;
  private reconnectTimer: NodeJS.Timeout | undefined;
  private isClosed = false;

  constructor(url: string) {
    this.url = url;
    this.firstAttempt = this.connect();
  }

  /** Runs a command whose only key is `key`. In a cluster it follows MOVED and ASK. */
  async send<Result>(command: string, key: string, args: RedisArgument[] = [], asBuffers = false): Promise<Result> {
    const client = this.requireClient();
    const [commandArgs, options] = [[command, key, ...args], asBuffers ? AS_BUFFERS : undefined];
    const reply =
      'masters' in client
        ? client.sendCommand(key, false, commandArgs, options)
        : client.sendCommand(commandArgs, options);
    return (await reply) as Result;
  }

  /** The keys that match a glob `pattern`, on every primary. */
  async scan(pattern: string): Promise<string[]> {
    const keys = new Set<string>();
    for (let attempt = 0; attempt < MAX_SCAN_ATTEMPTS; attempt++) {
      const client = this.requireClient();
      if (!('masters' in client)) {
        await scanNode(client, pattern, keys);
        return [...keys];
      }
      const nodes = await Promise.all(client.masters.map((master) => client.nodeClient(master)));
      const slotsBefore = await readSlotOwners(nodes[0]!);
      await Promise.all(nodes.map((node) => scanNode(node, pattern, keys)));
      // The scan may have missed keys if a slot moved during it, or belongs to a primary unknown to the client.
      const hasEveryPrimary = slotsBefore.every(({ id }) => client.masters.some((master) => master.id === id));
      const isStable = JSON.stringify(slotsBefore) === JSON.stringify(await readSlotOwners(nodes[0]!));
      if (hasEveryPrimary && isStable) return [...keys];
      await this.connect();
    }
    throw new Error(`The cluster's slots moved during each of ${MAX_SCAN_ATTEMPTS} scans`);
  }

  /** Fails the commands in progress. */
  interrupt(): void {
    this.replaceClient(undefined);
    this.scheduleReconnect();
  }

  close(): void {
    this.isClosed = true;
    clearTimeout(this.reconnectTimer);
    this.replaceClient(undefined);
  }

  private requireClient(): Client {
    if (!this.client) throw new Error('Redis is not connected');
    return this.client;
  }

  private async connect(): Promise<string | undefined> {
    const opened: Client[] = [];
    let client: Client | undefined;
    try {
      client = await withTimeout(CONNECT_TIMEOUT_MS, this.openClient(opened));
      if (this.isClosed) client = undefined;
      this.replaceClient(client);
      return undefined;
    } catch (error) {
      this.scheduleReconnect();
      return this.describeError(error as NodeJS.ErrnoException);
    } finally {
      for (const other of opened) if (other !== client && other.isOpen) other.destroy();
    }
  }

  /** Adds each client that it creates to `opened`, so that the caller can destroy it after a timeout. */
  private async openClient(opened: Client[]): Promise<Client> {
    const connectClient = async <Opened extends Client>(client: Opened) => {
      opened.push(client);
      const onError = () => client === this.client && this.scheduleReconnect();
      client.on('error', onError).on('node-error', onError);
      await client.connect();
      return client;
    };
    if (!this.clusterNodes) {
      const client = await connectClient(createNodeClient(this.url));
      if (!(await isClusterNode(client))) return client;
    }
    const cluster = await connectClient(createClusterClient(this.url, this.clusterNodes ?? []));
    if (cluster.masters.length === 0) throw new Error('the cluster has no slots assigned');
    this.clusterNodes = cluster.masters.filter(({ host }) => host).map(({ host, port }) => ({ host, port }));
    return cluster;
  }

  private replaceClient(client: Client | undefined): void {
    const previous = this.client;
    this.client = client;
    if (previous?.isOpen) previous.destroy();
  }

  private scheduleReconnect(): void {
    if (this.isClosed) return;
    this.reconnectTimer ??= setTimeout(() => {
      this.reconnectTimer = undefined;
      void this.connect();
    }, RECONNECT_DELAY_MS);
  }

  private describeError({ message, code }: NodeJS.ErrnoException): string {
    if (message.startsWith('NOAUTH')) return 'it requires a password, and the URL has none';
    if (message.startsWith('WRONGPASS')) return 'it rejected the user name or password in the URL';
    // An unknown-command error echoes the command's arguments, which may include the password.
    const password = decodeURIComponent(new URL(this.url).password);
    return (password ? message.replaceAll(password, '***') : message) || String(code);
  }
}

/** This is the first command on a connection, so it also reveals a missing password. */
async function isClusterNode(client: NodeClient): Promise<boolean> {
  try {
    await client.clusterSlots();
    return true;
  } catch (error) {
    if (/^(ERR|NOPERM)\b/.test((error as Error).message)) return false;
    throw error;
  }
}

async function readSlotOwners(node: NodeClient) {
  return (await node.clusterSlots()).map(({ from, to, master }) => ({ from, to, id: master.id }));
}

async function scanNode(node: NodeClient, pattern: string, keys: Set<string>): Promise<void> {
  for await (const batch of node.scanIterator({ MATCH: pattern, COUNT: KEYS_PER_SCAN })) {
    for (const key of batch) keys.add(key);
  }
}
