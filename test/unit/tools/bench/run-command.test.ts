import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Command } from 'commander';
import { beforeEach, describe, expect, it, vi } from 'vitest';
import { addBenchCommand } from '../../../../src/cli/bench-command.ts';
import { startMockServer } from '../../../support/bench/mock-server.ts';

const SMALL_RUN_FLAGS = '--repeats 1 --requests 2 --new-tokens 8 --prefix-tokens 20,40'.split(' ');
let directory;
const getPath = (file) => join(directory, file);
const readOutput = (file) => readFileSync(getPath(file), 'utf8');
const getConsoleOutput = (stream) => console[stream].mock.calls.join('\n');

beforeEach(() => {
  directory = mkdtempSync(join(tmpdir(), 'reprise-bench-'));
  for (const stream of ['log', 'error']) vi.spyOn(console, stream).mockImplementation(() => {});
  return () => {
    vi.restoreAllMocks();
    rmSync(directory, { recursive: true });
  };
});

function runBenchCli(...flags) {
  const program = new Command().exitOverride().configureOutput({ writeErr() {} });
  addBenchCommand(program);
  return program.parseAsync(['bench', ...flags], { from: 'user' });
}

describe('reprise bench', () => {
  it('reports the standard suite in every format, and escapes server-supplied text', async () => {
    const [server, baseline] = [await startMockServer(), await startMockServer({ model: '<script>alert(1)</script>' })];
    const outputs = ['--json', getPath('new/a.json'), '--html', getPath('a.html'), '--svg', getPath('a.svg')];
    await runBenchCli(
      '--url',
      server.url,
      '--peer',
      baseline.url,
      '--peer-name',
      '<b>&\u001b',
      ...SMALL_RUN_FLAGS,
      ...outputs,
    );

    const workloads = new Set(JSON.parse(readOutput('new/a.json')).rows.map((row) => row.workload));
    expect([...workloads]).toEqual(['ttft', 'system-prompts', 'chat', 'documents', 'agent', 'no-sharing', 'http']);
    expect(getConsoleOutput('log')).toMatch(/^ttft warm 40 .* median TTFT .* [\d.]+x /m);
    expect(getConsoleOutput('error')).toMatch(/^\[1\/\d+\] ttft cold 20 on server: /);
    expect(readOutput('a.html').match(/<svg /g)).toHaveLength(4);
    expect(readOutput('a.html')).toContain('&#60;script&#62;alert(1)');
    for (const file of ['a.html', 'a.svg'])
      expect(readOutput(file)).not.toMatch(/<script|<b>|src=|href=|NaN|undefined/);
    for (const output of [getConsoleOutput('log'), readOutput('a.html'), readOutput('a.svg')])
      expect(output).not.toContain('\u001b');
  });

  it('merges runs, and draws bars in proportion to the ratios', async () => {
    const servers = ['--url', (await startMockServer()).url, '--peer', (await startMockServer()).url];
    for (const [workload, baselineMs] of Object.entries({ unshared: 600, 'decode-short': 150 })) {
      await runBenchCli(...servers, ...SMALL_RUN_FLAGS, '--workload', workload, '--json', getPath(workload));
      const results = JSON.parse(readOutput(workload));
      results.rows[0].server.medianMs = 100;
      results.rows[0].peer.medianMs = baselineMs;
      writeFileSync(getPath(workload), `\ufeff${JSON.stringify(results)}`);
    }
    await runBenchCli('--merge', getPath('unshared'), getPath('decode-short'), '--svg', getPath('ratios.svg'));

    const bars = [...readOutput('ratios.svg').matchAll(/<rect .* width="([\d.]+)".*\n.*>([\d.]+x)</g)];
    expect(bars.map((bar) => bar[2])).toEqual(['6x', '1.5x']);
    expect(bars[0][1] / bars[1][1]).toBeCloseTo(4);
  });

  it('keeps the finished rows when a later request is rejected', async () => {
    const { url } = await startMockServer({
      beforeResponse: (body, response) => body.max_tokens === 128 && response.writeHead(400).end(),
    });
    const run = runBenchCli(
      '--url',
      url,
      ...SMALL_RUN_FLAGS,
      '--workload',
      'unshared,decode-short',
      '--json',
      getPath('a.json'),
    );
    await expect(run).rejects.toThrow('rejected with HTTP 400');
    expect(JSON.parse(readOutput('a.json')).rows.map((row) => row.workload)).toEqual(['unshared']);
  });

  it('fails after the report if a row is not valid', async () => {
    const { url } = await startMockServer({ maxOutputTokens: 1 });
    await expect(runBenchCli('--url', url, ...SMALL_RUN_FLAGS, '--workload', 'unshared')).rejects.toThrow('not valid');
    expect(getConsoleOutput('log')).toContain('Fault in unshared on server: 2 of 2 responses had the wrong length');
  });

  it('names a file that cannot be merged', async () => {
    writeFileSync(getPath('other.json'), '{"version": 1, "rows": [{}]}');
    await expect(runBenchCli('--merge', getPath('other.json'))).rejects.toThrow(
      /other\.json as the output of.*\/rows\/0/,
    );
  });

  it.each([
    ['--repeats 0', /integer from 1/],
    ['--prefix-tokens 10,1k', /integer from 1/],
    ['--shrink 0', /integer from 1/],
    ['--rate fast', /number above 0/],
    ['--rate 2 --concurrency 2', /cannot be used with/],
    ['--workload trace', /add --trace FILE/],
    ['--svg ratios.svg', /add --peer/],
  ])('rejects %s before sending a request', async (flags, message) => {
    const { url, requests } = await startMockServer();
    await expect(runBenchCli('--url', url, ...flags.split(' '))).rejects.toThrow(message);
    expect(requests).toEqual([]);
  });
});
