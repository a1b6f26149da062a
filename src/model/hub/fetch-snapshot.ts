import { SetupError } from '../../common/errors.ts';
import type { JsonObject } from '../../common/json/json-file.ts';
import { GENERATION_CONFIG_FILE } from '../generation-defaults.ts';
import { createMissingFileError } from '../missing-files.ts';
import { MODELOPT_CONFIG_FILE } from '../quantization/read-quantization.ts';
import { assertSupportedConfig, CONFIG_FILE, readModelConfig } from '../read-model-spec.ts';
import {
  createMissingWeightsError,
  type FileTensor,
  listShardFiles,
  openSafetensors,
  SHARD_INDEX_FILE,
  WEIGHTS_FILE,
} from '../weights/safetensors.ts';
import { CachedRepository, DEFAULT_REVISION } from './cached-repository.ts';
import type { RemoteFile } from './download-blob.ts';
import { type Environment, getHubCacheDirectory, isOffline } from './hub-environment.ts';

/** The byte counts cover all the files to download. `file` is the current one. */
export interface DownloadProgress {
  readonly file: string;
  readonly doneBytes: number;
  readonly totalBytes: number;
}

export interface SnapshotOptions {
  readonly env: Environment;
  /** If false, only the config and the tokenizer's files are downloaded, and any architecture is accepted. */
  readonly includeWeights: boolean;
  /** A branch, a tag or a commit. The caller has validated it, because it is used as a path. */
  readonly revision?: string;
  /** Applied before the config is checked, which precedes the download of the weights. */
  readonly configOverrides?: JsonObject;
  /** Additional required files. */
  readonly extraFiles?: readonly string[];
  readonly onProgress?: (progress: DownloadProgress) => void;
}

/** The retry timeout when the cache already has a usable snapshot. */
const CACHED_RETRY_TIMEOUT_MS = 5000;
const TOKENIZER_FILE = 'tokenizer.json';
const VOCABULARY_FILES = ['vocab.json', 'merges.txt'];
const OPTIONAL_FILES = [
  GENERATION_CONFIG_FILE,
  MODELOPT_CONFIG_FILE,
  'tokenizer_config.json',
  'special_tokens_map.json',
  'chat_template.jinja',
  'chat_template.json',
  'additional_chat_templates/tool_use.jinja',
];

/** Returns the snapshot directory of Hub model `id`. It contacts the Hub only if the cache may be missing a file. */
export async function fetchSnapshot(id: string, options: SnapshotOptions): Promise<string> {
  const directory = getHubCacheDirectory(options.env);
  const cache = new CachedRepository(directory, id);
  let cachedSnapshot: string | undefined;
  try {
    const commit = cache.getCommit(options.revision ?? DEFAULT_REVISION);
    if (commit && hasRequiredFiles(cache, commit, options)) {
      cachedSnapshot = cache.getSnapshotDirectory(commit);
      const unknownFiles = OPTIONAL_FILES.filter(
        (file) => !cache.hasFile(commit, file) && !cache.isAbsent(commit, file),
      );
      if (!unknownFiles.some((file) => mayNeedFile(file, cachedSnapshot!, options))) return cachedSnapshot;
    }
    if (isOffline(options.env)) {
      const name = options.revision ? `Revision ${options.revision} of ${id}` : id;
      throw new SetupError(`${name} is not fully cached in ${directory}, and HF_HUB_OFFLINE is set.`);
    }
    return await downloadSnapshot(id, cache, options, cachedSnapshot ? CACHED_RETRY_TIMEOUT_MS : undefined);
  } catch (error) {
    const { syscall, message } = error as NodeJS.ErrnoException;
    if (!(error instanceof SetupError) && !syscall) throw error;
    // A snapshot from another tool has no .no_exist markers, but may still be complete.
    if (cachedSnapshot) return cachedSnapshot;
    throw syscall
      ? new SetupError(`Cannot store ${id} (${message}). Free disk space, or set HF_HOME to another directory.`)
      : error;
  }
}

