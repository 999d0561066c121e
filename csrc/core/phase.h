#pragma once

#include <array>
#include <cstdint>

namespace sennit {

/// F, B (input gradients) and W (weight gradients).
enum class Phase : std::uint8_t { forward, backward, weight };

inline constexpr std::array kPhases = {Phase::forward, Phase::backward, Phase::weight};

constexpr std::size_t index_of(Phase phase) { return static_cast<std::size_t>(phase); }
constexpr char letter_of(Phase phase) { return "FBW"[index_of(phase)]; }

}  // namespace sennit
