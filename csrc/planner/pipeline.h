#pragma once

#include <map>
#include <string>
#include <vector>

#include "planner/prices.h"
#include "program/compiler.h"

namespace sennit::planner {

/// The programs of one rank of each pipeline stage, reduced to what a simulation needs. A routine
/// stays one task, so that a program of millions of kernels takes a moment.
class Pipeline {
 public:
  /// Only with `traces` does it keep what `trace` needs.
  Pipeline(const Compiler& compiler, Prices& prices, bool traces = false)
      : compiler_(compiler), prices_(prices), traces_(traces) {}

  /// Takes the outline of each pipeline rank, in order.
  void add(Program outline);

  /// The period at which the loop settles.
  double step_seconds() const;

  struct Ideal {
    double step_seconds = 0, busy_seconds = 0;  ///< the second is the average rank's
  };
  /// The same if nothing but the device's kernels took time.
  Ideal ideal() const;

  /// One settled step, as `trace_json` writes it.
  std::string trace() const;

 private:
  struct Label {
    std::string_view name;
    Origin origin;
    const Routine* routine = nullptr;
  };
  struct Rank {
    int rank = 0, result = 0;
    std::vector<Cost> ideal_costs;
    std::vector<Label> labels;
    std::vector<std::string> streams;
  };

  const Compiler& compiler_;
  Prices& prices_;
  bool traces_;
  std::vector<Loop> loops_;
  std::vector<Rank> ranks_;
  std::map<Channel, int> channels_;
};

}  // namespace sennit::planner
