import { existsSync } from 'node:fs';
import { SetupError } from '../../common/errors.ts';
import { readTextFile } from '../../common/json/json-file.ts';
import type { AuthenticationKeys, TenantKey } from '../http/authentication.ts';
import { isLoopback } from '../http/host-validation.ts';
import { readVariable } from './setting.ts';

const TENANT_PATTERN = /^[\p{L}\p{N}_][\p{L}\p{M}\p{N}_.@-]{0,63}$/u;
/** Characters that are valid in a header, except the quotes and separators that a copy-and-paste error leaves. */
const KEY_PATTERN = /^(?!.*["',;])[!-~]+$/;
const KEY_FORMAT_MESSAGE = 'a key must be printable ASCII, with no spaces, quotes, commas or semicolons.';

/** Each contains one key. The first that is set is used. */
const SINGLE_KEY_VARIABLES = ['REPRISE_API_KEY', 'VLLM_API_KEY'];

/** Keys that are passed to the library, or by `--api-key`. */
export interface KeyOptions {
  /** `--api-key`: the keys of the single tenant. */
  readonly apiKey?: readonly string[];
  readonly apiKeys?: readonly TenantKey[];
  readonly adminKey?: string;
}

/** The source of a server's keys, for the start-up summary. It contains no key. */
export interface KeySource {
  /** A variable's name, `--api-key` or the file's path. Undefined if authentication is off. */
  readonly name?: string;
  readonly isSingleKey: boolean;
  /** One note for each variable that is set and has no effect. */
  readonly notes: readonly string[];
}

/**
 * In order of precedence: the file at `path` or `options`, REPRISE_API_KEYS, a single key. No error quotes its input,
 * which may be a key.
 */
export function readKeys(
  path: string | undefined,
  env: NodeJS.ProcessEnv,
  options: KeyOptions = {},
): AuthenticationKeys {
  if (options.apiKey && (path !== undefined || options.apiKeys?.length))
    throw new SetupError('Set --api-key or --api-keys, not both.');
  const entries = options.apiKey ? undefined : readKeyEntries(path, env, options);
  const apiKeys = entries && validateKeys(entries);
  const adminKeyName = options.adminKey === undefined ? 'REPRISE_ADMIN_KEY' : 'adminKey';
  const adminKey = options.adminKey?.trim() || readVariable(env, 'REPRISE_ADMIN_KEY');
  if (adminKey && !KEY_PATTERN.test(adminKey)) throw new SetupError(`${adminKeyName}: ${KEY_FORMAT_MESSAGE}`);
  if (apiKeys?.some(({ key }) => key === adminKey)) throw new SetupError(`${adminKeyName} must not be a tenant's key.`);
  const variable = findSingleKeyVariable(env);
  const keys = options.apiKey?.map((key) => key.trim()) ?? (variable ? [readVariable(env, variable)!] : undefined);
  if (!apiKeys && keys) {
    if (keys.length === 0 || !keys.every((key) => /^[!-~]+$/.test(key))) {
      const sourceName = options.apiKey ? '--api-key' : variable;
      throw new SetupError(`${sourceName}: a key must be printable ASCII, with no spaces, and not empty.`);
    }
    // The tenant of a server without keys, so that what such a server stored stays reachable.
    return { apiKeys: keys.map((key) => ({ tenant: '', key })), adminKey: adminKey ?? keys[0] };
  }
  return { ...(apiKeys && { apiKeys }), ...(adminKey && { adminKey }) };
}

/** `keys` is what `readKeys` returned for the same `path` and `env`. */
export function getKeySource(
  path: string | undefined,
  env: NodeJS.ProcessEnv,
  keys: AuthenticationKeys,
  hasKeyFlag = false,
): KeySource {
  const listName = path ?? (readVariable(env, 'REPRISE_API_KEYS') && 'REPRISE_API_KEYS');
  const name = hasKeyFlag ? '--api-key' : (listName ?? findSingleKeyVariable(env));
  const isAccepted = (key: string) => key === keys.adminKey || keys.apiKeys?.some((entry) => entry.key === key);
  const notes = SINGLE_KEY_VARIABLES.flatMap((variable) => {
    const key = readVariable(env, variable);
    if (key) return isAccepted(key) ? [] : `The key in ${variable} is not accepted, because ${name} overrides it.`;
    return !name && variable in env ? `${variable} is empty, so authentication is off.` : [];
  });
  if (hasKeyFlag && listName) notes.push(`The keys in ${listName} are not accepted, because --api-key overrides it.`);
  return { name, isSingleKey: name !== listName, notes };
}

function findSingleKeyVariable(env: NodeJS.ProcessEnv): string | undefined {
  return SINGLE_KEY_VARIABLES.find((variable) => readVariable(env, variable));
}

/** The key that a command sends to a server that was started in the same environment. */
export function readClientKey(env: NodeJS.ProcessEnv): string | undefined {
  return ['REPRISE_API_KEY', 'REPRISE_ADMIN_KEY', 'VLLM_API_KEY'].map((name) => readVariable(env, name)).find(Boolean);
}

/** For `reprise bench`, whose `url` may be another vendor's server: a tenant's key, for loopback only. */
export function readLoopbackKey(url: string, env: NodeJS.ProcessEnv): string | undefined {
  const variable = findSingleKeyVariable(env);
  return variable && isLoopback(URL.parse(url)?.hostname ?? '') ? readVariable(env, variable) : undefined;
}

/** `location` is for error messages. */
interface KeyEntry extends TenantKey {
  readonly location: string;
}

function parseKeyList(text: string, sourceName: string): KeyEntry[] {
  const lines = text.split(/\r\n?|\n/);
  const keyEntries = lines.flatMap((line, lineIndex) => {
    const entries = line.replace(/(^|\s)#.*/, '').split(',');
    return entries.flatMap((entry, index) => {
      if (entry.trim() === '') return [];
      const location = [
        sourceName,
        lines.length > 1 && `line ${lineIndex + 1}`,
        entries.length > 1 && `entry ${index + 1}`,
      ]
        .filter(Boolean)
        .join(', ');
      const [, tenant = '', key] = /^\s*(.*?)\s*:\s*(.*?)\s*$/.exec(entry) ?? [];
      if (!key) throw new SetupError(`${location}: write each key as tenant:key.`);
      return { tenant, key, location };
    });
  });
  if (keyEntries.length === 0) throw new SetupError(`${sourceName} contains no keys. Write each as tenant:key.`);
  return keyEntries;
}

function readKeyEntries(
  path: string | undefined,
  env: NodeJS.ProcessEnv,
  { apiKeys }: KeyOptions,
): KeyEntry[] | undefined {
  if (path !== undefined) {
    if (existsSync(path)) return parseKeyList(readTextFile(path), path);
    throw new SetupError('--api-keys must be the path of a file. To pass the keys themselves, set REPRISE_API_KEYS.');
  }
  if (apiKeys?.length) {
    return apiKeys.map(({ tenant, key }, index) => ({
      tenant: String(tenant ?? '').trim(),
      key: String(key ?? '').trim(),
      location: `apiKeys[${index}]`,
    }));
  }
  const text = readVariable(env, 'REPRISE_API_KEYS');
  return text === undefined ? undefined : parseKeyList(text, 'REPRISE_API_KEYS');
}

/** Returns the distinct keys. */
function validateKeys(entries: readonly KeyEntry[]): TenantKey[] {
  const tenantsByKey = new Map<string, string>();
  for (const { tenant, key, location } of entries) {
    const createError = (message: string) => new SetupError(`${location}: ${message}`);
    if (!TENANT_PATTERN.test(tenant)) throw createError("a tenant's name must be up to 64 letters, digits and . _ @ -");
    if (!KEY_PATTERN.test(key)) throw createError(KEY_FORMAT_MESSAGE);
    if ((tenantsByKey.get(key) ?? tenant) !== tenant) throw createError('another tenant has the same key.');
    tenantsByKey.set(key, tenant);
  }
  return [...tenantsByKey].map(([key, tenant]) => ({ tenant, key }));
}
