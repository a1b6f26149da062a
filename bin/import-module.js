import { existsSync } from 'node:fs';
import { join, sep } from 'node:path';
import { pathToFileURL } from 'node:url';
import { checkNodeVersion, PACKAGE_ROOT } from './bootstrap.js';

const IS_INSTALLED = PACKAGE_ROOT.split(sep).includes('node_modules');

/**
 * Imports a module from src/ in a checkout, and from dist/ in an installed package.
 * @param {string} name The module's path under src/, without an extension.
 */
export async function importModule(name) {
  checkNodeVersion();
  const distDirectory = join(PACKAGE_ROOT, 'dist');
  // Only `npm pack` builds dist/, so a package from a git URL has none.
  if (IS_INSTALLED && !existsSync(distDirectory)) (await import('./build-dist.js')).buildDist(distDirectory);
  const path = IS_INSTALLED ? join(distDirectory, `${name}.js`) : join(PACKAGE_ROOT, 'src', `${name}.ts`);
  return import(pathToFileURL(path).href);
}

/** Compiles the native addon if it is missing or stale, unless REPRISE_ADDON names another build. */
export async function ensureAddon() {
  if (!process.env.REPRISE_ADDON) await (await importModule('native/build-addon')).buildAddon();
}
