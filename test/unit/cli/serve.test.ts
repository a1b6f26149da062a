import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { describe, expect, it } from 'vitest';
import { postChat, WIRE_FORMATS } from '../../../bench/support/wire-formats.ts';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { MOCK_ID, startMockHub } from '../../support/mock-hub.ts';
import { runNode, runServe } from '../../support/serve-process.ts';
import { buildChatRequest, collectChunks, END_OF_TURN_TOKEN, toByteTokens } from '../../support/test-server.ts';
import { createTempDirectory, TINY_MODELS, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const FATAL_TOKEN = 300;
const toFileUrlLiteral = (path) => JSON.stringify(pathToFileURL(resolvePackagePath(path)));

/** Runs `serve` with a slow runner that generates `output`. `beforeStep` is source code to run in the engine thread. */
function serveScripted(beforeStep = '', output = 'Hello') {
  const directory = createTempDirectory();
  const runner = {
    vocabularySize: TINY_MODELS.llama.vocab_size,
    script: toByteTokens(output),
    endToken: END_OF_TURN_TOKEN,
    delayMs: 100,
  };
  const options = {
    model: writeTinyCheckpoint('llama'),
    port: 0,
    speculation: false,
    runner,
    runnerModule: join(directory, 'runner.mjs'),
  };
  writeFileSync(
    options.runnerModule,
    `import { createScriptedRunner } from ${toFileUrlLiteral('test/support/scripted-runner.ts')};
    export function loadRunner(options) {
      const runner = createScriptedRunner(options);
      const submit = (batch) => { ${beforeStep}; runner.submit(batch); };
      return { runner: { ...runner, submit }, description: { device: 'cpu', kvBytes: 0, notes: [] } };
    }`,
  );
  const main = `import { serve } from ${toFileUrlLiteral('src/cli/serve-command.ts')}; await serve(${JSON.stringify(options)});`;
  writeFileSync(join(directory, 'main.mjs'), main);
  return runNode([join(directory, 'main.mjs')]);
}

describe('reprise serve', () => {
  it('downloads a model, prints a working curl command, and logs no prompt', async () => {
    const hub = await startMockHub(writeTinyCheckpoint('llama'));
    const run = runServe([MOCK_ID, '--port', '0', '--kernels', 'portable'], { ...hub.env, REPRISE_KV_TOKENS: '1024' });
    const server = await run.waitUntilReady();
    expect(server.runCurlLine()).toMatchObject({ object: 'chat.completion', model: MOCK_ID });
    await server.postJson('/v1/chat/completions', buildChatRequest('SECRET', { max_tokens: 1 }));
    run.child.kill('SIGINT');
    const { status, stdout, stderr } = await run.exited;
    expect(status).toBe(0);
    expect(stderr).toMatch(/^Downloading 100% of/m);
    expect(stdout).toMatch(/^Device +cpu, \w+, portable kernels.*\nCache +1,024 tokens/m);
    expect(stdout + stderr).not.toContain('SECRET');
  });

  it('prints a text completion command for a model without a chat template, unless --chat-template is set', async () => {
    const model = writeTinyCheckpoint('llama');
    const configPath = join(model, 'tokenizer_config.json');
    const { chat_template, ...config } = JSON.parse(readFileSync(configPath, 'utf8'));
    writeFileSync(configPath, JSON.stringify(config));
    const templatePath = join(createTempDirectory(), 'chat.jinja');
    writeFileSync(templatePath, chat_template);
    const getCurlObjectType = async (...flags) =>
      (await runServe([model, '--port', '0', ...flags]).waitUntilReady()).runCurlLine().object;
    expect(await Promise.all([getCurlObjectType(), getCurlObjectType('--chat-template', templatePath)])).toEqual([
      'text_completion',
      'chat.completion',
    ]);
  });

  it('reports a busy port in one line, before any request to the Hub', async () => {
    const hub = await startMockHub(createTempDirectory());
    const { status, stderr } = await runServe([MOCK_ID, '--port', new URL(hub.url).port], hub.env).exited;
    expect([status, stderr]).toEqual([1, expect.stringMatching(/^error: .*port is in use.*--port\.\n$/)]);
    expect(hub.requests).toEqual([]);
  });

  it.each([
    [['--port', 'http'], /^error: --port must be .*\n$/],
    [['--frobnicate'], /^error: unknown option .*\n$/],
    [['no-such-model', '--port', '0'], /^error: .*no-such-model.*\n$/],
  ])('rejects %j with a one-line error', async (flags, expectedError) => {
    expect(await runServe(flags).exited).toEqual({
      status: 1,
      stdout: '',
      stderr: expect.stringMatching(expectedError),
    });
  });

  it('finishes an open stream after SIGTERM, then exits with 0', async () => {
    const run = serveScripted();
    const stream = await (await run.waitUntilReady()).client.chat.completions.create(
      buildChatRequest('Hi', { stream: true }),
    );
    run.child.kill('SIGTERM');
    expect((await collectChunks(stream)).map(({ choices }) => choices[0].delta.content).join('')).toBe('Hello');
    expect((await run.exited).status).toBe(0);
  });

  it('fails open requests and exits with 1 when the engine crashes', async () => {
    const run = serveScripted(
      `if (batch.sequences.some(({ tokens }) => tokens[0] === ${FATAL_TOKEN})) process.exit(3)`,
      'la '.repeat(600),
    );
    const { url, client } = await run.waitUntilReady();
    const chat = { turns: ['Hi'], maxTokens: 2000, stream: true };
    const streams = await Promise.all(Object.keys(WIRE_FORMATS).map((dialect) => postChat(url, dialect, chat)));
    const response = client.completions.create({ prompt: [FATAL_TOKEN] });
    await expect(response).rejects.toMatchObject({ status: 500, code: 'engine_failed' });
    for (const stream of streams) expect(await stream.text()).toMatch(/"message":"The engine stopped/);
    expect(await run.exited).toMatchObject({ status: 1, stderr: expect.stringContaining('The engine stopped') });
  });
});
