#pragma once

#include <chrono>

namespace sennit {

constexpr double to_seconds(std::chrono::nanoseconds time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace sennit
