// The host tier's memory.
#pragma once

#include <napi.h>

namespace reprise {

// The JavaScript class of an address range whose slots are committed and released on background threads.
Napi::Function defineHostArenaClass(Napi::Env env);

}  // namespace reprise
