import { execFileSync, spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { beforeAll, expect, onTestFinished, test } from 'vitest';
import { writeRandomCheckpoint } from '../../../bench/support/model/random-checkpoint.ts';
import { CUDA_PROVIDER, CUDA_WHEELS, isWheelInstalled } from '../../../src/runner/gpu/cuda/cuda-wheels.ts';
import { replayDockerfile } from '../../support/packaging/replay-dockerfile.ts';
import { createTempDirectory, TINY_MODELS } from '../../support/tiny-models.ts';

let image;
beforeAll(() => {
  const directory = createTempDirectory();
  image = replayDockerfile(directory);
  rmSync(join(directory, 'build'), { recursive: true });
});

function getSpawnOptions(env) {
  const user = process.getuid() === 0 && { uid: image.uid, gid: image.uid };
  return { cwd: image.cwd, env: { ...image.env, REPRISE_HOST: '127.0.0.1', ...env }, ...user };
}

test('the base image has the CUDA libraries that the provider links against', () => {
  const provider = image.resolvePaths(`/app/build/cuda/${CUDA_PROVIDER}`);
  const linked = execFileSync('readelf', ['-d', provider], { encoding: 'utf8' }).match(/libcu[\w.]+/g);
  const [, major] = image.base.match(/^nvidia\/cuda:(\d+)\.[\d.]+-runtime-/);
  const versioned = ['cublas', 'cublasLt', 'cudart'].map((name) => `lib${name}.so.${major}`);
  expect(linked.sort()).toEqual([...versioned, 'libcuda.so.1', 'libcurand.so.10'].sort());
});

test('the image has the provider and the pinned NVRTC, and no other wheel', () => {
  const installed = Object.keys(CUDA_WHEELS).filter((key) =>
    isWheelInstalled(CUDA_WHEELS[key], image.resolvePaths('/app/build/cuda')),
  );
  expect(installed).toEqual(['nvrtc', 'provider']);
});

test('the image installs what Node.js links against beyond the C and C++ runtimes', () => {
  const linked = execFileSync('readelf', ['-d', image.entryPoint[0]], { encoding: 'utf8' }).match(/(?<=\[)lib[^\]]+/g);
  const extraLibraries = linked.filter((name) => !/^lib(c|m|dl|pthread|gcc_s|stdc\+\+)\./.test(name));
  expect(image.packages).toEqual(expect.arrayContaining(extraLibraries.map((name) => name.replace('.so.', ''))));
});

test("the image's user is not root and can write to the volume", () => {
  expect(image.uid).toBeGreaterThan(0);
  expect(image.env.HF_HOME).toBe(image.volume);
  expect(image.env.XDG_CACHE_HOME).toBe(join(image.volume, '.cache'));
  expect(spawnSync('/bin/mkdir', [join(image.volume, 'hub')], getSpawnOptions()).status).toBe(0);
});

test('the image serves a model from the volume, and the health check passes only while the server runs', async () => {
  writeRandomCheckpoint(join(image.volume, 'tiny'), TINY_MODELS.llama);
  const [node, ...args] = [...image.entryPoint, ...image.command, 'tiny'];
  const env = { REPRISE_DEVICE: 'cpu', REPRISE_PORT: '0', REPRISE_KV_TOKENS: '2048' };
  const server = spawn(node, args, { ...getSpawnOptions(env), stdio: ['ignore', 'pipe', 'inherit'] });
  onTestFinished(() => server.kill('SIGKILL'));
  let url;
  for await (const line of createInterface(server.stdout)) {
    url = /^Ready at (\S+)/.exec(line)?.[1];
    if (url) break;
  }
  const body = JSON.stringify({ prompt: 'Hello', max_tokens: 4, ignore_eos: true });
  const headers = { 'content-type': 'application/json' };
  const response = await fetch(`${url}/v1/completions`, { method: 'POST', headers, body });
  expect((await response.json()).usage.completion_tokens).toBe(4);

  const [checkCommand, ...checkArgs] = image.healthCheck;
  const runHealthCheck = () =>
    spawnSync(checkCommand, checkArgs, getSpawnOptions({ REPRISE_PORT: new URL(url).port })).status;
  expect(runHealthCheck()).toBe(0);
  server.kill('SIGTERM');
  expect(await once(server, 'exit')).toEqual([0, null]);
  expect(runHealthCheck()).toBe(1);
});
