// Needs apt: promtool is unpacked from Debian's package into build/, with nothing installed. conda-forge has none.
import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, expect, test } from 'vitest';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { readDashboardQueries } from '../../support/metrics/queries.ts';

const toolDirectory = resolvePackagePath('build/prometheus');
const promtool = join(toolDirectory, 'usr/bin/promtool');
const runCommand = (command, args) => execFileSync(command, args, { cwd: toolDirectory, encoding: 'utf8' });

beforeAll(() => {
  if (existsSync(promtool)) return;
  mkdirSync(join(toolDirectory, 'lists/partial'), { recursive: true });
  // With its own package lists, apt needs no root.
  const aptFlags = ['-qq', '-o', `Dir::State::Lists=${toolDirectory}/lists`, '-o', `Dir::Cache=${toolDirectory}`];
  runCommand('apt-get', [...aptFlags, 'update']);
  runCommand('apt-get', [...aptFlags, 'download', 'prometheus']);
  runCommand('dpkg-deb', ['--extract', readdirSync(toolDirectory).find((name) => name.endsWith('.deb')), '.']);
});

test('the alert rules pass their promtool tests', () => {
  const testPath = resolvePackagePath('deploy/prometheus/alerts.test.yml');
  expect(runCommand(promtool, ['test', 'rules', testPath])).toContain('SUCCESS');
});

test('the Prometheus configuration is valid', () => {
  const configPath = resolvePackagePath('deploy/prometheus/prometheus.yml');
  expect(runCommand(promtool, ['check', 'config', '--syntax-only', configPath])).toContain('SUCCESS');
});

test('every Grafana query is valid PromQL', () => {
  const rules = readDashboardQueries().map((query, index) => ({
    record: `query_${index}`,
    expr: query.replace(/\$__\w+/g, '5m'),
  }));
  writeFileSync(join(toolDirectory, 'dashboard.yml'), JSON.stringify({ groups: [{ name: 'dashboard', rules }] }));
  expect(runCommand(promtool, ['check', 'rules', 'dashboard.yml'])).toContain(`SUCCESS: ${rules.length} rules found`);
});
