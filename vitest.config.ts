import { globSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { defineConfig, type TestProjectInlineConfiguration } from 'vitest/config';
import { VULKAN_ENV } from './test/support/gpu/software-vulkan.ts';

const ENV = {
  ORT_DISABLE_TELEMETRY: '1',
  // Hiding the GPUs keeps `--device auto` on the CPU, and from downloading CUDA. The stub driver ignores it.
  CUDA_VISIBLE_DEVICES: '',
  // Without it, each worker thread and child process strips the types of its modules again.
  NODE_COMPILE_CACHE: join(import.meta.dirname, 'build/compile-cache'),
  ...(process.argv.includes('--coverage') && {
    NODE_OPTIONS: `--import=${new URL('test/support/cache-stripped-types.js', import.meta.url)}`,
  }),
};
// A developer's own key would turn authentication on in every server that a test spawns.
for (const name of ['REPRISE_API_KEY', 'VLLM_API_KEY']) delete process.env[name];

const SETUP_FILE = 'test/support/setup.ts';

function defineSuite(name: string, directory: string, options: TestProjectInlineConfiguration['test'] = {}) {
  // `expect.poll` defaults to 1 s, which would make it a test of the machine's speed.
  const timeouts = { testTimeout: 60_000, hookTimeout: 60_000, expect: { poll: { timeout: 20_000 } } };
  // Node.js loads the modules itself, from its compile cache. Vite would make each use of an import a getter call.
  const loading = { setupFiles: [SETUP_FILE], experimental: { viteModuleRunner: false, nodeLoader: false } };
  return { test: { name, include: [`test/${directory}/**/*.test.ts`], env: ENV, ...timeouts, ...loading, ...options } };
}

/** For a suite whose `beforeAll` downloads tools. */
const DOWNLOADS = { hookTimeout: 300_000 };
const SERIAL = { fileParallelism: false };
/** The default leaves a core idle, which is half of a small machine. */
const ALL_CORES = { maxWorkers: '100%' };

/** These files replace modules or measure the heap, so each needs its own process. */
const ISOLATED_UNIT_FILES = globSync('test/unit/**/*.test.ts', { cwd: import.meta.dirname }).filter((path) =>
  /\bvi\.mock\(|\bmemoryUsage\(|'node:v8'/.test(readFileSync(join(import.meta.dirname, path), 'utf8')),
);

export default defineConfig({
  test: {
    coverage: {
      include: ['src/**/*.ts'],
      // The dashboard runs in a browser.
      exclude: ['src/server/dashboard/**', '**/*.d.ts'],
      autoAttachSubprocess: true,
      reporter: ['text-summary', 'html'],
      reportsDirectory: 'build/coverage',
    },
    projects: [
      // Importing the server takes longer than most files' tests, so the files share their workers' processes.
      defineSuite('unit', 'unit', {
        ...ALL_CORES,
        exclude: ISOLATED_UNIT_FILES,
        isolate: false,
        setupFiles: [SETUP_FILE, 'test/support/unit-setup.ts'],
      }),
      defineSuite('unit-isolated', 'unit', {
        ...ALL_CORES,
        include: ISOLATED_UNIT_FILES,
        experimental: { viteModuleRunner: false },
      }),
      defineSuite('agents', 'integration/agents', { testTimeout: 600_000, hookTimeout: 900_000 }),
      defineSuite('alerts', 'integration/alerts', DOWNLOADS),
      defineSuite('browser', 'integration/browser'),
      defineSuite('clients', 'integration/clients', DOWNLOADS),
      defineSuite('deploy', 'integration/deploy', DOWNLOADS),
      defineSuite('fleet', 'integration/fleet', { ...DOWNLOADS, ...SERIAL }),
      defineSuite('granite', 'integration/granite', { testTimeout: 300_000, hookTimeout: 900_000 }),
      defineSuite('install', 'integration/install', { testTimeout: 300_000, hookTimeout: 600_000 }),
      defineSuite('packaging', 'integration/packaging', { ...SERIAL, testTimeout: 600_000, hookTimeout: 900_000 }),
      defineSuite('real', 'integration/real-weights', { ...SERIAL, testTimeout: 300_000, hookTimeout: 600_000 }),
      defineSuite('redis', 'integration/redis'),
      defineSuite('device', 'gpu/webgpu', { env: { ...ENV, ...VULKAN_ENV }, testTimeout: 240_000 }),
      // A server's first start compiles its kernels twice: for the GPU, and for the emulator.
      defineSuite('cuda-dry', 'gpu/cuda-{dry,kernels}', {
        ...ALL_CORES,
        testTimeout: 180_000,
        globalSetup: 'test/support/cuda-dry/global-setup.ts',
      }),
    ],
  },
});
