// Launches a sequence of kernels, as encoded by `FusedKernels.encodeLaunches` in src/runner/gpu/cuda/fused-kernels.ts.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "cuda-calls.h"

namespace reprise {

// Must match native/cuda/common.cuh.
struct KernelScalars {
  int rowCount, columnCount, intArgument;
  float floatArgument;
};

class KernelLauncher {
 public:
  explicit KernelLauncher(const std::vector<int64_t>& fields)
      : configs(fields.size() * sizeof(int64_t) / sizeof(LaunchConfig)) {
    if (!configs.empty()) std::memcpy(configs.data(), fields.data(), configs.size() * sizeof(LaunchConfig));
  }

  // Each kernel takes the struct at `params` as its only argument. Returns whether any kernel covers `rowCount`.
  bool launch(int rowCount, void* params, void* stream) const {
    bool hasLaunched = false;
    for (const LaunchConfig& config : configs) {
      if (rowCount < config.minRowCount || rowCount > config.maxRowCount) continue;
      config.launch(rowCount, params, stream);
      hasLaunched = true;
    }
    return hasLaunched;
  }

 private:
  struct LaunchConfig {
    int64_t kernel, threadsPerBlock, sharedMemoryBytes, fixedBlockCount, threadsPerRow, minRowCount, maxRowCount,
        programmaticDependentLaunch;

    void launch(int rowCount, void* params, void* stream) const {
      // CUlaunchAttribute and CUlaunchConfig.
      constexpr int64_t PROGRAMMATIC_STREAM_SERIALIZATION = 6;
      const int64_t attribute[9] = {PROGRAMMATIC_STREAM_SERIALIZATION, 1};
      const unsigned blockCount = fixedBlockCount + (rowCount * threadsPerRow + threadsPerBlock - 1) / threadsPerBlock;
      const struct {
        unsigned grid[3], block[3], sharedMemoryBytes;
        const void *stream, *attributes;
        unsigned attributeCount;
      } driverConfig{{blockCount, 1, 1}, {unsigned(threadsPerBlock), 1, 1},    unsigned(sharedMemoryBytes), stream,
                     attribute,          unsigned(programmaticDependentLaunch)};
      callDriver("cuLaunchKernelEx", &driverConfig, reinterpret_cast<void*>(kernel), &params, nullptr);
    }
  };

  std::vector<LaunchConfig> configs;
};

}  // namespace reprise
