import { randomUUID } from 'node:crypto';
import { existsSync, mkdirSync, readFileSync, renameSync, symlinkSync, writeFileSync } from 'node:fs';
import { dirname, join, relative } from 'node:path';
import { isJsonObject, readJsonFile } from '../../common/json/json-file.ts';
import { downloadBlob, type RemoteFile } from './download-blob.ts';

export const DEFAULT_REVISION = 'main';
const COMMIT_PATTERN = /^[0-9a-f]{40}$/i;

/** One model in Hugging Face's cache layout: a file in refs/ names a commit, whose snapshot links to blobs named by hash. */
export class CachedRepository {
  private readonly rootDirectory: string;
  private readonly lockDirectory: string;

  constructor(cacheDirectory: string, id: string) {
    const directoryName = `models--${id.replace('/', '--')}`;
    this.rootDirectory = join(cacheDirectory, directoryName);
    this.lockDirectory = join(cacheDirectory, '.locks', directoryName);
  }

  /** `revision` is a branch, a tag or a commit. */
  getCommit(revision: string): string | undefined {
    if (COMMIT_PATTERN.test(revision)) return revision.toLowerCase();
    const path = join(this.rootDirectory, 'refs', revision);
    return existsSync(path) ? readFileSync(path, 'utf8').trim() : undefined;
  }

  setCommit(revision: string, commit: string): void {
    if (COMMIT_PATTERN.test(revision)) return;
    replaceAtomically(join(this.rootDirectory, 'refs', revision), (path) => writeFileSync(path, commit));
  }

  getSnapshotDirectory(commit: string): string {
    return join(this.rootDirectory, 'snapshots', commit);
  }

  hasFile(commit: string, file: string): boolean {
    return existsSync(join(this.getSnapshotDirectory(commit), file));
  }

  /** Whether `commit` is known to lack `file`, from a .no_exist marker or huggingface_hub's cached file listing. */
  isAbsent(commit: string, file: string): boolean {
    if (existsSync(this.getAbsenceMarkerPath(commit, file))) return true;
    const { files } = readJsonFile(join(this.rootDirectory, 'trees', `${commit}.json`), { optional: true });
    return isJsonObject(files) && !(file in files);
  }

  markAbsent(commit: string, file: string): void {
    replaceAtomically(this.getAbsenceMarkerPath(commit, file), (path) => writeFileSync(path, ''));
  }

  async addFile(commit: string, file: RemoteFile, onProgress: (doneBytes: number) => void = () => {}): Promise<void> {
    const blobPath = join(this.rootDirectory, 'blobs', file.getHash());
    await downloadBlob(file, blobPath, join(this.lockDirectory, `${file.getHash()}.reprise`), onProgress);
    const linkPath = join(this.getSnapshotDirectory(commit), file.path);
    replaceAtomically(linkPath, (path) => symlinkSync(relative(dirname(linkPath), blobPath), path));
  }

  private getAbsenceMarkerPath(commit: string, file: string): string {
    return join(this.rootDirectory, '.no_exist', commit, file);
  }
}

function replaceAtomically(path: string, create: (temporaryPath: string) => void): void {
  mkdirSync(dirname(path), { recursive: true });
  const temporaryPath = `${path}.${randomUUID()}`;
  create(temporaryPath);
  renameSync(temporaryPath, path);
}
