import { serializeJson } from '../../../src/common/json/json-chunks.ts';
import { TenantRecords } from '../../../src/generation/records/tenant-records.ts';
import { MemoryReservation } from '../../../src/server/http/memory-reservation.ts';
import { importFlatResponse } from '../../../src/server/openai/responses/response-nodes.ts';
import { createInitialResponse } from '../../../src/server/openai/responses/response-object.ts';
import { StoredResponses } from '../../../src/server/openai/responses/stored-responses.ts';

export const TENANT = 'ann';
export const roundTripJson = (value) => JSON.parse([...serializeJson(value)].join(''));

/** `StoredResponses` over `store`, without HTTP or a model. */
export function openStoredResponses(store, options) {
  const records = new TenantRecords({ now: () => 0, store, importFlatRecord: importFlatResponse, ...options });
  const memory = new MemoryReservation({ limitBytes: Infinity, usedBytes: 0 });
  const model = { taskPool: { getTaskRunner: () => undefined } };
  return { records, responses: new StoredResponses({ records, model }, { tenant: TENANT, memory }) };
}

export function createCompletedResponse(serial, body, { text = 'Yes', logprobs = [], nowMs = 0 } = {}) {
  const content = [{ type: 'output_text', text, annotations: [], logprobs }];
  const output = [{ type: 'message', role: 'assistant', content, id: `msg_${serial}_0`, status: 'completed' }];
  return { ...createInitialResponse(`resp_${serial}`, 'any', nowMs, body), status: 'completed', output };
}
