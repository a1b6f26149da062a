import { homedir } from 'node:os';
import { isAbsolute, join } from 'node:path';

type Environment = Readonly<Record<string, string | undefined>>;

/** `$XDG_CACHE_HOME` if `isValid` accepts it, else `~/.cache`. The XDG specification ignores a relative path. */
export function getCacheHome(env: Environment, isValid: (path: string) => boolean = isAbsolute): string {
  const { XDG_CACHE_HOME = '', HOME } = env;
  return isValid(XDG_CACHE_HOME) ? XDG_CACHE_HOME : join(HOME || homedir(), '.cache');
}

export function getUserCacheDirectory(env: Environment): string {
  return join(getCacheHome(env), 'reprise');
}
