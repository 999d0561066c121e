#pragma once

#include <span>
#include <utility>

#include "planner/candidates.h"

// Which of several simulated layouts to run. The fastest may owe its lead to the planner's error,
// or to a link that a real machine does not have.
namespace sennit::planner {

/// Step times this close cannot be told apart. It is about the planner's median error.
inline constexpr double kTie = 1.05;

struct TimedLayout {
  Settings settings;
  double seconds = 0, slow_seconds = 0;  ///< of a step as planned, and over slow links

  /// What layouts are compared by, so that both cases count.
  double mean_seconds() const { return (seconds + slow_seconds) / 2; }
};

/// Less is simpler: first by the features that a layout uses, and then by its virtual stages.
std::pair<int, int> complexity(const Job& job, const Settings& settings);

/// The simplest of the layouts that tie with the fastest. There is at least one.
TimedLayout choose(const Job& job, std::span<const TimedLayout> layouts);

}  // namespace sennit::planner
