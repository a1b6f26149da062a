// `reprise serve` with two changes that no flag offers. It always loads from a tier, even if the GPU would recompute
// a small model's prefix faster. And it acknowledges an IPC message once all pending saves have completed.
import { Command } from 'commander';
import { formatStartupSummary } from '../../../src/cli/startup-summary.ts';
import { addServeFlags, readServeFlags } from '../../../src/server/config/flags.ts';
import { startServer } from '../../../src/server/start-server.ts';

const options = { ...readServeFlags(addServeFlags(new Command()).parse(), process.env), loadMarginMs: Infinity };
const server = await startServer(options);
process.on('message', () => server.engine.flushTiers().then(() => process.send('flushed')));
console.log((await formatStartupSummary(server, options)).join('\n'));
