import type { Command } from 'commander';
import { formatBytes } from '../common/format.ts';
import { requireAddon } from '../native/addon.ts';
import { type CudaDiagnostic, detectCuda, formatDiagnostics } from '../runner/gpu/cuda/cuda-diagnostics.ts';
import { getInstallDirectory, sumWheelBytes, type Wheel } from '../runner/gpu/cuda/cuda-wheels.ts';
import { getCoreCount } from '../runner/host-resources.ts';
import type { RunnerOptions } from '../runner/runner-options.ts';
import { addFlags, getFlagValues } from '../server/config/flags.ts';
import { RUNNER_SCHEMA } from '../server/config/runner-schema.ts';
import { type ConfigSchema, parseSettings } from '../server/config/setting.ts';

type DoctorOptions = Pick<RunnerOptions, 'ortLibrary'>;

const DOCTOR_SCHEMA: ConfigSchema<DoctorOptions> = {
  ortLibrary: RUNNER_SCHEMA.ortLibrary,
};

export function addDoctorCommand(program: Command): void {
  const command = program.command('doctor').description('report whether a GPU can be used, and what is missing if not');
  addFlags(command, DOCTOR_SCHEMA);
  command.action(() => {
    const { diagnostics, setup, missingWheels } = detectCuda(
      parseSettings(DOCTOR_SCHEMA, getFlagValues(command), process.env),
    );
    const cpu = {
      component: 'CPU',
      message: `${getCoreCount()} cores, ${requireAddon().kernelSets[0]!.name} kernels`,
    };
    const deviceSummary = `--device auto will use the ${setup || missingWheels.length > 0 ? 'GPU' : 'CPU'}.`;
    console.log(
      [...formatDiagnostics([cpu, ...diagnostics, ...describeDownloads(missingWheels)]), '', deviceSummary].join('\n'),
    );
  });
}

function describeDownloads(wheels: readonly Wheel[]): CudaDiagnostic[] {
  if (wheels.length === 0) return [];
  const message = `the first start will fetch ${formatBytes(sumWheelBytes(wheels))} into ${getInstallDirectory()}`;
  return [{ component: 'Download', message }, ...wheels.map(({ fileName }) => ({ component: '', message: fileName }))];
}
