import { once } from 'node:events';
import fs from 'node:fs';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { beforeAll, describe, expect, it, onTestFinished } from 'vitest';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { locateModel } from '../../../src/model/locate-model.ts';
import { SERVER_DEFAULTS } from '../../../src/server/config/server-options.ts';
import { AGENT_PAGES, readAgentPage } from '../../support/agent-pages.ts';
import { runProgram } from '../../support/serve-process.ts';
import { AGENT_TEMPLATE, formatToolCall, startTestServer, waitUntil } from '../../support/test-server.ts';

const INSTALL_DIRECTORY = resolvePackagePath('build/agents');
const [NOTE, ANSWER] = ['High tide is at 06:42.', 'The notes give the tide.'];
const IMAGE_PLACEHOLDER = '[image omitted: this model reads only text]';

/** `readText` and `readImage` return a tool's name, and the name and value of its argument. */
const AGENTS = {
  'claude-code': { readText: (path) => ['Read', 'file_path', path] },
  codex: {
    readText: (path) => ['exec_command', 'cmd', `cat ${path}`],
    readImage: (path) => ['view_image', 'path', path],
  },
  // Its install scripts download and compile optional addons.
  'gemini-cli': { readText: (path) => ['read_file', 'file_path', path], ignoresScripts: true },
  opencode: { readText: (path) => ['read', 'filePath', path], imageNotice: 'does not support image input' },
};

async function runShell(script, options) {
  const { status, stdout, stderr } = await runProgram('bash', ['-ec', `exec </dev/null\n${script}`], options).exited;
  expect(status, stdout + stderr).toBe(0);
  return stdout;
}

/** Runs the page's install command at the page's version, unless that version is already installed. */
async function installAgent({ installCommand, version }, { ignoresScripts = false }) {
  const manifestPath = join(INSTALL_DIRECTORY, 'lib/node_modules', installCommand.split(' ').at(-1), 'package.json');
  if (fs.existsSync(manifestPath) && JSON.parse(fs.readFileSync(manifestPath)).version === version) return;
  const flags = `--prefix "${INSTALL_DIRECTORY}" --ignore-scripts=${ignoresScripts} --no-audit --no-fund`;
  await runShell(`${installCommand}@${version} ${flags}`);
}

/** Agents compact by the reported token counts, so this uses a real tokenizer: the default model's. */
async function startScriptedServer(serverOptions, outputs) {
  const { directory } = await locateModel(SERVER_DEFAULTS.model, { includeWeights: false });
  const config = JSON.parse(fs.readFileSync(join(directory, 'config.json')));
  const { maxModelLength } = serverOptions.runner;
  const logEntries = [];
  const server = await startTestServer({
    ...serverOptions,
    model: directory,
    port: 0,
    speculation: false,
    chatTemplatePath: AGENT_TEMPLATE,
    scripted: true,
    limits: { vocabularySize: config.vocab_size, maxModelLength, pageSize: 128, pageCount: 2048, maxBatchTokens: 8192 },
    writeLog: (line) => logEntries.push(JSON.parse(line)),
  });
  const tokenize = async (text) => [
    ...(await server.model.tokenize({ kind: 'text', text, addSpecialTokens: false }, {})),
    config.eos_token_id,
  ];
  const scripts = await Promise.all(outputs.map((output) => tokenize(`<think>\nNext.\n</think>\n\n${output}`)));
  const turns = [];
  server.runner.script = (tokens) => {
    const prompt = server.model.decodeRawText(tokens);
    // A request without tools asks for a title.
    if (!prompt.includes('"parameters"')) return scripts.at(-1);
    const script = scripts[Math.min(prompt.split('<tool_response>').length - 1, scripts.length - 1)];
    turns.push({ prompt, promptTokenCount: tokens.length, totalTokenCount: tokens.length + script.length });
    return script;
  };
  const getReusedTokenCount = ({ promptTokenCount }) =>
    logEntries.find(({ tokens }) => tokens?.prompt === promptTokenCount).tokens.reused;
  return { url: server.url, turns, logEntries, getReusedTokenCount };
}

