// dependency-cruiser's configuration. An import that this file does not allow fails `npm run lint`, type-only ones too.
import type { IConfiguration } from 'dependency-cruiser';

/** The engine sees the runner's interface and nothing of ONNX. */
const RUNNER_INTERFACE = ['runner/runner.ts', 'runner/runner-options.ts', 'runner/step-accesses.ts'];

/** What each directory of src/ may import, besides itself and `common`. */
const ALLOWED_IMPORTS: Record<string, string[]> = {
  cli: ['server', 'tools', 'observability', 'tokenizer', 'kv-cache', 'runner', 'model', 'native'],
  server: ['observability', 'generation', 'tokenizer', 'engine', 'kv-cache', 'runner', 'model', 'native'],
  tools: ['observability', 'kv-cache'],
  observability: ['generation', 'tokenizer', 'engine', 'kv-cache'],
  generation: ['tokenizer', 'engine', 'kv-cache', 'model'],
  tokenizer: [],
  engine: ['kv-cache', ...RUNNER_INTERFACE],
  'kv-cache': [],
  runner: ['model', 'native'],
  model: [],
  native: [],
  common: [],
};

export default {
  allowed: [
    { from: {}, to: { dependencyTypes: ['core', 'npm'] } },
    { from: { path: '^(bench|examples|scripts)/' }, to: { dependencyTypes: ['npm-dev'] } },
    { from: { path: '^(bench|bin|scripts)/' }, to: { path: '^(src|bin|$1)/' } },
    { from: { path: '^examples/' }, to: { path: '^examples/' } },
    { from: { path: '^scripts/' }, to: { path: '^test/support/' } },
    ...Object.entries(ALLOWED_IMPORTS).map(([directory, targets]) => ({
      from: { path: `^src/${directory}/` },
      to: { path: `^src/(${[directory, 'common', ...targets].join('|')})(/|$)` },
    })),
  ],
  allowedSeverity: 'error',
  forbidden: [
    {
      name: 'engine-without-onnx',
      severity: 'error',
      from: { path: '^src/(engine|kv-cache)/' },
      to: { path: '^(src/(model|native|runner/graph)/|node_modules/onnx)', reachable: true },
    },
    {
      name: 'kv-cache-internals',
      comment: 'Use KvCacheManager.',
      severity: 'error',
      from: { path: '^src/', pathNot: '^src/kv-cache/' },
      to: {
        path: '^src/kv-cache/(page-pool|deduplicate-pages|packing/.*|prefix-(cache|match|deletion)|radix-(tree|node)|eviction/evict-page|leases/lease-registry)\\.ts$',
      },
    },
  ],
  options: {
    doNotFollow: { path: 'node_modules|^test/' },
    tsPreCompilationDeps: true,
    enhancedResolveOptions: { exportsFields: ['exports'], conditionNames: ['import', 'node', 'default'] },
  },
} satisfies IConfiguration;
