import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { afterAll, describe, expect, it } from 'vitest';
import { readMooncakeTrace } from '../../../../src/observability/trace/mooncake.ts';

const validTrace = readFileSync(new URL('../../../fixtures/traces/small.jsonl', import.meta.url), 'utf8');
const directory = mkdtempSync(join(tmpdir(), 'reprise-trace-'));
afterAll(() => rmSync(directory, { recursive: true }));

function readContent(content) {
  const path = join(directory, 'trace.jsonl');
  writeFileSync(path, content);
  return readMooncakeTrace(path);
}

const formatLine = (fields) =>
  JSON.stringify({ timestamp: 0, input_length: 9, output_length: 1, hash_ids: [1], ...fields });

describe('readMooncakeTrace', () => {
  it.each([
    ['unchanged', validTrace],
    ['with a BOM and CRLF', `\ufeff${validTrace.replaceAll('\n', '\r\n')}`],
    ['with blank lines and no last newline', `\n${validTrace.replaceAll('\n', '\n \n').trimEnd()}`],
    ['joined from files that each had a BOM', validTrace.replaceAll('{', '\ufeff{')],
    ['out of order', validTrace.split('\n').reverse().join('\n')],
    ['with other fields', validTrace.replaceAll('}', ', "user": "a"}')],
  ])('reads a trace %s', async (_name, content) => {
    expect(await readContent(content)).toEqual([
      { arrivalMs: 0, promptTokens: 1104, outputTokens: 16, blockIds: [0, 1, 2] },
      { arrivalMs: 40, promptTokens: 600, outputTokens: 8, blockIds: [0, 3] },
      { arrivalMs: 95, promptTokens: 1536, outputTokens: 24, blockIds: [0, 1, 4] },
    ]);
  });

  it.each([
    ['{"timestamp": 1,', 'expected one complete JSON object'],
    ['null', 'expected one JSON object'],
    [`[${formatLine()}]`, 'expected one JSON object'],
    [formatLine({ timestamp: '12:00' }), '"timestamp" must be a number of milliseconds, but is "12:00"'],
    [formatLine({ input_length: undefined }), '"input_length" must be an integer of at least 1, but is missing'],
    [formatLine({ output_length: -1 }), '"output_length" must be an integer of at least 0, but is -1'],
    [formatLine({ hash_ids: [2 ** 60] }), '"hash_ids" must be an array of integers below 2^53'],
    [formatLine({ input_length: 513 }), '513 tokens need 2 "hash_ids"'],
    [formatLine({ output_length: 24, fine_ids: [1] }), '33 tokens need 2 "fine_ids"'],
  ])('reports the line number of %s', async (invalidLine, message) => {
    await expect(readContent(`${validTrace}\n${invalidLine}\n`)).rejects.toThrow(`trace.jsonl, line 5: ${message}`);
  });

  it('rejects a file that is missing, empty, compressed or UTF-16', async () => {
    await expect(readMooncakeTrace(join(directory, 'absent'))).rejects.toThrow(/Cannot read the trace .*absent/);
    await expect(readMooncakeTrace(directory)).rejects.toThrow('Cannot read the trace');
    await expect(readContent(gzipSync(validTrace))).rejects.toThrow('compressed');
    await expect(readContent('\n')).rejects.toThrow('contains no requests');
    await expect(readContent(Buffer.from(validTrace, 'utf16le'))).rejects.toThrow('UTF-16');
  });
});
