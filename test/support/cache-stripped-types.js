// Preloaded when coverage is collected. Vitest then disables Node.js's compile cache, and each worker thread and child
// process would strip the types of its modules again. Stripping preserves offsets, so coverage is not affected.
import { hash, randomUUID } from 'node:crypto';
import { existsSync, mkdirSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { createRequire, registerHooks } from 'node:module';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

const SOURCE_URL = new URL('../../src/', import.meta.url).href;
const CACHE_DIRECTORY = join(import.meta.dirname, '../../build/compile-cache/stripped');

function readStrippedSource(path) {
  const source = readFileSync(path, 'utf8');
  const cachePath = join(CACHE_DIRECTORY, hash('sha1', source));
  if (existsSync(cachePath)) return readFileSync(cachePath, 'utf8');
  const { code } = createRequire(import.meta.url)('amaro').transformSync(source, { mode: 'strip-only' });
  const partialPath = `${cachePath}.${randomUUID()}`;
  mkdirSync(CACHE_DIRECTORY, { recursive: true });
  writeFileSync(partialPath, code);
  renameSync(partialPath, cachePath);
  return code;
}

registerHooks({
  load(url, context, nextLoad) {
    if (!url.startsWith(SOURCE_URL) || !url.endsWith('.ts')) return nextLoad(url, context);
    return { format: 'module', source: readStrippedSource(fileURLToPath(url)), shortCircuit: true };
  },
});
