// What `import 'reprise'` loads. Like the command, it compiles the addon on first use.
import { ensureAddon, importModule } from './import-module.js';

async function importLibrary() {
  await ensureAddon();
  return importModule('server/library/index');
}

/** @type {typeof import('../src/server/library/api.d.ts').startServer} */
export const startServer = async (options) => (await importLibrary()).startServer(options);

/** @type {typeof import('../src/server/library/api.d.ts').loadModel} */
export const loadModel = async (options) => (await importLibrary()).loadModel(options);
