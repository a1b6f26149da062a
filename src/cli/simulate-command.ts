import { type Command, Option } from 'commander';
import { DEFAULT_EVICTION_POLICY, EVICTION_POLICY_NAMES } from '../kv-cache/eviction/create-eviction-policy.ts';
import { createArgumentParser } from '../server/config/flags.ts';
import { byteSize, splitCommaList } from '../server/config/value-types.ts';
import type { TierSize } from '../tools/simulate/run-command.ts';

const UNITS: Record<string, number> = { k: 1e3, m: 1e6, ki: 2 ** 10, mi: 2 ** 20 };

function readTokenCount(text: string): number | undefined {
  const [, amount, unit] = /^(\d+(?:\.\d+)?)([km]i?)$/.exec(text.toLowerCase()) ?? [];
  if (unit) return Math.round(Number(amount) * UNITS[unit]!);
  return /^\d{1,15}$/.test(text) ? Number(text) : undefined;
}

const parseTokenCount = createArgumentParser({
  expected: 'a count of tokens such as 65536, 500K, 1.5M or 4Mi',
  parse: readTokenCount,
});

const parseTierSize = createArgumentParser<TierSize>({
  expected: 'a count of tokens such as 4Mi, a size such as 64GiB, or off',
  parse(text) {
    const tokens = text.toLowerCase() === 'off' ? 0 : readTokenCount(text);
    if (tokens !== undefined) return { tokens };
    const bytes = byteSize.parse(text);
    return bytes === undefined ? undefined : { bytes };
  },
});

const parseTierSizes = (text: string) => splitCommaList(text).map(parseTierSize);

export function addSimulateCommand(program: Command): void {
  program
    .command('simulate')
    .description("replay a request trace through the cache, with no weights, and report the cache's hit rate")
    .argument('<trace>', 'a Mooncake-format trace, such as `serve --trace-file` writes')
    .requiredOption('--kv-tokens <counts>', 'cache sizes in tokens, such as 1M or 500K,1M,4M', (text) =>
      splitCommaList(text).map(parseTokenCount),
    )
    .option(
      '--host-cache <sizes>',
      'host tier sizes in tokens, or in bytes with --model, such as off,4Mi or 64GiB',
      parseTierSizes,
    )
    .option('--disk-cache <sizes>', 'disk tier sizes, in the same form', parseTierSizes)
    .addOption(
      new Option('--eviction <name>', 'the eviction policy')
        .choices(EVICTION_POLICY_NAMES)
        .default(DEFAULT_EVICTION_POLICY),
    )
    .option(
      '--model <model>',
      'the model whose cache groups and memory to simulate, from its config.json (default: full attention)',
    )
    .option('--json', 'print the results as JSON')
    .option('--html <file>', 'write a self-contained report with a chart')
    .option('--svg <file>', 'write the chart of hit rate against size')
    .action(async (trace, flags) => {
      const { runSimulateCommand } = await import('../tools/simulate/run-command.ts');
      const model =
        flags.model === undefined
          ? undefined
          : await (await import('./simulated-model.ts')).readSimulatedModel(flags.model);
      await runSimulateCommand(trace, { ...flags, model });
    });
}
