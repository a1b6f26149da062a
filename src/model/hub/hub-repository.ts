import { listFiles, modelInfo } from '@huggingface/hub';
import { EnvHttpProxyAgent, fetch, Response } from 'undici';
import { SetupError } from '../../common/errors.ts';
import type { RemoteFile } from './download-blob.ts';
import { type Environment, getHubEndpoint, getProxySettings, readTimeoutMs } from './hub-environment.ts';
import { type HubToken, resolveHubToken } from './hub-token.ts';
import { createStatusError, runWithRetries, TransientError } from './retry.ts';

const DEFAULT_IDLE_TIMEOUT_MS = 120_000;
const AUTH_STATUSES = [401, 403];
const HASH_PATTERN = /^([0-9a-f]{40}|[0-9a-f]{64})$/;

/** A model repository on the Hub. Every failure is thrown as a `SetupError` that includes a remedy. */
export class HubRepository {
  private readonly id: string;
  private readonly endpoint: string;
  private readonly origin: string;
  private readonly token: HubToken;
  private readonly listTimeoutMs: number;
  private readonly downloadTimeoutMs: number;
  private readonly dispatcher: EnvHttpProxyAgent;

  constructor(id: string, env: Environment) {
    this.id = id;
    this.endpoint = getHubEndpoint(env);
    const { origin, username, password } = new URL(this.endpoint);
    if (username || password)
      throw new SetupError('HF_ENDPOINT must not contain a user name or password. Use HF_TOKEN.');
    this.origin = origin;
    this.token = resolveHubToken(env);
    this.listTimeoutMs = readTimeoutMs(env, 'HF_HUB_ETAG_TIMEOUT') ?? DEFAULT_IDLE_TIMEOUT_MS;
    this.downloadTimeoutMs = readTimeoutMs(env, 'HF_HUB_DOWNLOAD_TIMEOUT') ?? DEFAULT_IDLE_TIMEOUT_MS;
    this.dispatcher = new EnvHttpProxyAgent(getProxySettings(env));
  }

  /** The commit that `revision` names, and its files by path. `retryTimeoutMs` bounds each request's retries. */
  async listRevisionFiles(
    revision: string,
    retryTimeoutMs?: number,
  ): Promise<{ commit: string; files: Map<string, RemoteFile> }> {
    const fetchWithRetries = (url: unknown) =>
      runWithRetries(() => this.fetchBuffered(String(url)), { timeoutMs: retryTimeoutMs });
    const client = { hubUrl: this.endpoint, fetch: fetchWithRetries as never };
    try {
      const { sha } = await modelInfo({ ...client, name: this.id, revision, additionalFields: ['sha'] });
      const commit = this.validateHash(sha);
      const files = new Map<string, RemoteFile>();
      const repo = { type: 'model', name: this.id } as const;
      for await (const { type, path, size, oid, lfs } of listFiles({
        ...client,
        repo,
        revision: commit,
        recursive: true,
      })) {
        if (type !== 'file') continue;
        files.set(path, {
          path,
          byteCount: size,
          // Validated lazily: a gated model hides its weights' hashes, and must be reported as gated.
          getHash: () => this.validateHash(lfs?.oid ?? oid),
          open: (offset) => this.open(`${commit}/${path.split('/').map(encodeURIComponent).join('/')}`, offset),
        });
      }
      return { commit, files };
    } catch (error) {
      throw error instanceof SetupError ? error : this.createInvalidResponseError(error);
    }
  }

  close(): Promise<void> {
    return this.dispatcher.destroy();
  }

  private async open(commitAndPath: string, offset: number): ReturnType<RemoteFile['open']> {
    const url = `${this.endpoint}/${this.id}/resolve/${commitAndPath}`;
    const response = await this.fetchWithAuthentication(
      url,
      this.downloadTimeoutMs,
      offset > 0 ? { range: `bytes=${offset}-` } : {},
    );
    return { offset: response.status === 206 ? offset : 0, chunks: this.readChunks(response) };
  }

