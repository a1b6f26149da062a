import { homedir } from 'node:os';
import { join, resolve } from 'node:path';
import { unescape as decodePercent } from 'node:querystring';
import { getCacheHome } from '../../common/cache-directory.ts';
import { SetupError } from '../../common/errors.ts';

// The variables are interpreted as in huggingface_hub, so that the two share a cache and a login.
export type Environment = Readonly<Record<string, string | undefined>>;

/** A shell does not expand `~` in quotes, in `--flag=~/x` or in env files. */
export function expandHome(path: string): string {
  return path.replace(/^~(?=$|\/)/, homedir);
}

/** Expands `~`, `$NAME` and `${NAME}`. As in Python, a variable that is not set stays as written. */
function expandPath(path: string, env: Environment): string {
  return expandHome(path).replace(/\$(?:(\w+)|\{([^}]*)\})/g, (text, bare, braced) => env[bare ?? braced] ?? text);
}

function getHubHome(env: Environment): string {
  // The Python client accepts any non-empty XDG_CACHE_HOME, such as one that starts with `~`.
  return env.HF_HOME || join(getCacheHome(env, Boolean), 'huggingface');
}

export function getHubCacheDirectory(env: Environment): string {
  return resolve(expandPath(env.HF_HUB_CACHE || env.HUGGINGFACE_HUB_CACHE || join(getHubHome(env), 'hub'), env));
}

export function getTokenPath(env: Environment): string {
  return expandPath(env.HF_TOKEN_PATH || join(getHubHome(env), 'token'), env);
}

export function isTruthy(value = ''): boolean {
  return /^(1|true|yes|on)$/i.test(value);
}

export function isOffline(env: Environment): boolean {
  return isTruthy(env.HF_HUB_OFFLINE || env.TRANSFORMERS_OFFLINE);
}

/** The maximum delay of a Node.js timer. A longer one prints a warning on each request. */
const MAX_TIMEOUT_MS = 2 ** 31 - 1;

/** Undefined if `variable` is not set or is 0. */
export function readTimeoutMs(env: Environment, variable: string): number | undefined {
  const value = env[variable]?.trim() || '0';
  if (!/^\d+$/.test(value)) throw new SetupError(`${variable} must be an integer number of seconds, got "${value}".`);
  return Math.min(Number(value) * 1000, MAX_TIMEOUT_MS) || undefined;
}

export function getHubEndpoint(env: Environment): string {
  return validateUrl('HF_ENDPOINT', env.HF_ENDPOINT || 'https://huggingface.co').replace(/\/+$/, '');
}

export function getProxySettings(env: Environment) {
  const readVariable = (name: string) => env[name.toLowerCase()] || env[name] || '';
  // A SOCKS proxy in ALL_PROXY is not supported, and is ignored.
  const fallback = /^(?!.*:\/\/).|^https?:/i.test(readVariable('ALL_PROXY'))
    ? toProxyUrl('ALL_PROXY', readVariable('ALL_PROXY'))
    : '';
  const getProxyUrl = (name: string) => (readVariable(name) ? toProxyUrl(name, readVariable(name)) : fallback);
  return {
    httpProxy: getProxyUrl('HTTP_PROXY'),
    httpsProxy: getProxyUrl('HTTPS_PROXY'),
    noProxy: readVariable('NO_PROXY'),
  };
}

/** As in curl and pip, the scheme is optional, and a `%` that starts no escape stands for itself. */
export function toProxyUrl(variable: string, value: string): string {
  const url = new URL(validateUrl(variable, value.replace(/^(?!.*:\/\/)/, 'http://')));
  for (const part of ['username', 'password'] as const) url[part] = encodeURIComponent(decodePercent(url[part]));
  return url.href;
}

/** The error message omits `url`, because it may contain a password. */
function validateUrl(variable: string, url: string): string {
  if (/^https?:\/\//i.test(url) && URL.canParse(url)) return url;
  throw new SetupError(`${variable} must be an http:// or https:// URL.`);
}
