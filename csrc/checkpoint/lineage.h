#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace sennit {

/// Which steps on the node levels belong to a run's history. Nodes outlive jobs and runs, so they
/// may hold steps of an earlier run in the same directory, or ones that a later job did again. The
/// run directory therefore lists its jobs, each with the last of its steps that still counts.
class Lineage {
 public:
  explicit Lineage(std::string_view text);
  /// Empty if no job of the run has used a node level.
  static std::string read(const std::string& run_dir);

  bool empty() const { return last_steps_.empty(); }
  bool has(const std::string& job) const { return last_steps_.contains(job); }
  bool counts(const std::string& job, std::int64_t step) const;

  /// Begins a job that goes on from `step`, and returns its name.
  std::string branch(std::int64_t step);
  std::string text() const;
  void write(const std::string& run_dir) const;

 private:
  std::map<std::string, std::int64_t> last_steps_;
};

}  // namespace sennit
