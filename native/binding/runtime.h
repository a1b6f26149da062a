// The process-wide instance of ONNX Runtime.
#pragma once

#include <memory>
#include <string>

#include "ort-api.h"

namespace reprise::ort {

#define DECLARE(slot, name, Result, ...) extern Result (*name)(__VA_ARGS__);
ORT_FUNCTIONS(DECLARE)
#undef DECLARE

extern OrtEnv* environment;
extern OrtMemoryInfo* hostMemoryInfo;

// Loads the library and initializes the globals above. Later calls do nothing. Returns the path of the loaded library.
std::string openRuntime(const std::string& libraryPath);

// Throws `dlerror()` on failure.
void* openLibrary(const std::string& path);

// Throws a failed status as an exception.
void check(OrtStatus* status);

template <class Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

// Calls `create`, whose last parameter receives a new object, and takes ownership of the object.
template <class Object, class Create, class... Arguments>
Owned<Object> createOwned(void (*release)(Object*), Create create, Arguments... arguments) {
  Object* object = nullptr;
  check(create(arguments..., &object));
  return {object, release};
}

}  // namespace reprise::ort
