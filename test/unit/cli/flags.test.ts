import { spawnSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { Command } from 'commander';
import { describe, expect, it } from 'vitest';
import { ProgressDisplay } from '../../../src/cli/progress-display.ts';
import { SetupError } from '../../../src/common/errors.ts';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { addServeFlags, readServeFlags } from '../../../src/server/config/flags.ts';
import { LLAMA_CPP_FLAGS, OLLAMA_FLAGS } from '../../../src/server/config/foreign-flags/llama-cpp-flags.ts';
import { VLLM_FLAGS } from '../../../src/server/config/foreign-flags/vllm-flags.ts';

function parseFlags(line, env = {}) {
  const command = addServeFlags(new Command())
    .exitOverride()
    .configureOutput({ writeErr() {} });
  return readServeFlags(command.parse(line.split(' ').filter(Boolean), { from: 'user' }), env);
}

describe('flags', () => {
  it('omits settings that are not given', () => {
    expect(parseFlags('', { REPRISE_PORT: '' })).toEqual({ runner: {} });
  });

  it('splits flags into server and runner options', () => {
    expect(
      parseFlags('org/model --port 0 --no-prefix-cache --allowed-hosts a.example,b --dtype f32 --threads 2'),
    ).toEqual({
      model: 'org/model',
      port: 0,
      prefixCache: false,
      allowedHosts: ['a.example', 'b'],
      runner: { dtype: 'f32', threads: 2 },
    });
  });

  it('reads variables, which flags override', () => {
    const env = { REPRISE_MODEL: 'm\r', REPRISE_PORT: 'tcp://x', REPRISE_MAX_QUEUE: '5\r', REPRISE_KV_MEMORY: '1GiB' };
    expect(parseFlags('--port 1', env)).toEqual({
      model: 'm',
      port: 1,
      maxQueue: 5,
      runner: { kvMemoryBytes: 2 ** 30 },
    });
    expect(parseFlags('n --port 1 --kv-tokens 64', env)).toEqual({
      model: 'n',
      port: 1,
      maxQueue: 5,
      runner: { kvTokens: 64 },
    });
  });

  it.each([
    ['0', false],
    ['false', false],
    ['OFF', false],
    ['1', true],
    ['True', true],
  ])('reads a switch set to %s', (text, value) => {
    expect(parseFlags('', { REPRISE_PREFIX_CACHE: text }).prefixCache).toBe(value);
    expect(parseFlags('', { REPRISE_NO_SPECULATION: text }).speculation).toBe(!value);
  });

  it.each([
    ['4GiB', 4 * 2 ** 30],
    ['1.5g', 1.5 * 2 ** 30],
    ['512Mi', 2 ** 29],
    ['2GB', 2e9],
  ])('reads the size %s', (text, bytes) => {
    expect(parseFlags(`--kv-memory ${text}`).runner.kvMemoryBytes).toBe(bytes);
  });

  it.each([
    ['--port 70000', {}, /^--port must be an integer from 0 to 65535, not "70000"/],
    ['--kv-memory 4', {}, /--kv-memory must be a size/],
    ['--device tpu', {}, /one of auto, cpu, cuda, webgpu/],
    ['--chat-template missing.jinja', {}, /path of a file/],
    ['--template-date 2027-02-30', {}, /YYYY-MM-DD/],
    ['--kv-memory 1G --kv-tokens 9', {}, /not both/],
    ['', { REPRISE_THREADS: '0' }, /^REPRISE_THREADS must be/],
    ['', { REPRISE_NO_PREFIX_CACHE: 'maybe' }, /^REPRISE_NO_PREFIX_CACHE must be/],
  ])('rejects %j %j', (line, env, message) => {
    expect(() => parseFlags(line, env)).toThrow(SetupError);
    expect(() => parseFlags(line, env)).toThrow(message);
  });

  it.each([
    ['--fused-kernels', { REPRISE_FUSED_KERNELS: '0' }, true],
    ['--no-fused-kernels', { REPRISE_FUSED_KERNELS: '1' }, false],
    ['', { REPRISE_FUSED_KERNELS: '1' }, true],
    ['', { REPRISE_FUSED_KERNELS: '0' }, false],
    ['', { REPRISE_NO_FUSED_KERNELS: '1' }, false],
  ])('reads both forms of the fused kernels switch: %j %j', (line, env, fusedKernels) => {
    expect(parseFlags(line, env).runner).toEqual({ fusedKernels });
  });

  it('lists every flag in the generated table of docs/configuration.md', () => {
    const manual = readFileSync(resolvePackagePath('docs/configuration.md'), 'utf8');
    for (const { flags } of addServeFlags(new Command()).options) expect(manual).toContain(`\n| \`${flags}\` |`);
    const { status, stderr } = spawnSync(process.execPath, [
      resolvePackagePath('scripts/write-flag-table.ts'),
      '--check',
    ]);
    expect({ status, stderr: String(stderr) }).toEqual({ status: 0, stderr: '' });
  });
});

describe("other servers' flags", () => {
  it.each([
    ['--port 1 --model=m --max_model_len=32K', 'm --port 1 --max-model-len 32768'],
    ['--max-model-len 25.6k --max-num-batched-tokens 1.001k', '--max-model-len 25600 --step-tokens 1001'],
    ['--max-model-len -1 --dtype bfloat16 --kv-cache-dtype fp8_e4m3', '--dtype bf16 --kv-dtype fp8'],
    [
      '--gpu_memory_utilization 0.85 --enforce-eager -q fp8',
      '--gpu-memory-fraction 0.85 --no-cuda-graphs --quantize fp8',
    ],
    ['--kv-cache-memory-bytes 2G --kv-offloading-size 1.5', '--kv-memory 2GiB --host-cache 1.5GiB'],
    ['--no-enable-prefix-caching --disable-log-requests', '--no-prefix-cache --no-request-log'],
    ['-tp 1 --tool-call-parser hermes m --enable-auto-tool-choice --no-enable-lora --quantization awq', 'm'],
    [
      '--speculative-config.method qwen3_next_mtp --limit-mm-per-prompt.image=0 --speculative-config.num_speculative_tokens 2',
      '',
    ],
    ['--served-model-name a b --model m', 'm --served-model-name a b'],
    ['--served-model-name a --served-model-name b', '--served-model-name b'],
    ['m --api-key old --api-key new', 'm --api-key new'],
    ['--api-key k --trust-remote-code m', 'm --api-key k'],
    ['--served-model-name a,b m', 'm --served-model-name a,b'],
    ['--allowed-origins ["HTTPS://A.example:443/","app://b"]', '--allowed-origins https://a.example,app://b'],
    [
      '--hf_overrides.a_b.c 1k --hf-overrides.a_b.d+=x,y --hf-overrides.e=null --rope-scaling {"factor":4}',
      '--hf-overrides {"a_b":{"c":1000,"d":["x","y"]},"e":null,"rope_scaling":{"factor":4}}',
    ],
  ])('reads %s', (line, equivalentLine) => {
    expect(parseFlags(line)).toEqual(parseFlags(equivalentLine));
  });

  it('overrides variables with flags that ask for the default', () => {
    const env = { REPRISE_MAX_MODEL_LEN: '4K', REPRISE_NO_PREFIX_CACHE: '1' };
    expect(parseFlags('', env)).toEqual({ prefixCache: false, runner: { maxModelLength: 4096 } });
    expect(parseFlags('--max-model-len auto --enable-prefix-caching', env)).toEqual({ prefixCache: true, runner: {} });
  });

  it('gives every --api-key to one tenant, instead of the keys in variables', () => {
    expect(parseFlags('m --api-key=a,b c --served-model-name x y', { REPRISE_API_KEYS: 'ann:d' })).toMatchObject({
      apiKeys: ['a,b', 'c'].map((key) => ({ tenant: '', key })),
      adminKey: 'a,b',
      servedModelName: ['x', 'y'],
    });
  });

  it.each([
    ['-tp 2 --enable-lora -O3', /^-tp 2 is not .*accepted: 1.*--quantize.*\n +--enable-lora .*Merge.*\n +-O3 is not/],
    ['--kv-cache-dtype fp8_e5m2', /fp8_e5m2 is not supported \(accepted: auto, fp8/],
    ['--quantization bitsandbytes', /--quantize converts/],
    ['--speculative-config {"method":"mtp","model":"org/draft"}', /without a draft model/],
    ['--limit-mm-per-prompt.image 4 --limit-mm-per-prompt.video 0', /input is text/],
    ['-cc.pass_config.x=1', /^-cc is not supported/],
    ['-m model.gguf -c 4096', /GGUF.*\n.*--max-model-len/],
    ['--keepalive 5m', /stays loaded/],
    ['--max-model-len 1.5K', /such as 8192, 8K .* not "1.5K"/],
    ['--tool-call-parser --port 1', /--tool-call-parser needs a value/],
    ['--enforce-eager=false', /takes no value/],
    ['--port.a 1', /no dotted keys/],
    ['--hf-overrides [1]', /must be a JSON object/],
    ['--override-generation-config.temprature 1', /"temprature" is not supported. Supported: temperature/],
    ['--override-generation-config.top_p 2', /top_p must be a number/],
    ['--generation-config missing', /auto, vllm or a directory/],
    ['--revision ../../x', /--revision must be a branch/],
    ['--allowed-origins https://a.example/chat', /origins without paths/],
    ['--allowed-origins ["https://*.example"]', /origins without paths/],
    ['--api-key SECRET SECRET-2', /Put the model first/],
    ['m --api-key SECRET --trust-remote-code true', /too many arguments/],
    ['--api-key SECRET m --api-key SECRET-2', /--api-key is repeated/],
    ['m --served-model-name --port 1', /--served-model-name needs a value/],
    ['--apikey SECRET m', /unknown option '--apikey'/],
    ['--api-key=', /not empty/],
    ['--api-key --port', /needs a value/],
    ['--api-key SECRET --api-keys file', /not both/],
    ['--apikey=SECRET', /unknown option '--apikey'/],
    ['--hf-token SECRET', /Set HF_TOKEN/],
  ])('rejects %s', (line, message) => {
    expect(() => parseFlags(line)).toThrow(message);
    expect(() => parseFlags(line)).not.toThrow('SECRET');
  });

  it('defines each flag once, and recommends only flags that exist', () => {
    const ownNames = addServeFlags(new Command()).options.map(({ long }) => long);
    const foreignFlags = [...VLLM_FLAGS, ...LLAMA_CPP_FLAGS, ...OLLAMA_FLAGS];
    const allNames = [...ownNames, ...foreignFlags.flatMap(({ names }) => names)];
    expect(allNames.filter((name, index) => allNames.indexOf(name) !== index)).toEqual([]);
    expect(ownNames).toEqual(
      expect.arrayContaining(foreignFlags.flatMap(({ advice }) => advice.match(/--[\w-]+/g) ?? [])),
    );
    // A pattern that matched one of Reprise's own flags would reject it.
    const prefixes = allNames.filter((name) => name.endsWith('*')).map((name) => name.slice(0, -1));
    expect(ownNames.filter((name) => prefixes.some((prefix) => name.startsWith(prefix)))).toEqual([]);
  });
});

describe('ProgressDisplay', () => {
  function renderProgress(isTTY) {
    let output = '';
    const display = new ProgressDisplay({ isTTY, columns: 100, write: (text) => (output += text) });
    for (let doneMib = 0; doneMib <= 1000; doneMib++) {
      display.showDownload({ file: 'model.safetensors', doneBytes: doneMib * 2 ** 20, totalBytes: 1000 * 2 ** 20 });
    }
    return output;
  }

  it('renders a progress bar on a terminal', () => {
    expect(renderProgress(true)).toContain(`Downloading ${'█'.repeat(24)} 100% of 1000.0 MiB, model.safetensors`);
  });

  it('starts a new bar for a second download, even if the first was incomplete', () => {
    let output = '';
    const display = new ProgressDisplay({ isTTY: true, columns: 100, write: (text) => (output += text) });
    display.showDownload({ file: 'wheel', doneBytes: 1024, totalBytes: 4096 });
    display.showDownload({ file: 'model', doneBytes: 2048, totalBytes: 2048 });
    expect(output).toMatch(/25% of 4.0 KiB, wheel.*100% of 2.0 KiB, model/s);
  });

  it.each([
    [true, /100% of 2.0 KiB, model.*Loading +█{12}░{12} 50% of 2.0 KiB/s],
    [false, /^Downloading 100% of 2.0 KiB, model\n$/],
  ])('renders a bar for the load only on a terminal (isTTY: %s)', (isTTY, expected) => {
    let output = '';
    const display = new ProgressDisplay({ isTTY, columns: 100, write: (text) => (output += text) });
    display.showDownload({ file: 'model', doneBytes: 2048, totalBytes: 2048 });
    display.showLoad({ doneBytes: 1024, totalBytes: 2048 });
    display.stop();
    expect(output).toMatch(expected);
  });

  it('prints a line for every 10% when the stream is not a terminal', () => {
    const lines = Array.from(
      { length: 11 },
      (_, index) => `Downloading ${index * 10}% of 1000.0 MiB, model.safetensors\n`,
    );
    expect(renderProgress(false)).toBe(lines.join(''));
  });
});
