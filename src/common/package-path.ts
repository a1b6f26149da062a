import { readFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';

/** Resolves `relativePath` against the package root, whether the caller runs from src/ or dist/. */
export function resolvePackagePath(relativePath: string): string {
  return fileURLToPath(new URL(`../../${relativePath}`, import.meta.url));
}

export function readPackageJson(): { readonly description: string; readonly version: string } {
  return JSON.parse(readFileSync(resolvePackagePath('package.json'), 'utf8'));
}
