#pragma once

#include <span>
#include <utility>

#include "planner/candidates.h"

// Which of several simulated layouts to run. The fastest may owe its lead to the planner's error,
// or to a link that a real machine does not have.
namespace sennit::planner {

/// Step times this close cannot be told apart. It is about the planner's median error.
inline constexpr double kTie = 1.05;
/// Over slow links, a robust layout is at most so much slower than the best one there.
inline constexpr double kRobust = 1.1;

struct TimedLayout {
  Settings settings;
  double seconds = 0, slow_seconds = 0;  ///< of a step as planned, and over slow links
};

/// Less is simpler: first by the features that a layout uses, and then by its virtual stages.
std::pair<int, int> complexity(const Job& job, const Settings& settings);

/// The longest steps that a layout may take and still be chosen.
struct Thresholds {
  double seconds = 0, slow_seconds = 0;

  bool admit(double planned, double slow) const {
    return planned <= seconds && slow <= slow_seconds;
  }
};

/// They admit the robust layouts that tie with the fastest robust one. `layouts` is not empty.
Thresholds thresholds_of(std::span<const TimedLayout> layouts);

/// The simplest layout that those admit.
TimedLayout choose(const Job& job, std::span<const TimedLayout> layouts);

}  // namespace sennit::planner
