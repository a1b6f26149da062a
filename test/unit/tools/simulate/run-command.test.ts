import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Command } from 'commander';
import { afterAll, describe, expect, it, vi } from 'vitest';
import { addSimulateCommand } from '../../../../src/cli/simulate-command.ts';
import { createTempDirectory, EXTENDED_TINY_MODELS } from '../../../support/tiny-models.ts';

const directory = mkdtempSync(join(tmpdir(), 'reprise-simulate-'));
afterAll(() => rmSync(directory, { recursive: true }));

function writeTrace(name, prompts) {
  const lines = prompts.map(([input_length, ...hash_ids], timestamp) =>
    JSON.stringify({ timestamp, input_length, output_length: 1, hash_ids }),
  );
  writeFileSync(join(directory, name), lines.join('\n'));
  return join(directory, name);
}

/** A, B, A again, then a fork of A after its first block. B evicts A from a pool of 1,024 tokens. */
const trace = writeTrace('a<b>.jsonl', [
  [1000, 1, 2],
  [1024, 2 ** 50, 2 ** 50 + 2 ** 32],
  [1000, 1, 2],
  [976, 1, 3],
]);

async function runSimulateCli(...args) {
  const log = vi.spyOn(console, 'log').mockImplementation(() => {});
  const progress = vi.spyOn(console, 'error').mockImplementation(() => {});
  const program = new Command().exitOverride().configureOutput({ writeErr() {} });
  addSimulateCommand(program);
  try {
    await program.parseAsync(['simulate', ...args], { from: 'user' });
    return log.mock.calls.join('\n');
  } finally {
    log.mockRestore();
    progress.mockRestore();
  }
}

