import { machine } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const VULKAN_DIRECTORY = fileURLToPath(new URL('../../../build/vulkan', import.meta.url));

/** The variables under which WebGPU runs on Mesa's software Vulkan, whatever GPU the machine has. */
export const VULKAN_ENV = {
  LD_LIBRARY_PATH: join(VULKAN_DIRECTORY, 'lib'),
  VK_DRIVER_FILES: join(VULKAN_DIRECTORY, `share/vulkan/icd.d/lvp_icd.${machine()}.json`),
  MESA_SHADER_CACHE_DIR: join(VULKAN_DIRECTORY, 'shader-cache'),
};
