import { closeSync, openSync, readSync } from 'node:fs';

const ELF_64_LITTLE_ENDIAN = '7f454c460201';
const SHT_DYNAMIC = 6;
const DYNAMIC_ENTRY_BYTES = 16;
const DT_NEEDED = 1n;

/** The shared libraries that an ELF file links against: its DT_NEEDED entries, in order. */
export function readElfDependencies(path: string): string[] {
  const descriptor = openSync(path, 'r');
  const readBytes = (position: number | bigint, length: number | bigint) => {
    const bytes = Buffer.alloc(Number(length));
    if (readSync(descriptor, bytes, 0, bytes.length, position) < bytes.length) throw new Error('it is truncated');
    return bytes;
  };
  try {
    const header = readBytes(0, 64);
    if (header.toString('hex', 0, 6) !== ELF_64_LITTLE_ENDIAN) throw new Error('it is not a 64-bit Linux library');
    const [tableStart, entryBytes] = [Number(header.readBigUInt64LE(40)), header.readUInt16LE(58)];
    const sections = Array.from({ length: header.readUInt16LE(60) }, (_, i) =>
      readBytes(tableStart + i * entryBytes, entryBytes),
    );
    const readSection = (section: Buffer) => readBytes(section.readBigUInt64LE(24), section.readBigUInt64LE(32));
    const dynamicSection = sections.find((section) => section.readUInt32LE(4) === SHT_DYNAMIC);
    if (!dynamicSection) throw new Error('it is not a shared library');
    const [entries, stringTable] = [
      readSection(dynamicSection),
      readSection(sections[dynamicSection.readUInt32LE(40)]!),
    ];
    const needed: string[] = [];
    for (let offset = 0; offset < entries.length; offset += DYNAMIC_ENTRY_BYTES) {
      if (entries.readBigUInt64LE(offset) !== DT_NEEDED) continue;
      const start = Number(entries.readBigUInt64LE(offset + 8));
      needed.push(stringTable.toString('latin1', start, stringTable.indexOf(0, start)));
    }
    return needed;
  } finally {
    closeSync(descriptor);
  }
}
