// Starts the servers that the suites test, and makes their HTTP calls.
import assert from 'node:assert/strict';
import { assertKernelSet, findSelfTestFailures } from '../../../bench/gpu/kernel-sets.ts';
import { startServerProcess } from '../../../bench/gpu/server-process.ts';
import { readMetrics } from '../../../bench/support/read-metrics.ts';
import { TOP_LOGPROB_COUNT } from './divergence.ts';
import { cpuThreadCount, device, modelDirectory } from './settings.ts';

const REQUEST_TIMEOUT_MS = 120_000;
/** So that the default kernels are those that no flag selects. An empty variable counts as unset. */
const SERVER_ENV = { REPRISE_FUSED_KERNELS: '' };

function createClient(url) {
  async function post(path, body, signal) {
    const response = await fetch(url + path, {
      method: 'POST',
      headers: { 'content-type': 'application/json' },
      body: JSON.stringify(body),
      signal: AbortSignal.any([AbortSignal.timeout(REQUEST_TIMEOUT_MS), ...(signal ? [signal] : [])]),
    });
    if (!response.ok) throw new Error(`POST ${path} returned ${response.status}: ${await response.text()}`);
    return response;
  }
  const postJson = async (path, body) => (await post(path, body)).json();

  /** Greedy, with the top logprobs of each position. `prompt` is token ids, or a list of such prompts. */
  async function complete(prompt, fields) {
    const defaults = { max_tokens: 1, temperature: 0, ignore_eos: true, logprobs: TOP_LOGPROB_COUNT };
    const { choices, usage } = await postJson('/v1/completions', { prompt, ...defaults, ...fields });
    const outputs = choices.map(({ logprobs }) => ({ tokens: logprobs.tokens, rows: logprobs.top_logprobs }));
    return { ...outputs[0], outputs, cachedTokenCount: usage.prompt_tokens_details.cached_tokens };
  }
  return { post, postJson, complete, readMetrics: () => readMetrics(url, 'unused') };
}

async function startServer(label, flags, options) {
  const allFlags = ['--no-request-log', '--threads', cpuThreadCount, ...flags];
  const server = await startServerProcess({ directory: modelDirectory, flags: allFlags, env: SERVER_ENV, ...options });
  const details = server.startupLines
    .filter((line) => /^(Device|Note) /.test(line))
    .map((line) => line.replace(/^\w+ +/, ''));
  console.log(`${label}: ready in ${server.loadSeconds.toFixed(1)} s. ${details.join('; ')}`);
  return { ...server, ...createClient(server.url) };
}

/** `options` are those of startServerProcess. */
export function startDeviceServer(kernelSet, flags, options) {
  const kernelFlags = kernelSet.fusedKernels ? [] : ['--no-fused-kernels'];
  // A default host tier would serve the prefixes that the suites evict on purpose. `flags` can turn it on.
  return startServer(kernelSet.name, ['--device', device, '--host-cache', 'off', ...kernelFlags, ...flags], options);
}

export const startReferenceServer = (flags) =>
  startServer('reference', ['--device', 'cpu', '--dtype', 'f32', ...flags]);

/** Suites call it last, so that a kernel fallback fails them only after their measurements are printed. */
export function assertIntendedKernels({ description }, kernelSet) {
  assertKernelSet(description, device, kernelSet);
  assert.deepEqual(findSelfTestFailures(description), []);
}
