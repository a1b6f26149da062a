import { closeSync, existsSync, fstatSync, openSync, readdirSync, readSync } from 'node:fs';
import { basename, join } from 'node:path';
import { SetupError } from '../../common/errors.ts';
import {
  assertNotLfsPointer,
  createFileReadError,
  isJsonObject,
  LFS_POINTER_PREFIX,
  parseJsonObject,
  readJsonFile,
} from '../../common/json/json-file.ts';
import { createMissingFileError } from '../missing-files.ts';
import type { ElementType, RawTensor } from './stored-tensor.ts';
import { ELEMENT_BYTES, getTensorBytes } from './tensor-bytes.ts';

export const WEIGHTS_FILE = 'model.safetensors';
export const SHARD_INDEX_FILE = 'model.safetensors.index.json';

/** The format's own limit. */
const MAX_HEADER_BYTES = 100_000_000;
/** Node reads or writes less than 2 GiB in one call. */
export const MAX_IO_BYTES = 2 ** 30;

/** A checkpoint may contain masks and counters of other dtypes. They are an error only if the model requires them. */
export type FileTensor = RawTensor | { readonly name: string; readonly unsupportedType: string };

interface HeaderEntry {
  readonly name: string;
  readonly dtype: string;
  readonly shape: number[];
  readonly begin: number;
  readonly end: number;
}

/** Lists a checkpoint's tensors by name, reading only headers. */
export function openSafetensors(directory: string): Map<string, FileTensor> {
  const tensors = new Map<string, FileTensor>();
  for (const file of listWeightFiles(directory)) {
    for (const tensor of readHeader(join(directory, file))) {
      if (tensors.has(tensor.name)) throw new SetupError(`${directory} has tensor ${tensor.name} in two shards.`);
      tensors.set(tensor.name, tensor);
    }
  }
  return tensors;
}

function listWeightFiles(directory: string): string[] {
  if (existsSync(join(directory, WEIGHTS_FILE))) return [WEIGHTS_FILE];
  if (existsSync(join(directory, SHARD_INDEX_FILE))) return listShardFiles(directory);
  throw createMissingWeightsError(directory, readdirSync(directory));
}

export function createMissingWeightsError(model: string, fileNames: Iterable<string>): SetupError {
  return createMissingFileError(model, `${WEIGHTS_FILE} or ${SHARD_INDEX_FILE}`, fileNames);
}

/** The files listed in a checkpoint's shard index. */
export function listShardFiles(directory: string): string[] {
  const path = join(directory, SHARD_INDEX_FILE);
  const { weight_map: weightMap } = readJsonFile(path);
  if (!isJsonObject(weightMap)) throw new SetupError(`${path} has no weight_map.`);
  return [...new Set(Object.values(weightMap))].map((file) => {
    if (typeof file === 'string' && file === basename(file) && file.endsWith('.safetensors')) return file;
    throw new SetupError(
      `${path} names ${JSON.stringify(file)}, which is not a safetensors file in the same directory.`,
    );
  });
}

function readHeader(path: string): FileTensor[] {
  const fileBytes = withFile(path, (descriptor) => fstatSync(descriptor).size);
  const firstBytes = readRange(path, 0, Math.min(fileBytes, LFS_POINTER_PREFIX.length));
  assertNotLfsPointer(path, firstBytes);
  if (fileBytes < 8) throw createTruncatedError(path, fileBytes, 8);
  const headerBytes = Number(new DataView(firstBytes.buffer).getBigUint64(0, true));
  if (headerBytes < 2 || headerBytes > MAX_HEADER_BYTES) throw new SetupError(`${path} is not a safetensors file.`);
  const dataStart = 8 + headerBytes;
  if (fileBytes < dataStart) throw createTruncatedError(path, fileBytes, dataStart);

  const { __metadata__, ...header } = parseJsonObject(readRange(path, 8, headerBytes), `The header of ${path}`);
  const entries = Object.entries(header).map(([name, value]) => parseEntry(path, name, value));
  let dataBytes = 0;
  for (const { name, begin, end } of entries.sort((a, b) => a.begin - b.begin || a.end - b.end)) {
    if (begin !== dataBytes)
      throw createCorruptError(path, `tensor ${name} starts at offset ${begin}, expected ${dataBytes}`);
    dataBytes = end;
  }
  const expectedBytes = dataStart + dataBytes;
  if (fileBytes < expectedBytes) throw createTruncatedError(path, fileBytes, expectedBytes);
  if (fileBytes > expectedBytes)
    throw createCorruptError(path, `${fileBytes - expectedBytes} bytes follow the last tensor`);
  return entries.map((entry) => toTensor(path, dataStart, entry));
}

function parseEntry(path: string, name: string, value: unknown): HeaderEntry {
  const { dtype, shape, data_offsets: offsets } = isJsonObject(value) ? value : {};
  if (
    typeof dtype === 'string' &&
    isNonNegativeIntegerList(shape) &&
    isNonNegativeIntegerList(offsets) &&
    offsets.length === 2
  ) {
    const [begin, end] = offsets as [number, number];
    if (begin <= end) return { name, dtype, shape, begin, end };
  }
  throw createCorruptError(path, `tensor ${name} has no valid dtype, shape and data_offsets`);
}

function isNonNegativeIntegerList(value: unknown): value is number[] {
  return Array.isArray(value) && value.every((item) => Number.isSafeInteger(item) && item >= 0);
}

function toTensor(path: string, dataStart: number, { name, dtype, shape, begin, end }: HeaderEntry): FileTensor {
  const type = dtype.toLowerCase() as ElementType;
  if (!Object.hasOwn(ELEMENT_BYTES, type)) return { name, unsupportedType: dtype };
  const byteCount = getTensorBytes(type, shape);
  if (byteCount !== end - begin) {
    throw createCorruptError(
      path,
      `tensor ${name} has ${end - begin} bytes, but ${dtype} [${shape}] takes ${byteCount}`,
    );
  }
  return {
    name,
    type,
    shape,
    read: (firstByte = 0, count = byteCount - firstByte) => readRange(path, dataStart + begin + firstByte, count),
  };
}

function readRange(path: string, position: number, byteCount: number): Uint8Array {
  const bytes = new Uint8Array(byteCount);
  withFile(path, (descriptor) => {
    for (let offset = 0; offset < byteCount;) {
      const bytesRead = readSync(descriptor, bytes.subarray(offset, offset + MAX_IO_BYTES), {
        position: position + offset,
      });
      if (bytesRead === 0) throw createTruncatedError(path, fstatSync(descriptor).size, position + byteCount);
      offset += bytesRead;
    }
  });
  return bytes;
}

function withFile<T>(path: string, callback: (descriptor: number) => T): T {
  let descriptor: number | undefined;
  try {
    descriptor = openSync(path, 'r');
    return callback(descriptor);
  } catch (error) {
    throw error instanceof SetupError ? error : createFileReadError(path, error);
  } finally {
    if (descriptor !== undefined) closeSync(descriptor);
  }
}

function createTruncatedError(path: string, fileBytes: number, expectedBytes: number): SetupError {
  return new SetupError(`${path} is truncated: ${fileBytes} bytes of at least ${expectedBytes}. Download it again.`);
}

function createCorruptError(path: string, reason: string): SetupError {
  return new SetupError(`${path} is corrupt: ${reason}.`);
}
