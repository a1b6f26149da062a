// Installs Mesa's software Vulkan in build/vulkan, for the device tests. Debian 12's Mesa is too old for WebGPU.
import { spawnSync } from 'node:child_process';
import { existsSync } from 'node:fs';
import { VULKAN_DIRECTORY, VULKAN_ENV } from '../test/support/gpu/software-vulkan.ts';

const PACKAGES = ['mesa-lavapipe=26.2', 'libvulkan-loader'];

if (!existsSync(VULKAN_ENV.VK_DRIVER_FILES)) {
  console.error('Installing software Vulkan');
  const args = ['create', '--yes', '--quiet', '--prefix', VULKAN_DIRECTORY, '--channel', 'conda-forge', ...PACKAGES];
  const { error, status } = spawnSync('micromamba', args, { stdio: 'inherit' });
  if (error) console.error('The device tests need micromamba on the PATH, to install software Vulkan.');
  process.exitCode = status ?? 1;
}