/** ModelOpt's config describes only FP8, FP4 and int8 tensors. */
function mayNeedFile(file: string, snapshot: string, { includeWeights }: SnapshotOptions): boolean {
  if (file !== MODELOPT_CONFIG_FILE) return true;
  const isPacked = (tensor: FileTensor) => 'type' in tensor && ['f8_e4m3', 'u8', 'i8'].includes(tensor.type);
  return includeWeights && openSafetensors(snapshot).values().some(isPacked);
}

function hasRequiredFiles(
  cache: CachedRepository,
  commit: string,
  { includeWeights, extraFiles = [] }: SnapshotOptions,
): boolean {
  const hasFile = (file: string) => cache.hasFile(commit, file);
  const hasWeights = () =>
    hasFile(WEIGHTS_FILE) ||
    (hasFile(SHARD_INDEX_FILE) && listShardFiles(cache.getSnapshotDirectory(commit)).every(hasFile));
  const tokenizerFiles = cache.isAbsent(commit, TOKENIZER_FILE) ? VOCABULARY_FILES : [TOKENIZER_FILE];
  return [CONFIG_FILE, ...tokenizerFiles, ...extraFiles].every(hasFile) && (!includeWeights || hasWeights());
}

/** A slow tokenizer saves its vocabulary and merges instead of tokenizer.json. */
function listTokenizerFiles(files: ReadonlyMap<string, RemoteFile>): string[] {
  if (files.has(TOKENIZER_FILE) || !VOCABULARY_FILES.every((path) => files.has(path))) return [TOKENIZER_FILE];
  return [...VOCABULARY_FILES, 'added_tokens.json'].filter((path) => files.has(path));
}

async function downloadSnapshot(
  id: string,
  cache: CachedRepository,
  options: SnapshotOptions,
  retryTimeoutMs?: number,
): Promise<string> {
  // Imported lazily: the model is usually cached, and then no HTTP client is needed.
  const { HubRepository } = await import('./hub-repository.ts');
  const hub = new HubRepository(id, options.env);
  const { revision = DEFAULT_REVISION } = options;
  try {
    const { commit, files } = await hub.listRevisionFiles(revision, retryTimeoutMs);
    const snapshot = cache.getSnapshotDirectory(commit);
    const getRemoteFile = (path: string): RemoteFile => {
      const file = files.get(path);
      if (!file) throw createMissingFileError(id, path, files.keys());
      return file;
    };
    const requiredPaths = [
      CONFIG_FILE,
      ...listTokenizerFiles(files),
      ...(options.extraFiles ?? []),
      ...OPTIONAL_FILES.filter((path) => files.has(path)),
    ];
    await cache.addFile(commit, getRemoteFile(CONFIG_FILE));
    if (options.includeWeights) {
      if (files.has(MODELOPT_CONFIG_FILE)) await cache.addFile(commit, getRemoteFile(MODELOPT_CONFIG_FILE));
      assertSupportedConfig(readModelConfig(snapshot, options.configOverrides, id), snapshot);
      if (files.has(WEIGHTS_FILE)) requiredPaths.push(WEIGHTS_FILE);
      else if (files.has(SHARD_INDEX_FILE)) {
        await cache.addFile(commit, getRemoteFile(SHARD_INDEX_FILE));
        requiredPaths.push(...listShardFiles(snapshot));
      } else throw createMissingWeightsError(id, files.keys());
    }
    await downloadFiles(
      cache,
      commit,
      requiredPaths.filter((path) => !cache.hasFile(commit, path)).map(getRemoteFile),
      options,
    );
    for (const path of [TOKENIZER_FILE, ...OPTIONAL_FILES]) if (!files.has(path)) cache.markAbsent(commit, path);
    // Written last, so that an interrupted download never replaces a working snapshot.
    cache.setCommit(revision, commit);
    return snapshot;
  } finally {
    await hub.close();
  }
}

async function downloadFiles(
  cache: CachedRepository,
  commit: string,
  files: RemoteFile[],
  { onProgress }: SnapshotOptions,
) {
  const totalBytes = files.reduce((sum, file) => sum + file.byteCount, 0);
  let completedBytes = 0;
  for (const file of files) {
    await cache.addFile(commit, file, (bytes) =>
      onProgress?.({ file: file.path, doneBytes: completedBytes + bytes, totalBytes }),
    );
    completedBytes += file.byteCount;
  }
}
