import { asBuffer } from '../../common/storage/entry.ts';
import type { FileRecordStore } from '../../common/storage/record-store.ts';
import type { LeaseInfo } from '../leases/lease.ts';

/** A lease with the data needed to restore it after a restart. */
export interface StoredLease extends LeaseInfo {
  readonly tokens: Int32Array;
  /** Detects a restart with a model in which `tokens` would mean other text. */
  readonly vocabularySize: number;
  /** Absent if there are none. */
  readonly checkpointPositions?: readonly number[];
}

/** The stored format, in which `ttlMs` is named `lifetimeMs`. JSON has no Infinity, so a pin's times are null. */
export type LeaseRecord = Omit<StoredLease, 'tokens' | 'ttlMs' | 'expiresAtMs'> & {
  readonly tokens: string;
  readonly lifetimeMs: number | null;
  readonly expiresAtMs: number | null;
};

export function getLeaseKey(tenant: string, id: string): string {
  return JSON.stringify([tenant, id]);
}

export function loadLeases(store: FileRecordStore<LeaseRecord>): StoredLease[] {
  return [...store.load().values()].map(({ lifetimeMs, ...record }) => ({
    ...record,
    tokens: decodeTokens(record.tokens),
    ttlMs: lifetimeMs ?? Infinity,
    expiresAtMs: record.expiresAtMs ?? Infinity,
  }));
}

export function toLeaseRecord({ ttlMs, ...lease }: StoredLease): LeaseRecord {
  return { ...lease, lifetimeMs: ttlMs, tokens: encodeTokens(lease.tokens) };
}

export function encodeTokens(tokens: Int32Array): string {
  return asBuffer(tokens).toString('base64');
}

export function decodeTokens(base64: string): Int32Array {
  return new Int32Array(new Uint8Array(Buffer.from(base64, 'base64')).buffer);
}