/** A proxy that refuses and records every request, so that an agent reaches nothing but the server. */
async function startRefusingProxy() {
  const targets = [];
  const proxy = createServer(({ url }, response) => {
    targets.push(url);
    response.writeHead(403).end();
  });
  proxy.on('connect', ({ url }, socket) => {
    targets.push(url);
    socket.on('error', () => {}).end('HTTP/1.1 403 Forbidden\r\n\r\n');
  });
  await once(proxy.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => void proxy.close());
  const url = `http://127.0.0.1:${proxy.address().port}`;
  return { targets, env: { HTTP_PROXY: url, HTTPS_PROXY: url, NO_PROXY: '127.0.0.1' } };
}

function writeFile(path, data) {
  fs.mkdirSync(dirname(path), { recursive: true });
  fs.writeFileSync(path, data);
}

describe.each(AGENT_PAGES)("the commands of %s's page", (name) => {
  const page = readAgentPage(name);
  const { readText, readImage = readText, imageNotice } = AGENTS[name];
  beforeAll(() => installAgent(page, AGENTS[name]));

  it('read a file and an image, answer, and continue the session, all from the cache', async () => {
    const root = fs.realpathSync(fs.mkdtempSync(join(tmpdir(), 'reprise-agent-')));
    onTestFinished(() => fs.rmSync(root, { recursive: true, force: true }));
    const [home, project] = [join(root, 'home'), join(root, 'project')];
    const [notePath, imagePath] = [join(project, 'notes.txt'), join(project, 'chart.png')];
    const calls = [readText(notePath), readImage(imagePath)].map(([tool, argument, value]) =>
      formatToolCall(tool, `{"${argument}": ${JSON.stringify(value)}}`),
    );
    const server = await startScriptedServer(page.serverOptions, [...calls, ANSWER]);
    const proxy = await startRefusingProxy();
    const replaceUrl = (text) => text.replaceAll(`http://${SERVER_DEFAULTS.host}:${SERVER_DEFAULTS.port}`, server.url);
    writeFile(notePath, NOTE);
    writeFile(imagePath, fs.readFileSync(resolvePackagePath('docs/images/dashboard.png')));
    writeFile(join(home, page.configFile.path), replaceUrl(page.configFile.text));

    // No other variable is inherited, so no key or setting of the developer's can reach the agent.
    const env = { HOME: home, PATH: `${INSTALL_DIRECTORY}/bin:${process.env.PATH}`, ...proxy.env };
    // opencode would install its plugin SDK, which it does not need here.
    env.npm_config_offline = 'true';
    const stdout = await runShell(replaceUrl(['git init -q', ...page.agentCommands].join('\n')), { cwd: project, env });

    expect(stdout.split(ANSWER)).toHaveLength(3);
    expect(server.turns).toHaveLength(4);
    const [question, afterText, afterImage, followUp] = server.turns;
    expect(afterText.prompt).toContain(NOTE);
    for (const { prompt } of [afterImage, followUp]) expect(prompt).toContain(imageNotice ?? IMAGE_PLACEHOLDER);
    await waitUntil(() => server.getReusedTokenCount(followUp));
    // The end token has no KV. A new user message makes the template drop the reasoning after the first prompt.
    expect(server.getReusedTokenCount(afterText)).toBe(question.totalTokenCount - 1);
    if (!imageNotice) expect(server.getReusedTokenCount(afterImage)).toBe(afterText.totalTokenCount - 1);
    for (const turn of [afterImage, followUp])
      expect(server.getReusedTokenCount(turn)).toBeGreaterThanOrEqual(question.promptTokenCount);
    expect(server.logEntries.filter(({ status }) => status >= 400)).toEqual([]);
    expect(proxy.targets).toEqual([]);
  });
});
