import { homedir } from 'node:os';
import { join } from 'node:path';
import type { Environment } from '../../../model/hub/hub-environment.ts';
import { readIniFile } from '../../../model/hub/ini-file.ts';

export interface PipSettings {
  readonly indexUrl: string;
  readonly proxy?: string;
  /** Whether pip is configured to contact no index. */
  readonly noIndex: boolean;
}

/** pip's files on Linux. A later one overrides an earlier one. */
function listConfigPaths(env: Environment): string[] {
  if (env.PIP_CONFIG_FILE === '/dev/null') return [];
  const home = env.HOME || homedir();
  return [
    ...(env.XDG_CONFIG_DIRS || '/etc/xdg').split(':').map((directory) => join(directory, 'pip/pip.conf')),
    '/etc/pip.conf',
    join(home, '.pip/pip.conf'),
    join(env.XDG_CONFIG_HOME || join(home, '.config'), 'pip/pip.conf'),
    ...(env.VIRTUAL_ENV ? [join(env.VIRTUAL_ENV, 'pip.conf')] : []),
    ...(env.PIP_CONFIG_FILE ? [env.PIP_CONFIG_FILE] : []),
  ];
}

/** The settings that `pip install` would use, read without Python. */
export function readPipSettings(env: Environment): PipSettings {
  const configs = listConfigPaths(env).map(readIniFile);
  const sections = [...configs.map((config) => config.global), ...configs.map((config) => config.install)];
  const settings: Record<string, string | undefined> = Object.assign({}, ...sections);
  return {
    indexUrl: env.PIP_INDEX_URL || settings['index-url'] || 'https://pypi.org/simple',
    proxy: env.PIP_PROXY || settings.proxy,
    noIndex: /^(1|y|yes|t|true|on)$/i.test(env.PIP_NO_INDEX || settings['no-index'] || ''),
  };
}