describe('reprise simulate', () => {
  it.each([
    ['1024', 'lru', 512 / 4000],
    ['2048', 'lru', 1512 / 4000],
    ['2048', 'learned', 1512 / 4000],
    ['1000000000000', 'learned', 1512 / 4000],
  ])('at %s tokens under %s reports the expected hit rate', async (size, eviction, hitRate) => {
    expect(
      JSON.parse(await runSimulateCli(trace, '--kv-tokens', size, '--eviction', eviction, '--json')),
    ).toMatchObject({
      hitRate,
      eviction,
      kvTokens: Number(size),
      requests: 4,
      promptTokens: 4000,
      unboundedHitRate: 1512 / 4000,
    });
  });

  it('accepts sizes with K and M suffixes, in any order', async () => {
    const { sizes } = JSON.parse(await runSimulateCli(trace, '--kv-tokens', '1.5M,2k, 1Mi,1Ki,1024', '--json'));
    expect(sizes.map(({ kvTokens }) => kvTokens)).toEqual([1024, 2000, 2 ** 20, 1_500_000]);
  });

  it('plots hit rate against size, and reports pools that are too small', async () => {
    const [html, svg] = ['out/report.html', 'out/chart.svg'].map((name) => join(directory, name));
    const text = await runSimulateCli(trace, '--kv-tokens', '512,1024,2048', '--html', html, '--svg', svg);
    const bars = text.match(/█+/g).map((bar) => bar.length);
    expect(bars).toEqual([14, 14, 40, 40]);
    expect(text).toContain('A pool of 512 tokens is too small for 4 prompts');
    expect(readFileSync(svg, 'utf8').match(/<circle/g)).toHaveLength(6);
    expect(readFileSync(html, 'utf8')).toContain('a&#60;b&#62;.jsonl: 4 requests');
  });

  it('reports the hits of each tier for every combination of sizes', async () => {
    const flags = ['--kv-tokens', '1024', '--host-cache', '1Ki,off,512', '--disk-cache', '0,1M'];
    const { sizes } = JSON.parse(await runSimulateCli(trace, ...flags, '--eviction', 'lru', '--json'));
    const summarize = ({ hitRate, poolHitRate, tiers: { host, disk } }) => [
      host.tokens,
      disk.tokens,
      4000 * poolHitRate,
      host.loadedTokens,
      disk.loadedTokens,
      4000 * hitRate,
    ];
    expect(sizes.map(summarize)).toEqual([
      [0, 0, 512, 0, 0, 512],
      [0, 1e6, 512, 0, 1000, 1512],
      [512, 0, 512, 512, 0, 1024],
      [512, 1e6, 512, 512, 488, 1512],
      [1024, 0, 512, 1000, 0, 1512],
      [1024, 1e6, 512, 1000, 0, 1512],
    ]);
    const html = join(directory, 'tiers.html');
    expect(await runSimulateCli(trace, ...flags, '--html', html)).toMatch(
      /512 +1,000,000 +37.8% +37.8% +12.8% +12.8% +512 +12.2% +488/,
    );
    expect(readFileSync(html, 'utf8')).toMatch(/by host tier size.*■ disk 0.*■ disk 1M.*From disk/s);
    expect(readFileSync(html, 'utf8')).not.toMatch(/NaN|Infinity/);
  });

  describe('with --model', () => {
    async function simulateModel(name, path, sizes, ...flags) {
      const model = createTempDirectory();
      writeFileSync(join(model, 'config.json'), JSON.stringify(EXTENDED_TINY_MODELS[name]));
      return JSON.parse(await runSimulateCli(path, '--kv-tokens', sizes, '--model', model, '--json', ...flags));
    }

    /** Three prompts share 704 tokens, which is not at an interval checkpoint. */
    function writeForkingTrace(fields) {
      const lines = [1, 2, 3].map((id) => {
        const fine_ids = Array.from({ length: 64 }, (_, index) => (index < 22 ? index : 100 * id + index));
        const hash_ids = [0, 10 * id + 1, 10 * id + 2, 10 * id + 3];
        return JSON.stringify({ timestamp: id, input_length: 2048, output_length: 0, hash_ids, fine_ids, ...fields });
      });
      writeFileSync(join(directory, 'forks.jsonl'), lines.join('\n'));
      return join(directory, 'forks.jsonl');
    }

    it.each([
      ['smollm3', {}, 704 + 704],
      ['qwen3_5', {}, 512 + 704],
      ['qwen3_5', { checkpoint_positions: [710] }, 704 + 704],
      ['gemma4', {}, 704 + 704],
      ['phi3', {}, 704 + 704],
    ])('resumes %s only where it can, for a trace with %j', async (name, fields, hitTokens) => {
      const { sizes, unboundedHitRate } = await simulateModel(name, writeForkingTrace(fields), '256,1M');
      expect([sizes[1].hitRate, unboundedHitRate]).toEqual(Array(2).fill(hitTokens / (3 * 2048)));
      expect(sizes[0].hitRate).toBeLessThan(unboundedHitRate);
      // Every layer of phi3 has a window, so any prompt fits.
      expect(sizes[0].oversizedRequests).toBe(name === 'phi3' ? 0 : 3);
    });

    it.each(['smollm3', 'qwen3_5', 'gemma4'])('loads %s from a tier that is sized in bytes', async (name) => {
      const path = writeTrace(
        'loop.jsonl',
        [1, 2, 3, 4, 1].map((id) => [1024, id, 10 + id]),
      );
      const { sizes } = await simulateModel(name, path, '1280', '--host-cache', 'off,64MiB');
      expect(sizes.map(({ hitRate }) => hitRate)).toEqual([0, 0.2]);
      expect(sizes[1].tiers.host.bytes / 2 ** 26).toBeCloseTo(0.99, 1);
    });

    it('rejects a checkpoint position outside the prompt', async () => {
      const path = writeForkingTrace({ checkpoint_positions: [2049] });
      await expect(simulateModel('qwen3_5', path, '1M')).rejects.toThrow('"checkpoint_positions" must be an array');
    });
  });

  it('plots a trace with no reuse', async () => {
    const svg = join(directory, 'flat.svg');
    const text = await runSimulateCli(writeTrace('flat.jsonl', [[10, 1]]), '--kv-tokens', '128,256', '--svg', svg);
    expect(text + readFileSync(svg, 'utf8')).not.toMatch(/NaN|Infinity|█/);
  });

  it.each([
    [['--kv-tokens', '1,000,000'], 'Commas separate sizes'],
    [['--kv-tokens', 'lots'], 'a count of tokens'],
    [['--kv-tokens', '4GiB'], 'a count of tokens'],
    [['--kv-tokens', '1024', '--eviction', 'fifo'], 'learned, lru'],
    [['--kv-tokens', '1024', '--host-cache', '4GiB'], '--host-cache is 4.0 GiB, and a size in bytes needs --model'],
    [['--kv-tokens', '1024', '--disk-cache', '1,000'], '--disk-cache must be 0 or at least one page'],
    [[], '--kv-tokens'],
  ])('rejects %j', async (flags, message) => {
    await expect(runSimulateCli(trace, ...flags)).rejects.toThrow(message);
  });
});
