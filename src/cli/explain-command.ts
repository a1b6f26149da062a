import type { Command } from 'commander';
import { DEFAULT_MODEL } from '../model/locate-model.ts';
import { SERVER_SCHEMA } from '../server/config/config-schema.ts';
import { addFlags, getFlagValues } from '../server/config/flags.ts';
import { type ConfigSchema, parseSettings, readVariable } from '../server/config/setting.ts';
import { fraction } from '../server/config/value-types.ts';

export interface ExplainFlags {
  readonly minHitRate?: number;
  readonly chatTemplatePath?: string;
  readonly templateDate?: string;
  readonly defaultTemplateArguments?: Readonly<Record<string, unknown>>;
  readonly partitionByCacheKey?: boolean;
  readonly pricesPath?: string;
}

const { chatTemplatePath, templateDate, defaultTemplateArguments, partitionByCacheKey, pricesPath } = SERVER_SCHEMA;
const EXPLAIN_SCHEMA: ConfigSchema<ExplainFlags> = {
  minHitRate: {
    flag: '--min-hit-rate <fraction>',
    description: 'fail if the hit rate after the first request is below this, such as 0.8',
    type: fraction,
  },
  ...{ chatTemplatePath, templateDate, defaultTemplateArguments, partitionByCacheKey, pricesPath },
};

export function addExplainCommand(program: Command): void {
  const command = program
    .command('explain')
    .description('report why saved requests would miss the prefix cache, with a tokenizer and no weights')
    .argument('<files...>', 'request bodies in any dialect, in the order sent: JSON, arrays or JSON Lines')
    .option('--model <model>', `the model whose tokenizer and chat template to use (default: ${DEFAULT_MODEL})`)
    .option('--json', 'print the report, with every request, as JSON');
  addFlags(command, EXPLAIN_SCHEMA);
  command.action(async (files: string[], { model, json }) => {
    const flags = parseSettings(EXPLAIN_SCHEMA, getFlagValues(command), process.env);
    const { explainFiles } = await import('./explain-files.ts');
    await explainFiles(files, model ?? readVariable(process.env, 'REPRISE_MODEL') ?? DEFAULT_MODEL, { ...flags, json });
  });
}
