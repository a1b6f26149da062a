// A CUDA library holds its kernels in "fat binaries": a header, then one entry for each GPU architecture.
import { zstdDecompressSync } from 'node:zlib';
import { SetupError } from '../../src/common/errors.ts';

const FAT_BINARY_MAGIC = 0xba55ed50;
/** Name substrings of the MoE and weight-quantization kernels, which account for most of the provider's size. */
const UNUSED_KERNELS = ['GroupProblemShape', 'MoeFCGemm', 'fpA_intB'];

function getElfSection(library: Buffer, name: string): Buffer {
  const readUint64 = (offset: number) => Number(library.readBigUInt64LE(offset));
  const getHeaderOffset = (index: number) => readUint64(0x28) + index * library.readUInt16LE(0x3a);
  const nameTableOffset = readUint64(getHeaderOffset(library.readUInt16LE(0x3e)) + 0x18);
  const headerOffset = Array.from({ length: library.readUInt16LE(0x3c) }, (_, index) => getHeaderOffset(index)).find(
    (offset) => {
      const start = nameTableOffset + library.readUInt32LE(offset);
      return library.toString('latin1', start, library.indexOf(0, start)) === name;
    },
  );
  if (headerOffset === undefined) throw new Error(`The library has no ELF section ${name}.`);
  return library.subarray(
    readUint64(headerOffset + 0x18),
    readUint64(headerOffset + 0x18) + readUint64(headerOffset + 0x20),
  );
}

/** Splits `bytes` into records, each a header and the payload whose length the header holds at byte 8. */
function splitRecords(bytes: Buffer, getHeaderBytes: (record: Buffer) => number): Buffer[] {
  const records: Buffer[] = [];
  for (let rest = bytes; rest.length > 0; rest = rest.subarray(records.at(-1)!.length)) {
    records.push(rest.subarray(0, getHeaderBytes(rest) + Number(rest.readBigUInt64LE(8))));
  }
  return records;
}

function getFatBinaryHeaderBytes(fatBinary: Buffer): number {
  const magic = fatBinary.readUInt32LE(0);
  if (magic !== FAT_BINARY_MAGIC) throw new Error(`Unknown fat binary magic number 0x${magic.toString(16)}.`);
  return fatBinary.readUInt16LE(6);
}

const getBody = (fatBinary: Buffer) => fatBinary.subarray(getFatBinaryHeaderBytes(fatBinary));
const listEntries = (fatBinary: Buffer) => splitRecords(getBody(fatBinary), (entry) => entry.readUInt32LE(4));
const getCapability = (entry: Buffer) => (entry.readUInt32LE(28) / 10).toFixed(1);

function isUnused(entry: Buffer): boolean {
  const start = entry.readUInt32LE(4);
  const compressed = entry.subarray(start, start + entry.readUInt32LE(16));
  const code = compressed.length > 0 ? zstdDecompressSync(compressed) : entry;
  return UNUSED_KERNELS.some((name) => code.includes(name));
}

/**
 * Drops, in place, the kernels that no Reprise graph uses, and those of compute capabilities other than `capability`.
 * Nothing else in the library moves: their bytes are zeroed, which compresses well.
 */
export function pruneKernels(library: Buffer, capability: string): void {
  const fatBinaries = splitRecords(getElfSection(library, '.nv_fatbin'), getFatBinaryHeaderBytes);
  const availableCapabilities = new Set(fatBinaries.flatMap(listEntries).map(getCapability));
  if (!availableCapabilities.has(capability)) {
    throw new SetupError(
      `The provider has kernels for ${[...availableCapabilities].join(', ')}, and none for ${capability}.`,
    );
  }
  const matchingEntries = fatBinaries.map((fatBinary) =>
    listEntries(fatBinary).filter((entry) => getCapability(entry) === capability),
  );
  // The driver may reject an empty fat binary, so one with nothing to keep gets the smallest entry.
  const padding = Buffer.from(matchingEntries.flat().reduce((a, b) => (b.length < a.length ? b : a)));
  for (const [index, fatBinary] of fatBinaries.entries()) {
    const used = matchingEntries[index]!.filter((entry) => !isUnused(entry));
    const kept = used.length > 0 ? Buffer.concat(used) : padding;
    if (kept.length > getBody(fatBinary).length) continue;
    getBody(fatBinary).fill(0).set(kept);
    fatBinary.writeBigUInt64LE(BigInt(kept.length), 8);
  }
}
