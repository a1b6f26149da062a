import { mkdirSync, writeFileSync } from 'node:fs';
import { availableParallelism, totalmem } from 'node:os';
import { dirname, join } from 'node:path';
import { expect, test, vi } from 'vitest';
import { readCgroupCpuQuota } from '../../../src/runner/cgroup.ts';
import { getCoreCount, getHostMemory } from '../../../src/runner/host-resources.ts';
import { createTempDirectory } from '../../support/tiny-models.ts';

const MIB = 2 ** 20;
const V2_MOUNT = '30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate';
const formatV1Mounts = (mountRoot) =>
  [
    '46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw',
    `39 36 0:35 ${mountRoot} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset`,
    `37 36 0:33 ${mountRoot} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct`,
    `40 36 0:36 ${mountRoot} /sys/fs/cgroup/memory rw master:9 - cgroup cgroup rw,memory`,
  ].join('\n');
const formatV1Cgroups = (path) => `5:cpuset:/\n4:memory:${path}\n3:cpu,cpuacct:${path}\n0::/`;
vi.spyOn(process, 'constrainedMemory').mockReturnValue(0);

/** A directory that replaces `/`. The paths in `files` are relative to /sys/fs/cgroup. */
function createRootDirectory(cgroups, mounts, files) {
  const rootDirectory = createTempDirectory();
  const entries = Object.entries(files).map(([path, text]) => [join('sys/fs/cgroup', path), text]);
  for (const [path, text] of [['proc/self/cgroup', cgroups], ['proc/self/mountinfo', mounts], ...entries]) {
    mkdirSync(dirname(join(rootDirectory, path)), { recursive: true });
    writeFileSync(join(rootDirectory, path), `${text}\n`);
  }
  return rootDirectory;
}

/** Each has a limit of 1,000 MiB, of which 100 are used and 800 are page cache, and 1.5 cores. */
const createV2Files = (directory, limitName = 'max') => ({
  [`${directory}/memory.max`]: 'max',
  [`${directory}/memory.${limitName}`]: 1000 * MIB,
  [`${directory}/memory.current`]: 900 * MIB,
  [`${directory}/memory.stat`]: `file ${850 * MIB}\ninactive_file ${500 * MIB}\nactive_file ${300 * MIB}`,
  [`${directory}/cpu.max`]: '150000 100000',
});
const createV1Files = (directory) => ({
  [`memory/${directory}/memory.limit_in_bytes`]: 1000 * MIB,
  [`memory/${directory}/memory.usage_in_bytes`]: 900 * MIB,
  [`memory/${directory}/memory.stat`]: `inactive_file 0\ntotal_inactive_file ${500 * MIB}\ntotal_active_file ${300 * MIB}`,
  [`cpu,cpuacct/${directory}/cpu.cfs_quota_us`]: 150_000,
  [`cpu,cpuacct/${directory}/cpu.cfs_period_us`]: 100_000,
});
const UNLIMITED_V1_FILES = {
  'memory/memory.limit_in_bytes': '9223372036854771712',
  'cpu,cpuacct/cpu.cfs_quota_us': -1,
  'cpu,cpuacct/cpu.cfs_period_us': 100_000,
};

test.each([
  ['v2 in a cgroup namespace', '0::/', V2_MOUNT, createV2Files('.')],
  ['v2 with memory.high', '0::/a.service', V2_MOUNT, createV2Files('a.service', 'high')],
  ['v2 on an ancestor', '0::/pod/app', V2_MOUNT, { ...createV2Files('pod'), 'pod/app/cpu.max': 'max 100000' }],
  ['v1 in a container', formatV1Cgroups('/docker/1'), formatV1Mounts('/docker/1'), createV1Files('.')],
  ['v1 under an unrelated mount root', formatV1Cgroups('/'), formatV1Mounts('/docker/1'), createV1Files('.')],
  ['v1 on an ancestor', formatV1Cgroups('/a/b'), formatV1Mounts('/'), { ...UNLIMITED_V1_FILES, ...createV1Files('a') }],
])('the limits of %s are read, and the page cache is not counted as used', (_, cgroups, mounts, files) => {
  const rootDirectory = createRootDirectory(cgroups, mounts, files);
  expect(getHostMemory(rootDirectory)).toMatchObject({ limitBytes: 1000 * MIB, headroomBytes: 900 * MIB });
  expect([readCgroupCpuQuota(rootDirectory), getCoreCount(rootDirectory)]).toEqual([1.5, 1]);
});

test('an ancestor that its other children have nearly filled bounds the headroom', () => {
  const files = { ...createV2Files('pod/app'), 'pod/memory.max': 1200 * MIB, 'pod/memory.current': 1150 * MIB };
  const memory = getHostMemory(createRootDirectory('0::/pod/app', V2_MOUNT, files));
  expect(memory).toEqual({ limitBytes: 1000 * MIB, headroomBytes: 50 * MIB, freeBytes: 50 * MIB });
});

test.each([
  ['no cgroups', '', '', {}],
  ['an unlimited v1 cgroup', formatV1Cgroups('/'), formatV1Mounts('/'), UNLIMITED_V1_FILES],
  ['an unlimited v2 cgroup', '0::/', V2_MOUNT, { 'memory.max': 'max', 'cpu.max': 'max 100000' }],
])("with %s, the limits are the machine's", (_, cgroups, mounts, files) => {
  const rootDirectory = createRootDirectory(cgroups, mounts, files);
  expect(getHostMemory(rootDirectory).limitBytes).toBe(totalmem());
  expect(getCoreCount(rootDirectory)).toBe(availableParallelism());
});
