// Compiles the CUDA source on standard input, and writes the cubin to standard output.
import { text } from 'node:stream/consumers';
import { requireAddon } from '../../../../src/native/addon.ts';

const [library, builtinsLibrary, architecture] = process.argv.slice(2);
const addon = requireAddon();
addon.openLibrary(builtinsLibrary);
process.stdout.write(addon.compileCuda(library, await text(process.stdin), architecture));
