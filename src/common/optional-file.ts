import { readFileSync } from 'node:fs';
import { join } from 'node:path';

/** Reads the UTF-8 file at the joined `pathParts`. A file that is absent or unreadable counts as empty. */
export function readTextOrEmpty(...pathParts: string[]): string {
  try {
    return readFileSync(join(...pathParts), 'utf8');
  } catch {
    return '';
  }
}
