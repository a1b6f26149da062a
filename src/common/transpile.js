// JavaScript, because it also builds a package that was installed from a git URL: Node.js does not strip types there.
import { transformSync } from 'amaro';

const RELATIVE_TYPESCRIPT_PATH = /(?<='\.\.?\/[\w./-]+)\.ts(?=')/g;

/**
 * Strips the types of a module and points its relative paths at `.js` files. Line and column numbers are preserved.
 * @param {string} source
 * @returns {string}
 */
export function transpile(source) {
  return transformSync(source, { mode: 'strip-only' }).code.replace(RELATIVE_TYPESCRIPT_PATH, '.js');
}
