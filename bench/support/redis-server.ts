import { spawn } from 'node:child_process';
import { tmpdir } from 'node:os';
import { createClient } from '@redis/client';
import { findFreePort } from './subprocess.ts';

/** Runs one command on a new connection. */
export async function sendCommand({ url }: { url: string }, ...args: string[]): Promise<unknown> {
  const client = await createClient({ url, RESP: 2 }).connect();
  return client.sendCommand(args).finally(() => client.destroy());
}

/** Lists the keys of pages and of child page indexes. */
export const listPageKeys = (redis: { url: string }) => sendCommand(redis, 'KEYS', 'reprise:*-*');

/** Starts redis-server on loopback, without persistence. `flags` are appended to its arguments. */
export async function startRedis({ port, flags = [] }: { port?: number; flags?: readonly string[] } = {}) {
  port ??= await findFreePort();
  const defaultFlags = ['--port', String(port), '--bind', '127.0.0.1', '--save', '', '--dir', tmpdir()];
  const child = spawn('redis-server', [...defaultFlags, ...flags], { stdio: ['ignore', 'pipe', 'inherit'] });
  const exited = new Promise((resolve) => child.once('exit', resolve));
  await new Promise<void>((resolve, reject) => {
    child.stdout.on('data', (text) => /Ready to accept/.test(text) && resolve());
    child.once('error', (cause) => reject(new Error('Cannot start redis-server. Is it installed?', { cause })));
    void exited.then(() => reject(new Error('redis-server exited before it was ready.')));
  });
  async function stop(): Promise<void> {
    child.kill('SIGKILL');
    await exited;
  }
  return { port, url: `redis://127.0.0.1:${port}`, child, stop };
}
