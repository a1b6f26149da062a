import { dirname, join, relative } from 'node:path';
import { readTextOrEmpty } from '../common/optional-file.ts';

// Node's own figures miss the limits of ancestor cgroups, and count the page cache as used.

export interface CgroupMemory {
  readonly limitBytes: number;
  /** The usage of all processes in the cgroup, excluding the page cache, which is reclaimed before an OOM kill. */
  readonly usedBytes: number;
}

/** Infinity for `max`, -1 and an absent file. */
function parseLimit(text = ''): number {
  const value = Number.parseInt(text, 10);
  return value >= 0 ? value : Infinity;
}

/** The directories of this process's cgroup and of its visible ancestors. A v1 controller overrides the v2 hierarchy. */
function listCgroupDirectories(controller: string, rootDirectory: string): string[] {
  const hasController = (list = '') => list.split(',').includes(controller);
  const memberships = [...readTextOrEmpty(rootDirectory, 'proc/self/cgroup').matchAll(/^\d+:([^:\n]*):(.*)$/gm)];
  const [, controllers, cgroupPath] =
    memberships.find(([, list]) => hasController(list)) ?? memberships.find(([, list]) => list === '') ?? [];
  if (cgroupPath === undefined) return [];
  const mounts = readTextOrEmpty(rootDirectory, 'proc/self/mountinfo').matchAll(
    /^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)/gm,
  );
  const [, mountRoot, mountPoint] =
    mounts.find(([, , , type, options]) => (controllers ? hasController(options) : type === 'cgroup2')) ?? [];
  if (mountRoot === undefined) return [];
  // A container mounts only its own subtree, whose path on the host may be unrelated to `cgroupPath`.
  const subpath = relative(mountRoot, cgroupPath);
  const directories = [join(rootDirectory, mountPoint!)];
  for (let path = subpath; path && path !== '.' && !path.startsWith('..'); path = dirname(path)) {
    directories.push(join(directories[0]!, path));
  }
  return directories;
}

/** One entry for each cgroup that limits this process. Tests pass another `rootDirectory`. */
export function readCgroupMemory(rootDirectory = '/'): CgroupMemory[] {
  return listCgroupDirectories('memory', rootDirectory).flatMap((directory) => {
    const readValue = (name: string) => readTextOrEmpty(directory, `memory.${name}`);
    // Without swap, a process above v2's `high` is throttled indefinitely.
    const limitBytes = Math.min(...['max', 'high', 'limit_in_bytes'].map((name) => parseLimit(readValue(name))));
    if (limitBytes === Infinity) return [];
    const stat = readValue('stat');
    const getStat = (name: string) => new RegExp(`^${name} (\\d+)$`, 'm').exec(stat)?.[1];
    // In v1, only the totals include descendants.
    const getBytes = (name: string) => Number(getStat(`total_${name}`) ?? getStat(name) ?? 0);
    const reclaimableBytes = getBytes('active_file') + getBytes('inactive_file') + getBytes('slab_reclaimable');
    return {
      limitBytes,
      usedBytes: Math.max(0, Number(readValue('current') || readValue('usage_in_bytes')) - reclaimableBytes),
    };
  });
}

/** The lowest CPU quota, in cores. Infinity if there is none. */
export function readCgroupCpuQuota(rootDirectory = '/'): number {
  const quotas = listCgroupDirectories('cpu', rootDirectory).map((directory) => {
    const readValue = (name: string) => readTextOrEmpty(directory, `cpu.${name}`);
    const [quota, period] = (readValue('max') || `${readValue('cfs_quota_us')} ${readValue('cfs_period_us')}`).split(
      ' ',
    );
    return parseLimit(quota) / (Number(period) || 1);
  });
  return Math.min(...quotas);
}
