import { Command } from 'commander';
import { addServeFlags, readServeFlags } from '../../src/server/config/flags.ts';
import { readCodeBlocks, readShellCommands } from './docs-pages.ts';

export const AGENT_PAGES = ['claude-code', 'codex', 'gemini-cli', 'opencode'];

/** Parses `docs/agents/<name>.md`. `configFile.path` is relative to the home directory. */
export function readAgentPage(name) {
  const page = `agents/${name}`;
  const [serveCommand, installCommand, ...agentCommands] = readShellCommands(page);
  const serveArguments = /^reprise serve (.*)/.exec(serveCommand)[1].split(' ');
  const command = addServeFlags(new Command()).exitOverride().parse(serveArguments, { from: 'user' });
  const blocks = readCodeBlocks(page);
  const { code, precedingText } = blocks.find(({ language }) => language !== 'sh');
  return {
    serverOptions: readServeFlags(command, {}),
    version: /tested with version ([\d.]+\d)/.exec(blocks[0].precedingText)[1],
    installCommand,
    configFile: { path: /`~\/(.*?)`/.exec(precedingText)[1], text: code },
    agentCommands,
  };
}
