import { hash } from 'node:crypto';
import { readdirSync, readFileSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { dirname, extname, join } from 'node:path';
import type { App } from '../http/app-state.ts';
import { describeTextResponse } from '../protocol/response-schema.ts';

const MEDIA_TYPES: Readonly<Record<string, string>> = {
  '.html': 'text/html',
  '.css': 'text/css',
  '.js': 'text/javascript',
  '.svg': 'image/svg+xml',
};

/** `src` in a checkout, `dist` in a package. */
const MODULE_ROOT = join(import.meta.dirname, '../..');
const DASHBOARD_DIRECTORY = 'server/dashboard';
const INDEX_PATH = join(MODULE_ROOT, DASHBOARD_DIRECTORY, 'index.html');
/** The modules outside the dashboard's directory that it imports. */
const SHARED_MODULES = ['format', 'quantile'].map((name) => `common/${name}${extname(import.meta.filename)}`);

function createHeaders() {
  // An import map must be inline, and the browser hashes it with normalized line endings.
  const importMap = readFileSync(INDEX_PATH, 'utf8').match(/<script type="importmap">(.*?)<\/script>/s)![1]!;
  const directives = [
    "default-src 'none'",
    `script-src 'self' 'sha256-${hash('sha256', importMap.replaceAll('\r\n', '\n'), 'base64')}'`,
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    // Requiring Trusted Types with no policy makes the browser reject every assignment of a string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
  ];
  return {
    'content-security-policy': directives.join('; '),
    'x-content-type-options': 'nosniff',
    'referrer-policy': 'no-referrer',
    'cache-control': 'no-cache',
  };
}

async function readAsset(path: string): Promise<string> {
  const text = await readFile(path, 'utf8');
  // Imported late, because only a checkout has TypeScript to serve.
  return extname(path) === '.ts' ? (await import('../../common/transpile.js')).transpile(text) : text;
}

/** The dashboard's static files. They contain no data, so they need no API key. */
export function addDashboardAssetRoutes(app: App): void {
  const { resolve } = createRequire(import.meta.url);
  const dashboardFiles = readdirSync(join(MODULE_ROOT, DASHBOARD_DIRECTORY))
    .filter((name) => /(?<!\.d)\.(ts|js|css|svg)$/.test(name))
    .map((name) => `${DASHBOARD_DIRECTORY}/${name}`);
  const pathsByUrl = new Map([['/', INDEX_PATH]]);
  for (const name of [...dashboardFiles, ...SHARED_MODULES]) {
    pathsByUrl.set(`/assets/${name.replace(/\.ts$/, '.js')}`, join(MODULE_ROOT, name));
  }
  for (const name of ['uPlot.iife.min.js', 'uPlot.min.css'])
    pathsByUrl.set(`/assets/${name}`, resolve(`uplot/dist/${name}`));
  for (const name of ['stream.js', 'parse.js', 'errors.js'])
    pathsByUrl.set(`/assets/eventsource-parser/${name}`, join(dirname(resolve('eventsource-parser')), name));
  const headers = createHeaders();
  for (const [url, path] of pathsByUrl) {
    const mediaType = MEDIA_TYPES[extname(url) || '.html']!;
    const schema = { hide: true, response: { 200: describeTextResponse(mediaType, 'A static file') } };
    app.get(url, { config: { audience: 'anyone' }, schema }, (_request, reply) => {
      reply.headers(headers).type(`${mediaType}; charset=utf-8`);
      return readAsset(path);
    });
  }
}
