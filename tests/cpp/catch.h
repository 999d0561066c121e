#pragma once

// Debian 12 has Catch2 2, and later systems have Catch2 3. Tests use what the two share.
// CMake says which it has found, since a machine may have the headers of both.
#if SENNIT_CATCH2_VERSION >= 3
#include <catch2/catch_all.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include <string>

#include "core/error.h"

/// The message of the `Thrown` that `work` throws. The test fails if it throws none.
template <class Thrown = sennit::Refusal, class Work>
std::string message_of(const Work& work) {
  try {
    work();
  } catch (const Thrown& error) {
    return error.what();
  }
  FAIL("nothing was thrown");
  return {};
}

inline auto mentions(const std::string& text) {
#if CATCH_VERSION_MAJOR >= 3
  return Catch::Matchers::ContainsSubstring(text);
#else
  return Catch::Matchers::Contains(text);
#endif
}
