// `npm run setup:cuda -- [WHEEL...]`, which an installed package has too.
import { runMain } from './bootstrap.js';
import { importModule } from './import-module.js';

await runMain(async () => (await importModule('cli/setup-cuda')).runSetupCuda(process.argv.slice(2)));
