import { unescape as decodePercent } from 'node:querystring';
import { EnvHttpProxyAgent, fetch, type Response } from 'undici';
import { SetupError } from '../../../common/errors.ts';
import type { RemoteFile } from '../../../model/hub/download-blob.ts';
import { type Environment, getProxySettings, isOffline, toProxyUrl } from '../../../model/hub/hub-environment.ts';
import { createStatusError, TransientError } from '../../../model/hub/retry.ts';
import type { Wheel } from '../cuda/cuda-wheels.ts';
import { readPipSettings } from './pip-settings.ts';

const IDLE_TIMEOUT_MS = 120_000;
/** A mirror may be slow to start a large file, but not to list a project. */
const PAGE_TIMEOUT_MS = 15_000;
const NETWORK_HINT = 'Check the network, PIP_INDEX_URL and HTTPS_PROXY.';

/** A client of pip's index. Every failure is a SetupError, and no message holds the index's credentials. */
export class PackageIndex {
  private readonly baseUrl: string;
  private readonly origin: string;
  private readonly authorization?: string;
  private readonly dispatcher: EnvHttpProxyAgent;

  /** Throws if `env` forbids downloads. */
  constructor(env: Environment) {
    const { indexUrl, proxy, noIndex } = readPipSettings(env);
    if (isOffline(env)) throw new SetupError('HF_HUB_OFFLINE is set. Unset it to allow the download.');
    if (noIndex) throw new SetupError("PIP_NO_INDEX or pip's no-index is set. Unset it to allow the download.");
    if (!/^https?:\/\//i.test(indexUrl) || !URL.canParse(indexUrl)) {
      throw new SetupError("pip's index URL must start with http:// or https://. Set PIP_INDEX_URL.");
    }
    const { origin, pathname, username, password } = new URL(indexUrl);
    this.origin = origin;
    this.baseUrl = origin + pathname.replace(/\/+$/, '');
    const credentials = Buffer.from(decodePercent(`${username}:${password}`)).toString('base64');
    this.authorization = username ? `Basic ${credentials}` : undefined;
    const proxyUrl = proxy && toProxyUrl("PIP_PROXY or pip's proxy", proxy);
    this.dispatcher = new EnvHttpProxyAgent({
      ...getProxySettings(proxyUrl ? { ...env, http_proxy: proxyUrl, https_proxy: proxyUrl } : env),
      headersTimeout: IDLE_TIMEOUT_MS,
      bodyTimeout: IDLE_TIMEOUT_MS,
    });
  }

  /** The bytes of `wheel` from `offset` on, or from 0 if the server ignores ranges. */
  async openWheel(wheel: Wheel, offset: number): ReturnType<RemoteFile['open']> {
    const url = await this.findWheelUrl(wheel);
    const response = await this.sendRequest(url, offset > 0 ? { range: `bytes=${offset}-` } : {});
    return { offset: response.status === 206 ? offset : 0, chunks: readChunks(response, wheel) };
  }

  close(): Promise<void> {
    return this.dispatcher.destroy();
  }

  private async findWheelUrl(wheel: Wheel): Promise<URL> {
    const pageUrl = new URL(`${this.baseUrl}/${wheel.project}/`);
    const page = await this.sendRequest(pageUrl, { accept: 'text/html' }, PAGE_TIMEOUT_MS);
    const html = Buffer.concat(await Array.fromAsync(readChunks(page, wheel))).toString();
    const url = html
      .matchAll(/href=["']([^"'#]+)/g)
      .map(([, link]) => URL.parse(link!.replaceAll('&amp;', '&'), page.url))
      .find((candidate) => candidate?.pathname.endsWith(`/${wheel.fileName}`));
    if (!url) {
      throw new SetupError(`${this.baseUrl} does not list ${wheel.fileName}. Set PIP_INDEX_URL to an index that does.`);
    }
    // fetch rejects a URL with credentials, in a message that quotes them.
    return Object.assign(url, { username: '', password: '' });
  }

  private async sendRequest(url: URL, headers: Record<string, string>, headersTimeout?: number): Promise<Response> {
    const { authorization } = this;
    const dispatcher = this.dispatcher.compose(
      (dispatch) => (options, handler) => dispatch({ ...options, headersTimeout }, handler),
    );
    const authHeaders = authorization && url.origin === this.origin ? { authorization } : undefined;
    const response = await fetch(url, { dispatcher, headers: { ...headers, ...authHeaders } }).catch((error: Error) => {
      const { code, message } = (error.cause ?? error) as NodeJS.ErrnoException;
      // Retrying a timeout would delay every start on a host whose firewall drops packets.
      const ErrorClass = /TIME_?D?OUT/.test(`${code}`) ? SetupError : TransientError;
      throw new ErrorClass(`Cannot reach ${url.origin} (${code || message}). ${NETWORK_HINT}`, { cause: error });
    });
    if (response.ok) return response;
    await response.body?.cancel();
    throw createStatusError(response, `${url.origin} returned HTTP ${response.status}. ${NETWORK_HINT}`);
  }
}

async function* readChunks(response: Response, { project }: Wheel): AsyncGenerator<Uint8Array> {
  try {
    yield* response.body ?? [];
  } catch (cause) {
    throw new TransientError(`The download of ${project} was interrupted. Run again to resume it.`, { cause });
  }
}
