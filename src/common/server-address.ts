import { SetupError } from './errors.ts';

/** Parses a server URL, with or without `/v1`. `base` has neither `/v1` nor credentials. */
export function parseServerAddress(address: string): { host: string; base: string } {
  const url = URL.parse(address);
  if (!url || !/^https?:$/.test(url.protocol)) {
    throw new SetupError(`"${address}" is not a valid server URL. Expected one such as http://127.0.0.1:8000.`);
  }
  return { host: url.host, base: url.origin + url.pathname.replace(/(\/v1)?\/*$/, '') };
}
