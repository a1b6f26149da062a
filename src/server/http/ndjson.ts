import { serializeJson } from '../../common/json/json-chunks.ts';
import type { StreamFormat } from './sse.ts';

export const NDJSON_FORMAT: StreamFormat = { mediaType: 'application/x-ndjson', frameEnd: '\n' };

export function formatNdjsonFrame(data: object): string {
  return JSON.stringify(data) + NDJSON_FORMAT.frameEnd;
}

/** `formatNdjsonFrame` for `data` of any size. A small frame is one chunk, so that it is sent in one write. */
export function* serializeNdjsonFrame(data: object): Generator<string, void> {
  let previousChunk = '';
  for (const chunk of serializeJson(data)) {
    if (previousChunk !== '') yield previousChunk;
    previousChunk = chunk.toString();
  }
  yield previousChunk + NDJSON_FORMAT.frameEnd;
}
