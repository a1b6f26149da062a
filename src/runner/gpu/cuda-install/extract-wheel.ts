import { createWriteStream } from 'node:fs';
import { mkdir, rename, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import yauzl from 'yauzl';
import type { Wheel } from '../cuda/cuda-wheels.ts';

/** Writes the entries of `wheel.files` from the archive at `wheelPath` into `outputDirectory`. */
async function extractWheelFiles(wheel: Pick<Wheel, 'files'>, wheelPath: string, outputDirectory: string) {
  await mkdir(outputDirectory, { recursive: true });
  const archive = await yauzl.openPromise(wheelPath);
  for await (const entry of archive.eachEntry()) {
    const file = wheel.files.find((candidate) => candidate.entry === entry.fileName);
    if (!file) continue;
    const input = await archive.openReadStreamPromise(entry);
    await pipeline(input, createWriteStream(join(outputDirectory, file.name), { flush: true }));
  }
}

/**
 * Installs a verified archive into `directory`, through `stagingDirectory` on the same file system. Files are renamed,
 * so a running server keeps its mappings, and the stamp comes last, so an interrupted install counts as missing.
 */
export async function extractWheel(wheel: Wheel, wheelPath: string, directory: string, stagingDirectory: string) {
  try {
    await extractWheelFiles(wheel, wheelPath, stagingDirectory);
    await writeFile(join(stagingDirectory, wheel.stampName), wheel.sha256);
    await rm(join(directory, wheel.stampName), { force: true });
    for (const name of [...wheel.files.map((file) => file.name), wheel.stampName]) {
      await rename(join(stagingDirectory, name), join(directory, name));
    }
  } finally {
    await rm(stagingDirectory, { recursive: true, force: true });
  }
}
