import { type Command, Option } from 'commander';
import { readLoopbackKey } from '../server/config/api-keys.ts';
import { createArgumentParser } from '../server/config/flags.ts';
import { integerInRange, splitCommaList, tokenCount } from '../server/config/value-types.ts';

const parsePositiveNumber = createArgumentParser({
  expected: 'a number above 0',
  parse: (text) => (Number(text) > 0 && Number(text) < Infinity ? Number(text) : undefined),
});
const parseCount = createArgumentParser(integerInRange(1, 10_000_000));
const parsePoolTokens = createArgumentParser(tokenCount(1));
const parseThinkTime = createArgumentParser({
  expected: 'a number of seconds from 0 to 3600',
  parse: (text) => (/^\d*\.?\d+$/.test(text) && Number(text) <= 3600 ? Number(text) : undefined),
});

export function addBenchCommand(program: Command): void {
  program
    .command('bench')
    .description('benchmark an OpenAI-compatible server, alone or against a baseline server')
    .optionsGroup('Servers:')
    .option('--url <url>', 'the server to measure', 'http://127.0.0.1:8000')
    .option('--name <name>', 'its name in reports', 'server')
    .option('--model <id>', 'the model to request (default: the first that it lists)')
    .addOption(new Option('--api-key <key>', 'its API key').env('REPRISE_BENCH_API_KEY'))
    .option('--peer <url>', 'a baseline server to compare it with')
    .option('--peer-name <name>', "the baseline's name in reports", 'peer')
    .option('--peer-model <id>', 'the model to request from the baseline')
    .addOption(new Option('--peer-api-key <key>', "the baseline's API key").env('REPRISE_BENCH_PEER_API_KEY'))
    .option('--timeout <seconds>', 'the idle timeout of a request (default: 600)', parsePositiveNumber)
    .optionsGroup('Workloads:')
    .addOption(
      new Option('--suite <name>', 'a set of workloads (default: standard)').choices(['standard', 'headline', 'gpu']),
    )
    .option('--workload <names>', 'run only these, separated by commas', splitCommaList)
    .option('--list', 'describe the workloads and exit')
    .option('--trace <file>', 'replay a Mooncake-format trace')
    .option('--trace-shrink <n>', "divide the trace's prompt and output lengths by n", parseCount)
    .option('--trace-speed <n>', 'replay the trace n times faster', parsePositiveNumber)
    .addOption(new Option('--api <kind>', 'how prompts are sent').choices(['chat', 'text', 'tokens']))
    .option('--vocab-size <n>', 'token ids stay below this (default: 32000)', createArgumentParser(integerInRange(32)))
    .option(
      '--seed <n>',
      'fixes arrival times and, with --run-id, the prompts (default: 1)',
      createArgumentParser(integerInRange(0)),
    )
    .option('--run-id <text>', "send an earlier run's prompts again (default: new ones)")
    .optionsGroup('Load and size:')
    .option('--repeats <n>', 'rounds of each workload on each server (default: 3)', parseCount)
    .option('--concurrency <n>', 'closed loop: requests in flight', parseCount)
    .addOption(
      new Option('--rate <n>', 'open loop: Poisson arrivals a second')
        .argParser(parsePositiveNumber)
        .conflicts('concurrency'),
    )
    .option('--requests <n>', 'requests, or conversations, in a round', parseCount)
    .option('--prefix-tokens <lengths>', 'shared prefix lengths, separated by commas', (text) =>
      splitCommaList(text).map(parseCount),
    )
    .option('--new-tokens <n>', 'unshared prompt tokens in each request', parseCount)
    .option('--output-tokens <n>', 'output tokens in each response', parseCount)
    .option('--pool-tokens <n>', "agent-sessions: the tokens that the server's KV cache holds", parsePoolTokens)
    .option('--think-time <seconds>', 'agent-sessions: the median time between turns (default: 1)', parseThinkTime)
    .option('--shrink <n>', "divide the workloads' request counts, concurrency and lengths by n", parseCount)
    .optionsGroup('Reports:')
    .option('--json <file>', 'write the results as JSON')
    .option('--html <file>', 'write a self-contained report with charts')
    .option('--svg <file>', 'write one chart of the ratios to the baseline')
    .option('--merge <files...>', 'report on earlier JSON results instead of measuring')
    .action(async (flags) => {
      // Imported late, so that the other commands do not wait for it.
      const { runBenchCommand } = await import('../tools/bench/run-command.ts');
      await runBenchCommand({ ...flags, apiKey: flags.apiKey ?? readLoopbackKey(flags.url, process.env) });
    });
}
