// The model and device of a suite, as passed by run-suite.ts.
import { availableParallelism } from 'node:os';
import { FUSED, listKernelSets } from '../../../bench/gpu/kernel-sets.ts';

const { GPU_SUITE_SETTINGS } = process.env;
if (!GPU_SUITE_SETTINGS) throw new Error('GPU_SUITE_SETTINGS is not set. Run the suites with "npm run test:gpu".');

/** `reduced` selects sizes that two CPU cores can run. */
export const { modelDirectory, device, reduced } = JSON.parse(GPU_SUITE_SETTINGS);

/** The CPU ignores the kernel flags, so one run covers it. */
export const kernelSets = device === 'cuda' ? listKernelSets(modelDirectory) : [{ ...FUSED, name: 'cpu' }];

/** For each CPU runner. The suites run at the same time, and share the cores. */
export const cpuThreadCount = Math.max(1, Math.floor(availableParallelism() / 4));
