import { execFile, execFileSync } from 'node:child_process';
import { readdirSync, readFileSync } from 'node:fs';
import { promisify } from 'node:util';
import { expect, test } from 'vitest';
import { readServerOptions } from '../../../src/server/library/read-options.ts';
import { readCodeBlocks } from '../../support/docs-pages.ts';
import { MOCK_ID, startMockHub } from '../../support/mock-hub.ts';
import { runServe } from '../../support/serve-process.ts';
import { startTestServer } from '../../support/test-server.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

/** The page has a `reprise serve` command and then a `curl` command for each server. */
const commands = readCodeBlocks('migration').map(({ code }) => code);

/** Returns the arguments after the model, as a shell splits them. */
function splitServeFlags(command) {
  const output = execFileSync('sh', ['-c', `reprise() { printf '%s\\0' "$@"; }\n${command}`], { encoding: 'utf8' });
  return output.split('\0').slice(2, -1);
}

async function runCurl(command, url) {
  const localCommand = command.replace(/http:\/\/127\.0\.0\.1:\d+/, `--noproxy '*' ${url}`);
  const body = JSON.parse((await promisify(execFile)('sh', ['-c', localCommand])).stdout);
  expect(body.error).toBeUndefined();
  return body;
}

const TEST_FLAGS = ['--port', '0', '--device', 'cpu', '--threads', '1'];

test("the migration page's commands for vLLM run, and the key is never shown", async () => {
  expect(commands).toHaveLength(6);
  const hub = await startMockHub(writeTinyCheckpoint('qwen3'));
  const config = { ...JSON.parse(hub.files.get('config.json')), max_position_embeddings: 40_960 };
  hub.files.set('config.json', Buffer.from(JSON.stringify(config)));
  const downloadDirectory = createTempDirectory();
  const flags = [MOCK_ID, ...splitServeFlags(commands[0]), ...TEST_FLAGS, '--download-dir', downloadDirectory];
  const run = runServe(flags, { ...hub.env, REPRISE_KV_TOKENS: '32K' });
  const { url } = await run.waitUntilReady();
  expect(readdirSync(downloadDirectory)).toContain('models--owner--tiny');
  expect((await runCurl(commands[1], url)).choices[0].message.content).toMatch(/^(yes|no)$/);

  const commandLine = process.platform === 'linux' && readFileSync(`/proc/${run.child.pid}/cmdline`, 'utf8');
  run.child.kill('SIGTERM');
  const output = await run.exited;
  expect(output.stdout).toMatch(/Model +qwen3, up to 32,768 .*Not needed: --trust-remote-code/s);
  expect(JSON.stringify([output, commandLine])).not.toContain('token-abc');
});

// In this process and with a fake runner, which saves most of a start-up.
test.each([
  ['llama.cpp', 2, (body) => body.choices[0].text],
  ['Ollama', 4, (body) => JSON.parse(body.message.content)],
])("the migration page's commands for %s run", async (_, commandIndex, getContent) => {
  const flags = [...splitServeFlags(commands[commandIndex]), ...TEST_FLAGS];
  const server = await startTestServer(readServerOptions({ model: writeTinyCheckpoint('llama'), flags }));
  expect(getContent(await runCurl(commands[commandIndex + 1], server.url))).toMatch(/^(yes|no)$/);
});
