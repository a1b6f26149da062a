// Runs one suite of test/gpu/hardware in a child process, for `npm run test:gpu` and for GPU validation.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { resolvePackagePath } from '../../src/common/package-path.ts';

/** Read by test/support/gpu/settings.ts. */
interface SuiteSettings {
  readonly modelDirectory: string;
  readonly device: 'cuda' | 'cpu';
  /** Selects problem sizes that two CPU cores can run. */
  readonly reduced: boolean;
}

export const SUITE_NAMES = ['real-weights', 'tiers', 'aborts'];

/** Resolves to whether every test passed. Calls `onLine` with each line of output. */
export async function runSuite(
  name: string,
  settings: SuiteSettings,
  onLine: (line: string) => void,
): Promise<boolean> {
  const child = spawn(
    process.execPath,
    ['--test-reporter=spec', resolvePackagePath(`test/gpu/hardware/${name}.test.ts`)],
    {
      env: { ...process.env, ORT_DISABLE_TELEMETRY: '1', GPU_SUITE_SETTINGS: JSON.stringify(settings) },
      stdio: ['ignore', 'pipe', 'pipe'],
    },
  );
  for (const stream of [child.stdout, child.stderr]) createInterface(stream).on('line', onLine);
  const [status] = await once(child, 'close');
  return status === 0;
}
