#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace sennit {

/// The run failed: a full disk, a lost rank, a broken invariant. Exit status 1.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The input cannot be used as given. The message names the cause and the remedy. Exit status 2.
class Refusal : public Error {
 public:
  using Error::Error;
};

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw Refusal(fmt::format(message, std::forward<Args>(args)...));
}

/// Guards an invariant of our own, never the user's input.
inline void expect(bool holds, const char* what) {
  if (!holds) fail("internal error: expected that {}", what);
}

}  // namespace sennit
