import { createReadStream } from 'node:fs';
import { createInterface } from 'node:readline';
import { SetupError } from '../../common/errors.ts';

/** Tokens per entry of `hash_ids`. The last block of a prompt may be shorter. */
export const TRACE_BLOCK_TOKENS = 512;

/** Tokens per entry of `fine_ids`. */
export const FINE_BLOCK_TOKENS = 32;

export interface TraceRequest {
  readonly arrivalMs: number;
  readonly promptTokens: number;
  readonly outputTokens: number;
  readonly endsInToolCall?: boolean;
  /** Two prompts with the same id at a position are equal up to the end of that block. */
  readonly blockIds: readonly number[];
  /** Like `blockIds`, for smaller blocks and including the output. Only Reprise's own traces have them. */
  readonly fineIds?: readonly number[];
  /** The checkpoint positions from the chat's structure, if Reprise recorded the trace for a model with cache groups. */
  readonly checkpointPositions?: readonly number[];
}

/** Reads a Mooncake-format trace (one JSON object a line) and returns its requests in order of arrival. */
export async function readMooncakeTrace(path: string): Promise<TraceRequest[]> {
  const requests: TraceRequest[] = [];
  let lineNumber = 0;
  for await (const line of readLines(path)) {
    lineNumber++;
    // Trimming also drops a byte order mark, which joined files can have on any line.
    const json = line.trim();
    try {
      if (json !== '') requests.push(parseRequest(json));
    } catch (error) {
      const { message } = error as Error;
      const reason =
        error instanceof SyntaxError ? `expected one complete JSON object on the line (${message})` : message;
      throw new SetupError(`${path}, line ${lineNumber}: ${reason}`);
    }
  }
  if (requests.length === 0) throw new SetupError(`${path} contains no requests.`);
  return requests.sort((a, b) => a.arrivalMs - b.arrivalMs);
}

/** Streams the file, since a long trace can exceed the maximum string length. */
async function* readLines(path: string): AsyncGenerator<string> {
  const input = createReadStream(path);
  try {
    yield* createInterface({ input, crlfDelay: Infinity });
  } catch (error) {
    throw new SetupError(`Cannot read the trace ${path}: ${(error as Error).message}`);
  } finally {
    input.destroy();
  }
}

function parseRequest(line: string): TraceRequest {
  if (line.includes('\0')) throw new Error('the file is compressed, UTF-16 or corrupt. A trace is plain UTF-8 text');
  const record = JSON.parse(line);
  if (record?.constructor !== Object) throw new Error('expected one JSON object on each line');

  const readField = <T>(name: string, expected: string, isValid: (value: T) => boolean): T => {
    if (isValid(record[name])) return record[name];
    const actual = JSON.stringify(record[name])?.slice(0, 60) ?? 'missing';
    throw new Error(`"${name}" must be ${expected}, but is ${actual}`);
  };
  const readCount = (name: string, min: number) =>
    readField<number>(name, `an integer of at least ${min}`, (value) => Number.isInteger(value) && value >= min);

  const readBlockIds = (name: string, tokenCount: number, blockTokens: number) => {
    // Larger ids lose digits in a JavaScript number, and different blocks would then look equal.
    const isIdList = (value: unknown) => Array.isArray(value) && value.every(Number.isSafeInteger);
    const list = readField<number[]>(name, 'an array of integers below 2^53', isIdList);
    const expectedCount = Math.ceil(tokenCount / blockTokens);
    if (list.length === expectedCount) return list;
    throw new Error(
      `${tokenCount} tokens need ${expectedCount} "${name}", one for each ${blockTokens} tokens, but there are ${list.length}`,
    );
  };

  const arrivalMs = readField<number>('timestamp', 'a number of milliseconds', Number.isFinite);
  const promptTokens = readCount('input_length', 1);
  const outputTokens = readCount('output_length', 0);
  const blockIds = readBlockIds('hash_ids', promptTokens, TRACE_BLOCK_TOKENS);
  const fineIds = record.fine_ids && readBlockIds('fine_ids', promptTokens + outputTokens, FINE_BLOCK_TOKENS);
  const isPositionList = (value: unknown) =>
    Array.isArray(value) && value.every((item) => Number.isInteger(item) && item >= 0 && item <= promptTokens);
  const checkpointPositions =
    record.checkpoint_positions &&
    readField<number[]>('checkpoint_positions', `an array of integers from 0 to ${promptTokens}`, isPositionList);
  const isOptionalBoolean = (value: unknown) => typeof (value ?? false) === 'boolean';
  const endsInToolCall = readField<boolean | undefined>('ends_in_tool_call', 'true or false', isOptionalBoolean);
  return { arrivalMs, promptTokens, outputTokens, endsInToolCall, blockIds, fineIds, checkpointPositions };
}
