import { existsSync, readdirSync, statSync } from 'node:fs';
import { basename, resolve } from 'node:path';
import { SetupError } from '../common/errors.ts';
import { readJsonFile } from '../common/json/json-file.ts';
import { resolvePackagePath } from '../common/package-path.ts';
import { ConfigReader } from './config-reader.ts';
import { DEFAULT_REVISION } from './hub/cached-repository.ts';
import { fetchSnapshot, type SnapshotOptions } from './hub/fetch-snapshot.ts';
import { expandHome } from './hub/hub-environment.ts';
import { createMissingFileError } from './missing-files.ts';
import { CONFIG_FILE } from './read-model-spec.ts';

export type { DownloadProgress } from './hub/fetch-snapshot.ts';

export const DEFAULT_MODEL = 'HuggingFaceTB/SmolLM2-135M-Instruct';

export interface LocatedModel {
  /** The Hub id, or the directory's base name. */
  readonly name: string;
  readonly directory: string;
  /** The commit of a `revision` other than `main`. */
  readonly commit?: string;
}

const HUB_ID_PATTERN = /^\w[\w.-]*\/\w[\w.-]*$/;

/**
 * Resolves `nameOrPath` as a directory, a directory in models/, a catalog name or a Hub id, in that order. It downloads
 * a Hub model that is not cached.
 */
export async function locateModel(
  nameOrPath: string,
  { env = process.env, includeWeights = true, ...options }: Partial<SnapshotOptions> = {},
): Promise<LocatedModel> {
  if (!nameOrPath.trim()) throw new SetupError('The model name is empty.');
  // `npm start` changes to the package root, and INIT_CWD is the user's working directory.
  const searchDirectories = ['.', env.INIT_CWD ?? '.', resolvePackagePath('models')];
  const paths = searchDirectories
    .map((searchDirectory) => resolve(searchDirectory, expandHome(nameOrPath)))
    .filter((path) => existsSync(path));
  const directory = paths.find((path) => existsSync(resolve(path, CONFIG_FILE)));
  const isDefaultRevision = (options.revision ?? DEFAULT_REVISION) === DEFAULT_REVISION;
  if (directory && !isDefaultRevision)
    throw new SetupError(`--revision ${options.revision} needs a Hub model, and ${directory} is a directory.`);
  if (directory) return { name: basename(directory), directory };

  const catalogPath = resolvePackagePath('models/catalogue.json');
  const catalog = readJsonFile(catalogPath);
  const catalogName = Object.keys(catalog).find((name) => name.toLowerCase() === nameOrPath.toLowerCase());
  const [path] = paths;
  if (path && !catalogName) {
    if (statSync(path).isDirectory()) throw createMissingFileError(path, CONFIG_FILE, readdirSync(path));
    throw new SetupError(`${path} is a file. Pass the directory that contains ${CONFIG_FILE} and safetensors weights.`);
  }
  const id = catalogName ? new ConfigReader(catalog, catalogPath).getString(catalogName) : nameOrPath;
  if (!HUB_ID_PATTERN.test(id)) {
    const names = Object.keys(catalog).join(', ');
    throw new SetupError(`${JSON.stringify(id)} is not a directory, a Hub id (owner/name) or one of: ${names}.`);
  }
  const snapshot = await fetchSnapshot(id, { ...options, env, includeWeights });
  return { name: id, directory: snapshot, ...(!isDefaultRevision && { commit: basename(snapshot) }) };
}
