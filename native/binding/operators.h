#pragma once

#include "ort-api.h"

namespace reprise {

// The domain "ai.reprise", which holds the custom operators.
OrtCustomOpDomain* getOperatorDomain();

}  // namespace reprise
