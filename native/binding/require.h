#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

namespace reprise {

template <class Part>
std::string toMessageText(const Part& part) {
  if constexpr (std::is_arithmetic_v<Part>)
    return std::to_string(part);
  else
    return part;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void throwError(Parts... messageParts) {
  throw std::runtime_error((... + toMessageText(messageParts)));
}

// Throws the concatenation of `messageParts` unless `condition` holds. The message is formatted only on failure.
template <class... Parts>
void require(bool condition, Parts... messageParts) {
  if (!condition) throwError(messageParts...);
}

}  // namespace reprise
