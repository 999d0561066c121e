#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/arithmetic.h"
#include "models.h"
#include "program/compiler.h"
#include "program/verifier/order.h"

namespace sennit::test {

/// All that a job's programs depend on.
struct Job {
  ModelShape shape;
  std::function<Model(const ModelShape&)> trace = make_model;
  std::vector<std::string> frozen;
  ParallelConfig parallel{.zero = 0};
  int data = 1;
  OffloadConfig offload;
  int first_spilled = Tiers{}.first_spilled;
  std::int64_t tile_bytes = 2 * kDirectAlignment;  ///< so that a tiny model has several tiles
  int seq_len = 8, micro_batch = 1, micro_batches = 2;
  Recompute recompute = Recompute::none;
  Target target;
  std::string table;  ///< for a schedule that is a file
  Purpose purpose = Purpose::train;
  bool poison = false;
  bool document_mask = false;
  OptimizerConfig optimizer = {};
  RunConfig run = {};

  int ranks() const { return parallel.pipeline * data * parallel.context * parallel.tensor; }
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
  std::map<int, Compiler> columns_;
};

using Filter = std::function<bool(const Instruction&)>;

Filter kernel(std::string_view name);
Filter transfer(const Program& program, Transfer kind, std::string_view channel);
/// The indices of the instructions that pass.
std::vector<int> select(const Program& program, const Filter& filter);
/// The matmuls of one routine: a layer's F has four, and its B eight.
Filter matmuls_of(const Origin& call);

/// Asks what may run at the same time, in an iteration that follows another.
class Overlaps {
 public:
  explicit Overlaps(const Program& program) : program_(program), order_(program) {}

  bool beside(int a, int b) const {
    const auto length = static_cast<int>(program_.instructions.size());
    return !order_.precedes(length + a, length + b) && !order_.precedes(length + b, length + a);
  }

  /// How many of the instructions that pass may run beside this one.
  int count(int index, const Filter& filter) const {
    const std::vector<int> others = select(program_, filter);
    return static_cast<int>(std::count_if(others.begin(), others.end(),
                                          [&](int other) { return beside(index, other); }));
  }

 private:
  const Program& program_;
  verifier::HappensBefore order_;
};

/// The waits are derived again, so that the damage is all that is wrong.
Program without(Program program, int index);
Program doubling(Program program, int index);
Program swapping(Program program, int first, int second);

/// What the verifier says of the program: nothing, if it is sound.
std::string fault_of(Compiled& compiled, const Program& program);

}  // namespace sennit::test
