import { createHash } from 'node:crypto';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { startHttpServer } from './http-server.ts';
import { createTempDirectory } from './tiny-models.ts';

export const MOCK_ID = 'owner/tiny';
export const MOCK_COMMIT = 'c0ffee'.padEnd(40, '0');

const computeDigest = (algorithm, ...parts) =>
  parts.reduce((hash, part) => hash.update(part), createHash(algorithm)).digest('hex');

/**
 * Serves `directory` as the model MOCK_ID. As on the Hub, weights redirect to a second origin.
 * Every commit in `commitsByRef` has the current `files`.
 * A test may set `intercept(request, response)`, and return true from it to handle a request itself.
 */
export async function startMockHub(directory) {
  const files = new Map(readdirSync(directory).map((file) => [file, readFileSync(join(directory, file))]));
  const hub = { files, requests: [], intercept: () => false, entriesPerPage: Infinity };
  hub.commitsByRef = new Map([['main', MOCK_COMMIT]]);
  const withRequestLog = (handler) => (request, response) => {
    const { pathname } = new URL(request.url, hub.url);
    hub.requests.push({ path: pathname, ...request.headers });
    if (!hub.intercept(request, response)) handler(pathname, request, response);
  };
  const sendFile = (file, request, response) => {
    const offset = Number(request.headers.range?.match(/\d+/)[0] ?? 0);
    response.writeHead(request.headers.range ? 206 : 200).end(files.get(file).subarray(offset));
  };
  const sendListing = (path, request, response) => {
    const start = Number(new URL(request.url, hub.url).searchParams.get('cursor'));
    const end = start + hub.entriesPerPage;
    if (end < files.size) response.setHeader('link', `<${hub.url}${path}?cursor=${end}>; rel="next"`);
    response.end(JSON.stringify([...files].slice(start, end).map(toTreeEntry)));
  };
  const storage = await startHttpServer(
    withRequestLog((path, ...exchange) => sendFile(path.split('/').at(-1), ...exchange)),
  );
  const hubServer = await startHttpServer(
    withRequestLog((path, request, response) => {
      const commits = [...hub.commitsByRef.values()];
      const [, file] = path.split(new RegExp(`/${MOCK_ID}/resolve/(?:${commits.join('|')})/`));
      const [, revision] = path.split(`/api/models/${MOCK_ID}/revision/`).map(decodeURIComponent);
      const sha = commits.includes(revision) ? revision : hub.commitsByRef.get(revision);
      if (sha) response.end(JSON.stringify({ sha }));
      else if (revision) response.writeHead(404, { 'x-error-code': 'RevisionNotFound' }).end();
      else if (commits.some((commit) => path === `/api/models/${MOCK_ID}/tree/${commit}`))
        sendListing(path, request, response);
      else if (!files.has(file)) response.writeHead(401).end('Invalid username or password.');
      else if (isLfsFile(file)) response.writeHead(302, { location: `${storage.url}/storage/${file}` }).end();
      else sendFile(file, request, response);
    }),
  );
  return Object.assign(hub, hubServer, { env: { HF_ENDPOINT: hubServer.url, HF_HOME: createTempDirectory() } });
}

const isLfsFile = (file) => file.endsWith('.safetensors');

function toTreeEntry([path, bytes]) {
  const lfs = isLfsFile(path) ? { oid: computeDigest('sha256', bytes), size: bytes.length } : undefined;
  return { type: 'file', path, size: bytes.length, oid: computeDigest('sha1', `blob ${bytes.length}\0`, bytes), lfs };
}
