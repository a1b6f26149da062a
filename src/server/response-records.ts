import { setTimeout } from 'node:timers/promises';
import type { DataDirectory } from '../common/storage/data-directory.ts';
import { TenantRecords, type TenantRecordsOptions } from '../generation/records/tenant-records.ts';
import { importFlatResponse } from './openai/responses/response-nodes.ts';

/** A longer sweep, as of thousands of expired or migrated records, continues while the server is serving. */
const STARTUP_SWEEP_WAIT_MS = 5000;

export async function openResponseRecords(
  dataDirectory: DataDirectory | undefined,
  { now, maxRetentionMs }: Pick<TenantRecordsOptions, 'now' | 'maxRetentionMs'>,
  resources: AsyncDisposableStack,
): Promise<TenantRecords> {
  const records = new TenantRecords({
    now,
    store: dataDirectory?.openRecordStore('responses'),
    importFlatRecord: importFlatResponse,
    maxRetentionMs,
  });
  resources.defer(() => records.close());
  await Promise.race([records.sweep(), setTimeout(STARTUP_SWEEP_WAIT_MS, undefined, { ref: false })]);
  return records;
}
