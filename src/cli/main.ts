#!/usr/bin/env node
import { Command } from 'commander';
import { SetupError } from '../common/errors.ts';
import { readPackageJson } from '../common/package-path.ts';
import { addBenchCommand } from './bench-command.ts';
import { addCacheCommand } from './cache-command.ts';
import { addDoctorCommand } from './doctor-command.ts';
import { addExplainCommand } from './explain-command.ts';
import { addServeCommand } from './serve-command.ts';
import { addSimulateCommand } from './simulate-command.ts';

// Set here because a worker's `process.env` is a copy, and ONNX Runtime reads the real one.
process.env.ORT_DISABLE_TELEMETRY = '1';

const { description, version } = readPackageJson();
const program = new Command('reprise').description(description).version(version);
addServeCommand(program);
addCacheCommand(program);
addExplainCommand(program);
addBenchCommand(program);
addSimulateCommand(program);
addDoctorCommand(program);

try {
  await program.parseAsync();
} catch (error) {
  console.error(error instanceof SetupError ? `error: ${error.message}` : error);
  process.exitCode = 1;
}
