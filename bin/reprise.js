#!/usr/bin/env node
// The `reprise` command. It compiles the addon on first use, because npm may refuse to run install scripts.
import { runMain } from './bootstrap.js';
import { ensureAddon, importModule } from './import-module.js';

const [command = '', ...flags] = process.argv.slice(2);
const needsAddon = ['serve', 'doctor'].includes(command) && !flags.includes('--help') && !flags.includes('-h');

await runMain(async () => {
  if (needsAddon) await ensureAddon();
  await importModule('cli/main');
});
