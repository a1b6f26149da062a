import { type Command, Option } from 'commander';
import { SetupError } from '../common/errors.ts';
import { parseServerAddress } from '../common/server-address.ts';
import { readClientKey } from '../server/config/api-keys.ts';
import { SERVER_DEFAULTS } from '../server/config/server-options.ts';

export interface ServerAddress {
  readonly url: string;
  readonly apiKey?: string;
}

/** The flags of a command that calls a running server. */
export function addServerOptions(command: Command): Command {
  const { host, port } = SERVER_DEFAULTS;
  return command
    .addOption(new Option('--url <url>', 'the server').default(`http://${host}:${port}`).env('REPRISE_URL'))
    .option(
      '--api-key <key>',
      "a tenant's key or the operator's (default: REPRISE_API_KEY, REPRISE_ADMIN_KEY or VLLM_API_KEY)",
    );
}

/** Rejects with a SetupError that contains the server's error message. */
export async function callServer<ResponseBody>(
  server: ServerAddress,
  method: string,
  path: string,
  body?: string,
): Promise<ResponseBody> {
  const key = server.apiKey ?? readClientKey(process.env);
  const headers = { 'content-type': 'application/json', ...(key && { authorization: `Bearer ${key}` }) };
  const { base } = parseServerAddress(server.url);
  const response = await fetch(base + path, { method, headers, body }).catch((error) => {
    throw new SetupError(`Cannot reach ${base} (${error.cause?.code ?? 'request failed'}). Check --url.`);
  });
  const responseBody = (await response.json().catch(() => undefined)) as { error?: { message?: string } } | undefined;
  if (response.ok && responseBody) return responseBody as ResponseBody;
  throw new SetupError(responseBody?.error?.message ?? `${base} returned status ${response.status} with no JSON body.`);
}
