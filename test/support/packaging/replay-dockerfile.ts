// Executes Dockerfile.cuda's instructions in a directory, using this machine in place of both base images.
import { execFileSync } from 'node:child_process';
import { chmodSync, cpSync, mkdirSync, readFileSync } from 'node:fs';
import { basename, join, resolve } from 'node:path';
import { resolvePackagePath } from '../../../src/common/package-path.ts';

const readPackageFile = (name) => readFileSync(resolvePackagePath(name), 'utf8');

function parseInstructions() {
  const text = readPackageFile('Dockerfile.cuda').replaceAll('\\\n', '');
  const lines = text.replace('$BASE_IMAGE', /^ARG BASE_IMAGE=(.*)/m.exec(text)[1]).split('\n');
  return lines.filter((line) => /^[A-Z]/.test(line)).map((line) => line.split(/ (.*)/, 2));
}

/** .dockerignore excludes everything except the paths that it lists after "!". */
function resolveContextPath(source) {
  if (!readPackageFile('.dockerignore').split('\n').includes(`!${source}`))
    throw new Error(`.dockerignore excludes ${source}`);
  return resolvePackagePath(source);
}

function createStage(root, base) {
  mkdirSync(root);
  const resolvePaths = (text) => text.replace(/(?<=^|[ =])\/(?=(src|app|models)\b)/g, `${root}/`);
  return { base, resolvePaths, cwd: root, env: {} };
}

function copyFiles(stage, text, stages) {
  const getFlag = (name) => text.match(`--${name}=(\\S+)`)?.[1];
  const sources = text.split(' ').filter((word) => !word.startsWith('--'));
  const target = sources.pop();
  const resolveSource = getFlag('from') ? stages.get(getFlag('from')).resolvePaths : resolveContextPath;
  for (const source of sources) {
    const path = resolve(stage.cwd, stage.resolvePaths(target), target.endsWith('/') ? basename(source) : '');
    cpSync(resolveSource(source), path, { recursive: true, verbatimSymlinks: true, preserveTimestamps: true });
    if (getFlag('chown') && process.getuid() === 0) execFileSync('chown', ['-R', getFlag('chown'), path]);
  }
}

const parseCommand = (stage, json) => JSON.parse(json).map(stage.resolvePaths);

const INSTRUCTION_HANDLERS = {
  COPY: copyFiles,
  RUN(stage, text) {
    // System packages are only recorded, since installing them would change this machine.
    if (text.startsWith('apt-get ')) stage.packages = text.match(/ install ([^&]+)/)[1].match(/(?<= )\w\S+/g);
    else execFileSync('sh', ['-c', stage.resolvePaths(text)], { cwd: stage.cwd, stdio: ['ignore', 2, 2] });
  },
  WORKDIR(stage, text) {
    stage.cwd = stage.resolvePaths(text);
    mkdirSync(stage.cwd, { recursive: true });
  },
  ENV(stage, text) {
    for (const pair of text.split(' ')) stage.env[pair.split('=')[0]] = stage.resolvePaths(pair.split('=')[1]);
  },
  USER: (stage, text) => Object.assign(stage, { uid: Number.parseInt(text, 10) }),
  VOLUME: (stage, text) => Object.assign(stage, { volume: stage.resolvePaths(text) }),
  HEALTHCHECK: (stage, text) => Object.assign(stage, { healthCheck: parseCommand(stage, text.split(' CMD ')[1]) }),
  ENTRYPOINT: (stage, text) => Object.assign(stage, { entryPoint: parseCommand(stage, text) }),
  CMD: (stage, text) => Object.assign(stage, { command: parseCommand(stage, text) }),
  // A build argument comes from this process's environment.
  ARG() {},
  EXPOSE() {},
};

/** Returns the last stage: its base image's name, its settings, and `resolvePaths`, which maps its paths into `directory`. */
export function replayDockerfile(directory) {
  chmodSync(directory, 0o755);
  const stages = new Map();
  let stage;
  for (const [keyword, text] of parseInstructions()) {
    if (keyword === 'FROM') {
      const [base, name = 'image'] = text.split(' AS ');
      stage = createStage(join(directory, name), base);
      stages.set(name, stage);
    } else INSTRUCTION_HANDLERS[keyword](stage, text, stages);
  }
  return stage;
}
