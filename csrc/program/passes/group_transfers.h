#pragma once

#include <functional>
#include <vector>

#include "program/passes/passes.h"

namespace sennit::passes {

/// The places that the int8 codes of all of a program's transfers take in turn.
struct CodePlaces {
  int outgoing = -1, incoming = -1;
};

/// Makes the collectives of some elements of a parameter group, among the ranks along some axes.
class GroupTransfers {
 public:
  using Instructions = std::vector<Instruction>;

  GroupTransfers(const Layout& layout, Program& program, CodePlaces& places, int group,
                 MeshAxes axes, Range elements);

  const Levels levels;
  /// All of the elements, those that the rank has after the level within nodes, and after both.
  const Range whole, node_part, own_part;

  void gather_across_nodes(const Store& from, const Store& to, Compression compression,
                           Instructions& added);
  void gather_within_node(const Store& from, const Store& to, Instructions& added);
  /// The first level leaves its sums in `from`.
  void reduce_scatter(const Store& from, const Store& to, Instructions& added);
  /// What has to wait for the network goes into the next of the lists that `next_stage` gives.
  void all_reduce(const Store& store, const std::function<Instructions&()>& next_stage);

 private:
  void scatter_within_node(const Store& from, const Store& to, Instructions& added);
  void scatter_across_nodes(const Store& from, const Store& to, Instructions& added);
  /// Space for the codes of `node_part`, with a row for each node.
  Operand take_codes(int& place);
  Instruction transfer(Transfer kind, const Channel& channel, const Operand& from,
                       const Operand& to);
  Instruction kernel(const Op& op, const Operand& from, const Operand& to);

  Program& program_;
  CodePlaces& places_;
  const int group_;
  const Compression compression_;
  const int node_;  // the rank's own index in the level across nodes
  Channel within_, across_;
};

}  // namespace sennit::passes
