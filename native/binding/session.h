#pragma once

#include <napi.h>

namespace reprise {

// The JavaScript class that wraps an OrtSession and its I/O binding.
Napi::Function defineSessionClass(Napi::Env env);

}  // namespace reprise
