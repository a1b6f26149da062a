import { mkdir, writeFile } from 'node:fs/promises';
import { dirname } from 'node:path';
import { SetupError } from '../../common/errors.ts';

/** Call it before a long run, so that an invalid output path fails early. */
export async function createParentDirectories(paths: readonly (string | undefined)[]): Promise<void> {
  for (const path of paths)
    if (path) await mkdir(dirname(path), { recursive: true }).catch(createWriteErrorHandler(path));
}

export async function writeReportFile(path: string, text: string): Promise<void> {
  await writeFile(path, `${text}\n`).catch(createWriteErrorHandler(path));
  console.error(`Wrote ${path}`);
}

const createWriteErrorHandler = (path: string) => (error: Error) => {
  throw new SetupError(`Cannot write ${path}: ${error.message}`);
};
