// The entry point of a stage worker. Records are written synchronously, so that a crash or a timeout loses none.
import { appendFileSync } from 'node:fs';
import type { StageJob, StageRecord, WorkerConfig } from './job.ts';
import { STAGES } from './stages.ts';

const config: WorkerConfig = JSON.parse(process.argv[2]!);
const record = (entry: StageRecord) => appendFileSync(config.recordsPath, `${JSON.stringify(entry)}\n`);

async function captureErrors(label: string, action: () => unknown): Promise<void> {
  try {
    await action();
  } catch (error) {
    console.error(error);
    record({ error: `${label}: ${(error as Error).message}` });
  }
}

const job: StageJob = { ...config, record, captureErrors, addNote: (note) => record({ note }) };
await captureErrors(config.stage, () => STAGES.find(({ name }) => name === config.stage)!.run(job));
