// Starts Reprise workers and a third-party router as child processes, all on loopback.
import { resolvePackagePath } from '../../src/common/package-path.ts';
import { type Arguments, findFreePort, installPythonPackages, startProcess } from './subprocess.ts';

export const MODEL_NAME = 'fleet-model';
export const ROUTER_ADMIN_KEY = 'router-admin-key';
export const ROUTERS = { smg: 'smg==1.13.0', 'sglang-router': 'sglang-router==0.3.2' };

export type RouterName = keyof typeof ROUTERS;

/** The flags that docs/fleet.md recommends. */
export const ROUTER_FLAGS: Record<RouterName, Arguments> = {
  smg: ['--sticky-sessions', '--load-monitor-interval=1'],
  'sglang-router': [
    '--disable-circuit-breaker',
    ...['--health-check-interval-secs', 1, '--health-failure-threshold', 2, '--retry-max-retries', 12],
  ],
};

/** Installs the routers and the dependencies of the KV event subscriber. Returns the bin directory. */
export const installFleetPackages = () =>
  installPythonPackages('fleet-venv', [...Object.values(ROUTERS), 'pyzmq==27.3.0', 'msgspec==0.23.0']);

/** Runs `reprise serve` in a child process. */
export async function startWorker(model: string, flags: Arguments = [], env: NodeJS.ProcessEnv = {}) {
  const defaultFlags = ['--port', 0, '--device', 'cpu', '--threads', 1, '--served-model-name', MODEL_NAME];
  const args = [
    resolvePackagePath('src/cli/main.ts'),
    'serve',
    model,
    ...defaultFlags,
    '--open-router-routes',
    ...flags,
  ];
  const parseUrl = (output: string) => /^Ready at (\S+)\n/m.exec(output)?.[1];
  const { readyValue: url, ...controls } = await startProcess(process.execPath, args, parseUrl, env);
  return { url, ...controls };
}

/** Resolves once the router reports every worker as healthy. */
export async function startRouter(name: RouterName, workers: readonly { url: string }[], flags: Arguments = []) {
  const [port, metricsPort] = await Promise.all([findFreePort(), findFreePort()]);
  const url = `http://127.0.0.1:${port}`;
  const args = [
    ...['-m', `${name.replace('-', '_')}.launch_router`, '--log-level', 'warn'],
    ...['--host', '127.0.0.1', '--port', port, '--prometheus-host', '127.0.0.1', '--prometheus-port', metricsPort],
    ...['--control-plane-api-keys', `operator:operator:admin:${ROUTER_ADMIN_KEY}`],
    ...['--worker-urls', ...workers.map((worker) => worker.url), ...flags],
  ];
  async function areWorkersHealthy() {
    const response = await fetch(`${url}/readiness`).catch(() => undefined);
    return response?.ok && ((await response.json()) as { healthy_workers: number }).healthy_workers === workers.length;
  }
  // sglang-router ignores HF_HUB_OFFLINE, so any download that it attempts is sent to itself.
  const { kill } = await startProcess(`${installFleetPackages()}/python`, args, areWorkersHealthy, {
    HF_ENDPOINT: url,
  });
  return { url, kill };
}
