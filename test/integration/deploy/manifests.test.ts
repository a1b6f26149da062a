// Validates deploy/ with the standard tools, and with the server's and the router's flag parsers. No container is run.
import { execFileSync } from 'node:child_process';
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Command } from 'commander';
import { beforeAll, describe, expect, test } from 'vitest';
import { installFleetPackages, ROUTER_FLAGS, ROUTERS } from '../../../bench/support/fleet.ts';
import { installPythonPackages, OFFLINE_ENV } from '../../../bench/support/subprocess.ts';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { addServeFlags, readServeFlags } from '../../../src/server/config/flags.ts';
import { createTempDirectory } from '../../support/tiny-models.ts';

const TOOL_DIRECTORY = resolvePackagePath('build/deploy-tools');
const SECRETS = { REPRISE_API_KEYS: 'team:key-1', REPRISE_ADMIN_KEY: 'key-2', VALKEY_PASSWORD: 'password' };
const YAML_TO_JSON = 'import json, sys, yaml; print(json.dumps(list(yaml.safe_load_all(open(sys.argv[1])))))';
const PARSE_ROUTER_FLAGS = 'import sys, smg.launch_router as router; router.parse_router_args(sys.argv[1:])';
let validatorBin;

const runCommand = (command, args, env) =>
  execFileSync(command, args, {
    cwd: resolvePackagePath('deploy'),
    env: { ...OFFLINE_ENV, ...env },
    stdio: 'pipe',
  }).toString();
const readYaml = (path) => JSON.parse(runCommand(`${validatorBin}/python`, ['-c', YAML_TO_JSON, path]));

beforeAll(() => {
  validatorBin = installPythonPackages('kubernetes-venv', ['kubernetes-validate==1.37.0']);
  if (existsSync(`${TOOL_DIRECTORY}/bin/kubectl`)) return;
  const packages = ['docker-compose', 'kubernetes-client'];
  execFileSync('micromamba', [
    'create',
    '--yes',
    '--quiet',
    '--prefix',
    TOOL_DIRECTORY,
    '--channel',
    'conda-forge',
    ...packages,
  ]);
});

/** A misspelled variable would be ignored, so each must be one that the server looks up. */
function readWorkerOptions(variables) {
  const readNames = new Set();
  const env = new Proxy(variables, { get: (_, name) => readNames.add(name) && variables[name] });
  const options = readServeFlags(addServeFlags(new Command()).parse([], { from: 'user' }), env);
  expect(Object.keys(variables).filter((name) => name.startsWith('REPRISE_') && !readNames.has(name))).toEqual([]);
  return options;
}

function expectValidRouterFlags(flags) {
  runCommand(`${installFleetPackages()}/python`, ['-c', PARSE_ROUTER_FLAGS, ...flags]);
  const controlPlaneKeyFlag = expect.stringMatching(/^--control-plane-api-keys=/);
  expect(flags).toEqual(expect.arrayContaining(['--policy=cache_aware', ...ROUTER_FLAGS.smg, controlPlaneKeyFlag]));
}

describe('Compose', () => {
  const readComposeConfig = (env) =>
    runCommand(`${TOOL_DIRECTORY}/bin/docker-compose`, ['config', '--format', 'json'], env);

  test('routes to every worker, scrapes each, and publishes ports only on loopback', () => {
    const { services } = JSON.parse(readComposeConfig(SECRETS));
    const workers = Object.keys(services).filter((name) => name.startsWith('worker'));
    const addresses = workers.map((name) => `${name}:8000`);
    for (const name of workers) {
      const expected = { openRouterRoutes: true, remoteCacheUrl: 'redis://:password@valkey:6379' };
      expect(readWorkerOptions(services[name].environment)).toMatchObject(expected);
    }
    expectValidRouterFlags(services.router.command);
    expect(services.router.command.slice(-workers.length)).toEqual(addresses.map((address) => `http://${address}`));
    expect(readYaml('prometheus/prometheus.yml')[0].scrape_configs[0].static_configs).toEqual([{ targets: addresses }]);
    const published = Object.values(services).flatMap(({ ports = [] }) => ports.map(({ host_ip }) => host_ip));
    expect(published).toEqual(['127.0.0.1', '127.0.0.1']);
  });

  test.each(Object.keys(SECRETS))('rejects a configuration without %s', (name) => {
    expect(() => readComposeConfig({ ...SECRETS, [name]: '' })).toThrow(name);
  });

  test('builds the router that the fleet tests run', () => {
    expect(readFileSync(resolvePackagePath('deploy/router.Dockerfile'), 'utf8')).toContain(` ${ROUTERS.smg}\n`);
  });
});

test.each(['smg', 'llm-d'])("the manifests for %s match Kubernetes' schemas", (overlay) => {
  const path = join(createTempDirectory(), 'built.yaml');
  writeFileSync(path, runCommand(`${TOOL_DIRECTORY}/bin/kubectl`, ['kustomize', `kubernetes/${overlay}`]));
  const resources = readYaml(path);
  expect(runCommand(`${validatorBin}/kubernetes-validate`, ['--strict', path]).match(/ passed for /g)).toHaveLength(
    resources.length,
  );

  const getContainer = (name) =>
    resources.find(({ kind, metadata }) => kind === 'Deployment' && metadata.name === name).spec.template.spec
      .containers[0];
  const variables = getContainer('reprise-worker').env.map(({ name, value }) => [name, value ?? SECRETS[name]]);
  const { openRouterRoutes, kvEvents } = readWorkerOptions(Object.fromEntries(variables));
  expect([openRouterRoutes, kvEvents]).toEqual([true, overlay === 'llm-d' ? 'tcp://*:5557' : undefined]);
  if (overlay === 'smg') expectValidRouterFlags(getContainer('reprise-router').args);
});
