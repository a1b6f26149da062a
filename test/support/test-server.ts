import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, vi } from 'vitest';
import { resolvePackagePath } from '../../src/common/package-path.ts';
import { startServer } from '../../src/server/start-server.ts';
import { createFakeRunner } from './fake-runner.ts';
import { afterEachFile } from './file-hooks.ts';
import { startLocalEngine } from './local-engine.ts';
import { createScriptedRunner } from './scripted-runner.ts';
import './server/response-validation.ts';
import { createTestClient } from './test-client.ts';
import { TINY_MODELS, writeTinyCheckpoint } from './tiny-models.ts';

export { createTestClient };

/** The tiny models encode byte `b` as token `b`, and end a turn with this token. */
export const END_OF_TURN_TOKEN = 258;
export const MINUTE_MS = 60_000;
export const toByteTokens = (text) => [...Buffer.from(text)];
export const buildChatRequest = (content, fields) => ({
  model: 'any',
  messages: [{ role: 'user', content }],
  ...fields,
});
/** For `chatTemplatePath`: a template with `<tool_call>` tools and `<think>` reasoning. */
export const AGENT_TEMPLATE = resolvePackagePath('test/fixtures/text/qwen3/chat_template.jinja');
/** A tool call in the syntax of `AGENT_TEMPLATE`. */
export const formatToolCall = (name, json) => `<tool_call>\n{"name": "${name}", "arguments": ${json}}\n</tool_call>`;
export const waitUntil = (assertion) => vi.waitFor(assertion, { timeout: 20_000, interval: 5 });

export async function collectChunks(stream) {
  const chunks = [];
  for await (const chunk of stream) chunks.push(chunk);
  return chunks;
}

const servers = [];
afterEachFile(() => Promise.all(servers.splice(0).map((server) => server.close())));

/**
 * The real server, tokenizer and scheduler with a fake model. It closes when the test file ends. Accepts the options
 * of `startServer`, and:
 * - `scripted`: the model generates the argument of `server.setScriptedOutput`, instead of a hash of its context;
 * - `manual`: the engine steps only on `server.engine.step()`;
 * - `limits`: options for the fake runner;
 * - `generationConfig`: the checkpoint's generation_config.json.
 * `now` is the engine's clock too. `server.submitted` lists the requests that reached the engine.
 */
export async function startTestServer({ scripted, manual, limits, generationConfig, ...options } = {}) {
  const model = writeTinyCheckpoint('llama');
  if (generationConfig) writeFileSync(join(model, 'generation_config.json'), JSON.stringify(generationConfig));
  const runnerOptions = { vocabularySize: TINY_MODELS.llama.vocab_size, ...limits };
  const runner = scripted
    ? createScriptedRunner({ ...runnerOptions, endToken: END_OF_TURN_TOKEN })
    : createFakeRunner(runnerOptions);
  const submitted = [];
  async function startEngine(engineOptions) {
    const engine = startLocalEngine(runner, { ...engineOptions, manual, wallMs: options.now });
    const submit = engine.submit.bind(engine);
    engine.submit = (request, listener) => {
      submitted.push(request);
      return submit(request, listener);
    };
    return { engine, description: { device: 'cpu', notes: [] } };
  }
  const server = await startServer({ model, port: 0, speculation: false, startEngine, ...options });
  servers.push(server);
  return { ...server, ...createTestClient(server.url), runner, submitted, setScriptedOutput, waitUntilIdle };

  function setScriptedOutput(output) {
    runner.script = typeof output === 'string' ? toByteTokens(output) : output;
  }

  function waitUntilIdle() {
    const idle = { runningSequences: 0, waitingSequences: 0, activePages: 0 };
    return waitUntil(() => expect(server.engine.getStats()).toMatchObject(idle));
  }
}