  private async *readChunks(response: Response): AsyncGenerator<Uint8Array> {
    try {
      yield* response.body ?? [];
    } catch (cause) {
      throw new TransientError(`The download of ${this.id} was interrupted. Run again to resume it.`, { cause });
    }
  }

  /** Reads the body too, so that a truncated one is retried. */
  private async fetchBuffered(url: string): Promise<Response> {
    const response = await this.fetchWithAuthentication(url, this.listTimeoutMs);
    const body = Buffer.concat(await Array.fromAsync(this.readChunks(response)));
    return new Response(body, { headers: response.headers });
  }

  private async fetchWithAuthentication(
    url: string,
    timeoutMs: number,
    headers: Record<string, string> = {},
  ): Promise<Response> {
    // fetch itself drops the token when it is redirected to another origin.
    const token = new URL(url).origin === this.origin && this.token.value;
    let response = await this.sendRequest(
      url,
      timeoutMs,
      token ? { ...headers, authorization: `Bearer ${token}` } : headers,
    );
    const isTokenRejected = Boolean(token) && response.status === 401;
    // The Hub rejects an expired or revoked token even for a public model.
    if (token && AUTH_STATUSES.includes(response.status)) response = await this.sendRequest(url, timeoutMs, headers);
    if (response.ok) return response;
    throw this.createError(response, isTokenRejected);
  }

  /** Discards the body of an unsuccessful response. */
  private async sendRequest(url: string, timeoutMs: number, headers: Record<string, string>): Promise<Response> {
    const dispatcher = this.dispatcher.compose(
      (dispatch) => (options, handler) =>
        dispatch({ ...options, headersTimeout: timeoutMs, bodyTimeout: timeoutMs }, handler),
    );
    const response = await fetch(url, { dispatcher, headers }).catch((error: Error) => {
      const { code, message } = (error.cause ?? error) as NodeJS.ErrnoException;
      throw new TransientError(
        `Cannot reach ${this.origin} to download ${this.id} (${code || message}). ` +
          'Check the network, HTTPS_PROXY and HF_ENDPOINT, or pass a local directory.',
        { cause: error },
      );
    });
    if (!response.ok) await response.body?.cancel().catch(() => {});
    return response;
  }

  private createError(response: Response, isTokenRejected: boolean): SetupError {
    const { id, origin } = this;
    const { status, headers } = response;
    const { source, remedy } = this.token;
    if (headers.get('x-error-code') === 'GatedRepo') {
      const clause = source ? `with the account of the token from ${source}` : `and ${remedy}`;
      const suffix = isTokenRejected ? ` That token was rejected, and may have expired: ${remedy}.` : '';
      return new SetupError(`${id} is gated. Accept its terms at ${this.endpoint}/${id} ${clause}.${suffix}`);
    }
    if (headers.get('x-error-code') === 'RevisionNotFound') {
      const revision = decodeURIComponent(new URL(response.url).pathname.split('/').at(-1)!);
      return new SetupError(`${id} has no branch, tag or commit ${JSON.stringify(revision)}. Check --revision.`);
    }
    // The Hub returns 401 for a model that does not exist, so as not to reveal private ones.
    if ([...AUTH_STATUSES, 404].includes(status)) {
      const advice = source
        ? `and that the token from ${source} is valid and may read it`
        : `or ${remedy} if it is private`;
      return new SetupError(
        `${id} is not a directory, and ${origin} has no such model (HTTP ${status}). Check the name, ${advice}.`,
      );
    }
    return createStatusError(response, `${origin} returned HTTP ${status} for ${id}.`);
  }

  /** Hashes are used as file names. */
  private validateHash(hash: string | undefined): string {
    if (!hash || !HASH_PATTERN.test(hash)) throw this.createInvalidResponseError();
    return hash;
  }

  private createInvalidResponseError(cause?: unknown): SetupError {
    return new SetupError(`${this.origin} returned an invalid Hub API response for ${this.id}. Check HF_ENDPOINT.`, {
      cause,
    });
  }
}
