import { createHash } from 'node:crypto';
import type { PageLayout } from '../common/page-layout.ts';
import type { ModelSpec } from '../model/model-spec.ts';
import type { StoredTensor } from '../model/weights/stored-tensor.ts';
import { getTensorBytes } from '../model/weights/tensor-bytes.ts';
import { serializeModelSpec, serializePageLayout } from './fingerprint-format.ts';

/** Increment with any change to the kernels or the graph that can change KV bitwise. A pinned test detects one. */
export const ARITHMETIC_VERSION = 1;

const READ_BYTES = 2 ** 20;

/** A hash of everything that affects KV values and layout. Runners with equal fingerprints can share pages. */
export class Fingerprint {
  private readonly hash = createHash('sha256');

  /** `backend` identifies the kernels, dtypes and library builds. Its values and their order are a stored format. */
  constructor(spec: ModelSpec, backend: readonly (string | number)[]) {
    this.hash.update(JSON.stringify([ARITHMETIC_VERSION, serializeModelSpec(spec), backend]));
  }

  /** Hashes a weight as loaded, so the fingerprint is correct even if the checkpoint changes during the load. */
  addConstant(bytes: Uint8Array): void {
    // `update` accepts less than 2 GiB per call.
    for (let start = 0; start < bytes.length; start += 2 ** 30)
      this.hash.update(bytes.subarray(start, start + 2 ** 30));
  }

  /** Equivalent to `addConstant` with the tensor's bytes. */
  addStoredTensor(tensor: StoredTensor): void {
    const byteCount = getTensorBytes(tensor.type, tensor.shape);
    for (let start = 0; start < byteCount; start += READ_BYTES)
      this.hash.update(tensor.read(start, Math.min(READ_BYTES, byteCount - start)));
  }

  computeDigest(layout: PageLayout): string {
    return this.hash.update(JSON.stringify(serializePageLayout(layout))).digest('hex');
  }
}

/** Separates the stored pages of a model's revisions, even of those with equal weights. */
export function scopeFingerprint(fingerprint: string, commit: string | undefined): string {
  return commit ? createHash('sha256').update(`${fingerprint}@${commit}`).digest('hex') : fingerprint;
}
