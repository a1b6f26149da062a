// Runs one step with MTP drafts on the checkpoint `process.argv[2]`, and prints the CUDA calls. An engine would choose
// its drafts by timing the stubs.
import { readFileSync } from 'node:fs';
import { createPageAllocator, scheduleSequence } from '../../../bench/support/drive-runner.ts';
import { loadRunner } from '../../../src/runner/load-runner.ts';

const readCalls = () => readFileSync(process.env.CUDA_STUB_LOG, 'utf8').split('\n').slice(0, -1);
const { runner, description } = loadRunner({ directory: process.argv[2], device: 'cuda', kvTokens: 1024 });
const startupCalls = readCalls();
const allocatePages = createPageAllocator(runner);
const sequences = [4, 0, 2].map((modelDraftLength) => ({
  ...scheduleSequence(runner.limits, allocatePages(16), new Int32Array(1 + modelDraftLength), 5),
  modelDraftLength,
}));
runner.submit({ pageCopies: [], sequences });
const draftCount = runner.readDraftTokens().length;
const stepCalls = readCalls().slice(startupCalls.length);
runner.close();
console.log(JSON.stringify({ notes: description.notes, startupCalls, stepCalls, draftCount }));
