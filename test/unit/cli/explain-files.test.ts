import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, expect, it, vi } from 'vitest';
import { createContentGenerator, createSystemMessage, createUserMessage } from '../../../bench/support/chat-content.ts';
import { explainFiles } from '../../../src/cli/explain-files.ts';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { MOCK_ID, startMockHub } from '../../support/mock-hub.ts';
import { runNode } from '../../support/serve-process.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const model = writeTinyCheckpoint('llama');
const directory = createTempDirectory();
const { generateProse, generateQuestion } = createContentGenerator(13);
const rules = generateProse(600);
const createChat = (prefix = '') => ({
  messages: [createSystemMessage(prefix + rules), createUserMessage(generateQuestion())],
});
const toJsonLines = (bodies, lineEnding = '\n') => bodies.map((body) => JSON.stringify(body) + lineEnding).join('');

function writeInputFile(name, content) {
  writeFileSync(
    join(directory, name),
    typeof content === 'object' && !Buffer.isBuffer(content) ? JSON.stringify(content, null, 2) : content,
  );
  return join(directory, name);
}

afterEach(() => vi.restoreAllMocks());

async function getReport(paths, flags) {
  const log = vi.spyOn(console, 'log').mockImplementation(() => {});
  await explainFiles(paths, model, { json: true, ...flags });
  return JSON.parse(log.mock.lastCall[0]);
}

it('exits with 1 below --min-hit-rate, prints the cause, and downloads no weights', async () => {
  const hub = await startMockHub(model);
  const files = ['02', '47'].map((second) =>
    writeInputFile(`${second}.json`, createChat(`\u001b[2J\u009b 09:15:${second}\n`)),
  );
  const command = [
    resolvePackagePath('src/cli/main.ts'),
    'explain',
    ...files,
    '--model',
    MOCK_ID,
    '--min-hit-rate',
    '0.8',
  ];
  const { status, stdout, stderr } = await runNode(command, { ...hub.env, HF_HUB_OFFLINE: '' }).exited;
  expect([status, stderr]).toEqual([1, expect.stringMatching(/The hit rate, \d\.\d%, is under --min-hit-rate 0.8/)]);
  expect(stdout).toMatch(
    /timestamp: .*47.json lost \d+ tokens against .*02.json\n {2}where +the system prompt: message 0, offset 12 /,
  );
  expect(stdout).toContain('\\u001b[2J\\u{9b} 09:15:"\n  earlier  "02\\n');
  expect(hub.requests.filter(({ path }) => path.endsWith('.safetensors'))).toEqual([]);
});

it('reports hits for the same prefix in every dialect', async () => {
  const bodies = [
    createChat(),
    { system: rules, messages: [createUserMessage(generateQuestion())] },
    { instructions: rules, input: generateQuestion() },
    { systemInstruction: { parts: [{ text: rules }] }, contents: [{ parts: [{ text: generateQuestion() }] }] },
  ];
  const { totals, causes, warmHitRate } = await getReport([writeInputFile('all.jsonl', toJsonLines(bodies))], {
    minHitRate: 0.8,
  });
  expect([totals.byReason.hit, causes]).toEqual([3, []]);
  expect(warmHitRate).toBeGreaterThan(totals.hitRate);
});

it('ranks causes, isolates tenants, and reads JSON Lines, arrays, BOMs and CRLF', async () => {
  const createShortChat = (separator) => ({
    messages: [createSystemMessage(`Rules:${separator}${rules.slice(0, 100).toUpperCase()}`), createUserMessage('Hi')],
  });
  const bodies = [
    createShortChat(' '),
    createShortChat('  '),
    createChat('09:15 '),
    createChat('09:16 '),
    { tenant: 'b', body: createChat('09:17 ') },
  ];
  const baseline = await getReport([writeInputFile('log.jsonl', toJsonLines(bodies))]);
  expect(baseline.causes).toMatchObject([
    { cause: 'timestamp', requests: 1, example: join(directory, 'log.jsonl, line 4') },
    { cause: 'whitespace' },
  ]);
  for (const content of [`\ufeff${toJsonLines(bodies, '\r\n\r\n')}`, bodies]) {
    expect((await getReport([writeInputFile('other.json', content)])).totals).toEqual(baseline.totals);
  }
});

it.each([
  [
    'a malformed line',
    `${toJsonLines([createChat(), createChat()])}{"messages": [\n`,
    'bad.jsonl, line 3: not valid JSON',
  ],
  ['a line that is not a request', toJsonLines([createChat(), { id: 1 }]), 'bad.jsonl, line 2: A request body needs'],
  ['an invalid item', [createChat(), { messages: 'Hi' }], "bad.jsonl: item 2: 'messages'"],
  ['a single request', createChat(), 'nothing to compare'],
  ['an empty file', '\n', 'is empty'],
])('rejects %s', async (_, content, message) => {
  await expect(getReport([writeInputFile('bad.jsonl', content)])).rejects.toThrow(message);
});
