#pragma once

#include <cstdint>
#include <vector>

#include "config/config.h"
#include "program/groups.h"
#include "program/layout.h"
#include "program/program.h"
#include "program/state.h"
#include "schedule/timeline.h"

namespace sennit {

/// Compiles a model under a layout, for the ranks at one data and tensor coordinate. It has to
/// outlive its programs, and the model has to outlive it.
class Compiler {
 public:
  Compiler(const Model& model, Layout layout, OptimizerConfig optimizer, Purpose purpose, int data,
           int tensor);

  const Model& model;
  const Layout layout;
  const OptimizerConfig optimizer;
  const Purpose purpose;

  CompiledBlocks blocks;
  Groups groups;
  std::vector<Range> stages;  ///< the blocks of each
  Schedule schedule;
  Timeline timeline;

  Coordinates coordinates(int pipeline_rank) const { return {pipeline_rank, data_, tensor_}; }
  State state(int pipeline_rank) const;

  /// The program with its memory planned, in which each routine is still one instruction.
  /// `poison` overwrites each buffer with NaN as it dies, for tests.
  Program outline(int pipeline_rank, bool poison = false) const;
  /// The program that runs: the outline with its routines cut into steps, and its waits.
  Program link(int pipeline_rank, bool poison = false) const;

 private:
  int data_, tensor_;
};

}  // namespace sennit
