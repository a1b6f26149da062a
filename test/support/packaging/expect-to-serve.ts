import { expect } from 'vitest';
import { runProgram } from '../serve-process.ts';
import { buildChatRequest } from '../test-server.ts';

/** Sends requests that reach the engine, tokenizer and grammar threads. Returns the server's standard error. */
export async function expectCommandToServe(command, model, spawnOptions) {
  const run = runProgram(command, ['serve', model, '--port', '0', '--kv-tokens', '2048'], spawnOptions);
  const server = await run.waitUntilReady();
  const sendChat = () =>
    server.postJson('/v1/chat/completions', buildChatRequest('Once upon a time', { max_tokens: 8, temperature: 0 }));
  const [cold, warm] = [await sendChat(), await sendChat()];
  expect(warm.choices).toEqual(cold.choices);
  expect(warm.usage.prompt_tokens_details.cached_tokens).toBe(cold.usage.prompt_tokens - 1);
  const response_format = { type: 'json_schema', json_schema: { schema: { enum: ['yes'] } } };
  const { choices } = await server.postJson('/v1/chat/completions', buildChatRequest('Well?', { response_format }));
  expect(JSON.parse(choices[0].message.content)).toBe('yes');
  run.child.kill('SIGTERM');
  const { status, stderr } = await run.exited;
  expect(status).toBe(0);
  return stderr;
}
