// Cold and warm TTFT through the HTTP API, and cold prefill throughput relative to the linear kernel alone.
import { availableParallelism } from 'node:os';
import { readModelSpec } from '../src/model/read-model-spec.ts';
import { loadAddon } from '../src/native/addon.ts';
import { startServer } from '../src/server/start-server.ts';
import { StreamingClient } from '../src/tools/bench/index.ts';
import {
  createNativeLinearBenchmark,
  createOrtMatMulBenchmark,
  type LinearBenchmark,
} from './support/linear-benchmark.ts';
import { createSegment, measureTtftMs } from './support/prompts.ts';
import { computeStepFlops, countWeights, ensureSyntheticModel, listLinearLayers } from './support/synthetic-model.ts';
import { computeMedian, measureMedianMs } from './support/timing.ts';

const PREFIX_TOKENS = 4096;
const NEW_TOKENS = 32;
const ROW_COUNT = 512;
const ROUND_COUNT = 5;

const model = ensureSyntheticModel('SmolLM2-135M');
const spec = readModelSpec(model);
const addon = loadAddon();
const kernels = addon.kernelSets[0]!;
const threads = availableParallelism();
const linearFlops = 2 * ROW_COUNT * countWeights(listLinearLayers(spec));

async function measureGflops(benchmark: LinearBenchmark): Promise<number> {
  return linearFlops / (await measureMedianMs(benchmark.prepareRun(ROW_COUNT))) / 1e6;
}

const matMul = await createOrtMatMulBenchmark(spec, threads);
const matMulGflops = await measureGflops(matMul);
await matMul.close();

const linear = createNativeLinearBenchmark(spec, { addon, kernels, threads, weightFormat: 'bf16', kvFormat: 'bf16' });
const server = await startServer({ model, port: 0, runner: { device: 'cpu' } });
const client = new StreamingClient({ url: server.url, model: 'any' });

const coldTtftsMs: number[] = [];
const warmTtftsMs: number[] = [];
const gflopsSamples: number[] = [];
for (let round = 0; round < ROUND_COUNT; round++) {
  const prefix = createSegment(1000 + round, PREFIX_TOKENS);
  const createPrompt = (suffixId: number) => [...prefix, ...createSegment(2000 + suffixId, NEW_TOKENS)];
  gflopsSamples.push(await measureGflops(linear));
  coldTtftsMs.push(await measureTtftMs(client, createPrompt(0), 0));
  for (const suffixId of [1, 2, 3])
    warmTtftsMs.push(await measureTtftMs(client, createPrompt(suffixId), PREFIX_TOKENS));
}
await client.close();
await server.close();

const coldMs = computeMedian(coldTtftsMs);
const warmMs = computeMedian(warmTtftsMs);
const linearGflops = computeMedian(gflopsSamples);
const prefillGflops = computeStepFlops(spec, 0, PREFIX_TOKENS + NEW_TOKENS) / coldMs / 1e6;
console.log(`SmolLM2-135M's shape, bf16, ${kernels.name} kernels, ${threads} threads, medians of ${ROUND_COUNT} rounds
TTFT, ${PREFIX_TOKENS} + ${NEW_TOKENS} tokens: cold ${coldMs.toFixed(0)} ms, warm ${warmMs.toFixed(1)} ms
  warm is ${(coldMs / warmMs).toFixed(0)} times lower (target: 50)
Cold prefill, attention included: ${prefillGflops.toFixed(0)} GFLOP/s
  ${((100 * prefillGflops) / linearGflops).toFixed(0)}% of the linear kernel alone (target: 60%)
Linear kernel alone, ${ROW_COUNT} rows: ${linearGflops.toFixed(0)} GFLOP/s
  ${(linearGflops / matMulGflops).toFixed(2)} times ONNX Runtime's f32 MatMul at ${matMulGflops.toFixed(0)} GFLOP/s (target: above 1)`);
