#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "models.h"
#include "program/compiler.h"

namespace sennit::test {

/// All that a job's programs depend on.
struct Job {
  ModelShape shape;
  std::function<Model(const ModelShape&)> trace = make_model;
  std::vector<std::string> frozen;
  ParallelConfig parallel{.zero = 0};
  int data = 1;
  int seq_len = 8, micro_batch = 1, micro_batches = 2;
  Recompute recompute = Recompute::none;
  Target target;
  std::string table;  ///< for a schedule that is a file
  Purpose purpose = Purpose::train;
  bool poison = false;

  int ranks() const { return parallel.pipeline * data * parallel.tensor; }
  Config config() const;
  Model model() const;
};

/// A job's model and layout, and the compilers of its pipeline columns.
class Compiled {
 public:
  explicit Compiled(Job job);

  const Job job;
  const Model model;
  const Layout layout;

  const Compiler& column(int data = 0, int tensor = 0);
  const Compiler& compiler_of(int rank);
  Program link(int rank = 0);
  /// Every rank's linked program.
  std::vector<Program> link_all();

 private:
  std::map<std::pair<int, int>, Compiler> columns_;
};

using Filter = std::function<bool(const Instruction&)>;

Filter kernel(std::string_view name);
Filter transfer(const Program& program, Transfer kind, std::string_view channel);
/// The indices of the instructions that pass.
std::vector<int> select(const Program& program, const Filter& filter);

}  // namespace sennit::test
