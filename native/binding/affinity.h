// The CPU affinity of the calling thread. Outside Linux it reads as empty and cannot be set.
#pragma once

#include <sched.h>

#include <vector>

namespace reprise {

inline std::vector<int> getThreadAffinity() {
  std::vector<int> cpuIds;
#ifdef __linux__
  cpu_set_t cpuSet;
  if (sched_getaffinity(0, sizeof cpuSet, &cpuSet) != 0) return cpuIds;
  for (int cpuId = 0; cpuId < CPU_SETSIZE; cpuId++) {
    if (CPU_ISSET(cpuId, &cpuSet)) cpuIds.push_back(cpuId);
  }
#endif
  return cpuIds;
}

// A failure affects only speed, so it is not reported.
inline void setThreadAffinity([[maybe_unused]] const int* cpuIds, [[maybe_unused]] size_t count) {
#ifdef __linux__
  cpu_set_t cpuSet;
  CPU_ZERO(&cpuSet);
  for (size_t i = 0; i < count; i++) CPU_SET(cpuIds[i], &cpuSet);
  sched_setaffinity(0, sizeof cpuSet, &cpuSet);
#endif
}

}  // namespace reprise
