import type { Command } from 'commander';
import { SetupError } from '../common/errors.ts';
import { getKeySource, type KeySource } from '../server/config/api-keys.ts';
import { addServeFlags, readServeFlags } from '../server/config/flags.ts';
import type { ServerOptions } from '../server/config/server-options.ts';
import { ProgressDisplay } from './progress-display.ts';
import { formatStartupSummary } from './startup-summary.ts';

/** Within Kubernetes' default grace period of 30 s. */
const DRAIN_TIMEOUT_MS = 25_000;
/** Long enough for the error responses to be sent. */
const CRASH_DRAIN_TIMEOUT_MS = 1000;
/** npm forwards a Ctrl-C that the terminal has already delivered, so a signal within this interval is a duplicate. */
const SIGNAL_DEBOUNCE_MS = 500;
const EXIT_CODES = { SIGINT: 130, SIGTERM: 143 } as const;

export function addServeCommand(program: Command): void {
  const command = addServeFlags(program.command('serve').description('serve a model over HTTP'));
  command.action(() => {
    const options = readServeFlags(command, process.env);
    const { apiKey, apiKeys, flagNotes } = command.opts();
    // Overwrites the command line that a process list shows.
    if (apiKey) process.title = 'reprise serve';
    return serve(options, getKeySource(apiKeys, process.env, options, apiKey !== undefined), flagNotes);
  });
}

/** Serves until a signal, and rejects if the engine crashes. */
export async function serve(
  options: ServerOptions,
  keySource?: KeySource,
  flagNotes?: readonly string[],
): Promise<void> {
  let onSignal: (exitCode: number) => void = process.exit;
  for (const [signal, exitCode] of Object.entries(EXIT_CODES)) process.on(signal, () => onSignal(exitCode));
  // A write past `ulimit -f` should only fail. Node.js ignores this signal, but proper-lockfile would exit on it.
  process.on('SIGXFSZ', () => {});

  // Imported late, so that --help and flag errors are fast.
  const { startServer } = await import('../server/start-server.ts');
  const display = new ProgressDisplay(process.stderr);
  const { createLineWriter } = await import('../observability/explain/request-log.ts');
  const writeLog = options.requestLog === false ? undefined : createLineWriter(process.stdout);
  const serverPromise = startServer({
    ...options,
    writeLog,
    onProgress: (progress) => display.showDownload(progress),
    onLoadProgress: (progress) => display.showLoad(progress),
  });
  const server = await serverPromise.finally(() => display.stop());
  const signalReceived = new Promise<undefined>((resolve) => {
    onSignal = () => resolve(undefined);
  });
  console.log((await formatStartupSummary(server, options, keySource, flagNotes)).join('\n'));

  const crash = await Promise.race([signalReceived, server.engine.crashed]);
  if (crash) {
    await server.close(CRASH_DRAIN_TIMEOUT_MS);
    throw new SetupError(`The engine stopped: ${crash.message}`);
  }
  console.log('Stopping once open requests finish. Signal again to stop at once.');
  setTimeout(() => {
    onSignal = process.exit;
  }, SIGNAL_DEBOUNCE_MS).unref();
  await server.close(DRAIN_TIMEOUT_MS);
}
