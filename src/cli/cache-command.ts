import { type Command, Option } from 'commander';
import { SetupError } from '../common/errors.ts';
import { readRequestFile } from '../server/request-file.ts';
import type { CacheListing, WarmedPrompt } from '../server/routes/cache-schemas.ts';
import { alignColumns } from '../tools/report/align-columns.ts';
import { addServerOptions, callServer, type ServerAddress } from './server-client.ts';

interface CacheFlags extends ServerAddress {
  readonly tenant?: string;
  readonly json?: boolean;
  readonly all?: boolean;
}

export function addCacheCommand(program: Command): void {
  const cache = program.command('cache').description("inspect and manage a running server's cache");
  const addSubcommand = (usage: string, description: string) =>
    addServerOptions(cache.command(usage).description(description)).addOption(
      new Option('--tenant <name>', "with the operator's key, the one tenant to act on (default: all)"),
    );
  addSubcommand('ls', 'list what is cached and leased').option('--json', 'print JSON').action(listCache);
  addSubcommand('warm <file>', 'prefill the request bodies in a JSON or JSON Lines file').action((file, flags) =>
    warmFile('warm', file, flags),
  );
  addSubcommand('pin <file>', 'prefill the request bodies and pin them until they are dropped').action((file, flags) =>
    warmFile('pin', file, flags),
  );
  addSubcommand('drop [ids...]', 'release leases and pins')
    .option('--all', 'delete every prefix and lease instead')
    .action(dropLeases);
}

function callCacheRoute<ResponseBody>(
  flags: CacheFlags,
  method: string,
  path: string,
  body?: string,
): Promise<ResponseBody> {
  const query = flags.tenant === undefined ? '' : `?${new URLSearchParams({ tenant: flags.tenant })}`;
  return callServer(flags, method, path + query, body);
}

async function listCache(flags: CacheFlags): Promise<void> {
  const listing = await callCacheRoute<CacheListing>(flags, 'GET', '/cache');
  if (flags.json) return console.log(JSON.stringify(listing, null, 2));
  const totals = listing.tenants.map((row) =>
    [row.tenant, row.cached_tokens, row.leased_tokens, row.checkpoints ?? []].flat(),
  );
  const header = ['TENANT', 'CACHED TOKENS', 'LEASED TOKENS', 'CHECKPOINTS'].slice(0, totals[0]?.length);
  console.log(formatTable([header, ...totals]));
  for (const [title, leases] of Object.entries({ LEASE: listing.leases, 'DORMANT LEASE': listing.dormant_leases })) {
    const rows = leases?.map((row) => [row.id, row.tenant, row.kind, row.tokens, row.expires_at ?? 'never']);
    if (rows?.length) console.log(`\n${formatTable([[title, 'TENANT', 'KIND', 'TOKENS', 'EXPIRES'], ...rows])}`);
  }
}

async function warmFile(action: string, file: string, flags: CacheFlags): Promise<void> {
  for (const { text, location } of readRequestFile(file)) {
    const { prompts } = await callCacheRoute<{ prompts: WarmedPrompt[] }>(
      flags,
      'POST',
      `/cache/${action}`,
      text,
    ).catch((error) => {
      throw new SetupError(`${location}: ${error.message}`);
    });
    for (const { tenant, tokens, cached_tokens, lease } of prompts) {
      const details = [`${tokens} tokens${tenant && ` for ${tenant}`}`, `${cached_tokens} already cached`];
      console.log(`${location}: ${[...details, ...(lease ? [`pinned as ${lease}`] : [])].join(', ')}`);
    }
  }
}

async function dropLeases(ids: string[], flags: CacheFlags): Promise<void> {
  if (ids.length > 0 === Boolean(flags.all))
    throw new SetupError('Specify either lease ids from "reprise cache ls" or --all.');
  for (const id of ids) {
    await callCacheRoute(flags, 'DELETE', `/cache/leases/${encodeURIComponent(id)}`);
    console.log(`Dropped ${id}`);
  }
  if (!flags.all) return;
  await callCacheRoute(flags, 'DELETE', '/cache');
  console.log('Dropped every prefix and lease');
}

function formatTable(rows: readonly (readonly (string | number)[])[]): string {
  const cells = rows.map((row) => row.map((cell) => String(cell) || '-'));
  return alignColumns(cells, Infinity);
}
