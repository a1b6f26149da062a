// CUDA functions are resolved with dlsym, so that the addon builds without the toolkit and loads without a driver.
#pragma once

#include <dlfcn.h>

#include "require.h"
#include "runtime.h"

namespace reprise {

// `arguments` must have exactly the types that the function declares, with enums as int.
template <class Result = int, class... Arguments>
Result callSymbol(void* library, const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<Result (*)(Arguments...)>(dlsym(library, name));
  require(function, "the CUDA library does not export ", name);
  return function(arguments...);
}

template <class... Arguments>
void callDriver(const char* name, Arguments... arguments) {
  static void* const driver = ort::openLibrary("libcuda.so.1");
  const int status = callSymbol(driver, name, arguments...);
  if (status == 0) return;
  const char* reason = nullptr;
  callSymbol(driver, "cuGetErrorString", status, &reason);
  if (reason) throwError(reason);
  throwError(name, " failed with CUresult ", status);
}

}  // namespace reprise
