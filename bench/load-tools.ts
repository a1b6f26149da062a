// Compares the TTFT that unmodified guidellm and inference-perf report with that of `reprise bench`:
// node bench/load-tools.ts [--real]. The first run installs both tools under build/, 6 GB with PyTorch.
import { execFile } from 'node:child_process';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { resolvePackagePath } from '../src/common/package-path.ts';
import { DEFAULT_MODEL, locateModel } from '../src/model/locate-model.ts';
import { startServer } from '../src/server/start-server.ts';
import type { BenchResults } from '../src/tools/bench/results.ts';
import { type Arguments, installPythonPackages, OFFLINE_ENV } from './support/subprocess.ts';
import { printMarkdownRow } from './support/tables.ts';
import { computeMedian } from './support/timing.ts';

interface PromptShape {
  readonly name: string;
  readonly prefixTokens: number;
  readonly newTokens: number;
}

/** One run of a load generator, which writes `reportFile` in its working directory. */
interface ToolRun {
  readonly executable: string;
  readonly args: Arguments;
  /** Written to `CONFIG_FILE` first. */
  readonly config?: object;
  readonly reportFile: string;
  parseMedianTtftMs(reportJson: string): number;
}

/** The fields of a request log line that are used here. */
interface RequestLogEntry {
  readonly tokens: { readonly prompt: number; readonly reused: number; readonly output: number };
  readonly firstTokenMs: number;
}

type GuidellmReport = { benchmarks: [{ metrics: { time_to_first_token_ms: { successful: { median: number } } } }] };
type InferencePerfReport = { successes: { latency: { time_to_first_token: { median: number } } } };

const REQUEST_COUNT = 25;
const OUTPUT_TOKENS = 4;
const RUN_TIMEOUT_MS = 600_000;
const CONFIG_FILE = 'config.json';
const PROMPT_SHAPES: readonly PromptShape[] = [
  { name: 'cold', prefixTokens: 0, newTokens: 400 },
  { name: 'warm', prefixTokens: 1024, newTokens: 64 },
];

const binDirectory = installPythonPackages('load-tools-venv', ['guidellm==0.8.1', 'inference-perf==0.7.0']);
const { directory } = await locateModel(DEFAULT_MODEL, { env: process.env });
const usesRealModel = process.argv.includes('--real');
const requestLog: RequestLogEntry[] = [];
const server = await startServer({
  model: directory,
  servedModelName: 'm',
  port: 0,
  speculation: false,
  runnerModule: usesRealModel ? undefined : import.meta.resolve('./support/simulated-latency-runner.ts'),
  writeLog: (line) => requestLog.push(JSON.parse(line)),
});
const { url, engine } = server;

const TOOLS: Record<string, (shape: PromptShape) => ToolRun> = {
  'reprise bench': ({ prefixTokens, newTokens }) => ({
    executable: process.execPath,
    args: [
      ...[resolvePackagePath('src/cli/main.ts'), 'bench', '--url', url, '--api', 'chat', '--repeats', 1],
      ...(prefixTokens ? ['--workload', 'ttft-warm', '--prefix-tokens', prefixTokens] : ['--workload', 'no-sharing']),
      ...['--concurrency', 1, '--requests', REQUEST_COUNT, '--new-tokens', newTokens, '--output-tokens', OUTPUT_TOKENS],
      ...['--json', 'report.json'],
    ],
    reportFile: 'report.json',
    parseMedianTtftMs: (json) => (JSON.parse(json) as BenchResults).rows[0]!.server.ttftMs!.p50,
  }),
  guidellm: ({ prefixTokens, newTokens }) => ({
    executable: `${binDirectory}/guidellm`,
    args: [
      ...['run', '--backend', `kind=openai_http,target=${url}`, '--profile', 'kind=synchronous'],
      ...['--tokenizer', `kind=huggingface_auto,model=${directory}`],
      ...['--constraint', `kind=max_requests,count=${REQUEST_COUNT}`, '--data'],
      `kind=synthetic_text,prefix_tokens=${prefixTokens},prompt_tokens=${newTokens},output_tokens=${OUTPUT_TOKENS}`,
    ],
    reportFile: 'benchmarks.json',
    parseMedianTtftMs: (json) =>
      (JSON.parse(json) as GuidellmReport).benchmarks[0].metrics.time_to_first_token_ms.successful.median,
  }),
  'inference-perf': ({ prefixTokens, newTokens }) => ({
    executable: `${binDirectory}/inference-perf`,
    args: ['--config_file', CONFIG_FILE],
    config: {
      server: { type: 'vllm', base_url: url, model_name: 'm' },
      api: { type: 'chat', streaming: true },
      tokenizer: { pretrained_model_name_or_path: directory },
      load: { type: 'concurrent', num_workers: 1, stages: [{ num_requests: REQUEST_COUNT, concurrency_level: 1 }] },
      data: {
        type: 'shared_prefix',
        shared_prefix: {
          num_groups: 1,
          num_prompts_per_group: REQUEST_COUNT,
          system_prompt_len: prefixTokens,
          question_len: newTokens,
          output_len: OUTPUT_TOKENS,
        },
      },
      storage: { local_storage: { path: '.' } },
    },
    reportFile: 'summary_lifecycle_metrics.json',
    parseMedianTtftMs: (json) =>
      1000 * (JSON.parse(json) as InferencePerfReport).successes.latency.time_to_first_token.median,
  }),
};

async function runTool({ executable, args, config, reportFile, parseMedianTtftMs }: ToolRun) {
  const cwd = mkdtempSync(join(tmpdir(), 'reprise-load-'));
  if (config) writeFileSync(join(cwd, CONFIG_FILE), JSON.stringify(config));
  await engine.resetCache();
  requestLog.length = 0;
  const options = { cwd, env: { ...OFFLINE_ENV, HOME: cwd }, timeout: RUN_TIMEOUT_MS, maxBuffer: 2 ** 26 };
  await promisify(execFile)(executable, args.map(String), options);
  const toolTtftMs = parseMedianTtftMs(readFileSync(join(cwd, reportFile), 'utf8'));
  rmSync(cwd, { recursive: true });
  // Excludes probe requests, which have a shorter output.
  const completed = requestLog.filter(({ tokens }) => tokens.output === OUTPUT_TOKENS);
  if (completed.length < REQUEST_COUNT) {
    throw new Error(`Expected ${REQUEST_COUNT} completed requests from ${executable}, got ${completed.length}.`);
  }
  const computedTokens = computeMedian(completed.map(({ tokens }) => tokens.prompt - tokens.reused));
  return { toolTtftMs, computedTokens, serverTtftMs: computeMedian(completed.map(({ firstTokenMs }) => firstTokenMs)) };
}

console.log(`${DEFAULT_MODEL}${usesRealModel ? '' : "'s tokenizer with simulated latency"}, ${REQUEST_COUNT} sequential chats
| Prompt | Tool | Computed tokens per request | Median TTFT in the server's log | In the tool's report | Ratio to reprise bench |
|---|---|--:|--:|--:|--:|`);
try {
  for (const shape of PROMPT_SHAPES) {
    let referenceMs: number | undefined;
    for (const [toolName, createRun] of Object.entries(TOOLS)) {
      const { toolTtftMs, computedTokens, serverTtftMs } = await runTool(createRun(shape));
      referenceMs ??= toolTtftMs;
      const times = [serverTtftMs, toolTtftMs].map((ms) => `${ms.toFixed(1)} ms`);
      printMarkdownRow([shape.name, toolName, computedTokens, ...times, (toolTtftMs / referenceMs).toFixed(2)]);
    }
  }
} finally {
  await server.close();
}
