// The collectives of ZeRO and of data parallelism, flat or in the two levels of ZeRO++:
//
//     all_gather on shards        ->    all_gather across nodes, all_gather within the node
//     reduce_scatter on shards    ->    reduce_scatter within the node, reduce_scatter across nodes
//     all_reduce on replicas      ->    reduce_scatter within, all_reduce across, all_gather within
//
// With `parallel.compress`, the level across nodes moves int8 codes. Codes cannot be summed on
// their way, so each term goes straight to the rank that sums it, and is rounded only once:
//
//     all_gather across nodes        ->    encode_int8, all_gather, decode_int8
//     reduce_scatter across nodes    ->    encode_int8, all_to_all, decode_int8 of the sum
//
// A rank decodes its own part too, so that all ranks have the same values.

#include "program/passes/group_transfers.h"

#include <utility>

#include "core/int8.h"

namespace sennit::passes {
namespace {

/// The codes of all nodes as one row, or some of those nodes'.
Operand in_one_row(const Operand& codes, Range nodes) {
  const std::int64_t words = codes.view.shape.cols;
  return flat(codes.buffer, DType::i32, nodes.begin * words, nodes.size() * words, Access::read);
}

}  // namespace

GroupTransfers::GroupTransfers(const Layout& layout, Program& program, CodePlaces& places,
                               int group, MeshAxes axes, Range elements)
    : levels(layout.levels(axes)),
      whole(elements),
      node_part(levels.node_part(whole, layout.mesh.index(program.rank, axes))),
      own_part(levels.own_part(whole, layout.mesh.index(program.rank, axes))),
      program_(program),
      places_(places),
      group_(group),
      compression_(layout.compression),
      node_(layout.mesh.index(program.rank, axes) / levels.within),
      within_(channel_along(layout.mesh, program.rank, axes)),
      across_(within_) {
  if (levels.within == 1 || levels.across == 1) return;
  const std::vector<int> all = within_.ranks;
  const int in_node = within_.index_of(program.rank) % levels.within;
  const auto first = all.begin() + std::ptrdiff_t{node_} * levels.within;
  across_ = {within_.name + " across nodes", {}, kLinkCtas};
  for (int node = 0; node < levels.across; ++node) {
    across_.ranks.push_back(all[node * levels.within + in_node]);
  }
  within_ = {within_.name + " in node", {first, first + levels.within}};
}

void GroupTransfers::gather_across_nodes(const Store& from, const Store& to,
                                         Compression compression, Instructions& added) {
  const Operand own = from.at(own_part, Access::read), all = to.at(node_part, Access::write);
  if (compression == Compression::none) {
    return added.push_back(transfer(Transfer::all_gather, across_, own, all));
  }
  const Operand codes = take_codes(places_.incoming);
  const Operand own_codes = in_one_row(codes, {node_, node_ + 1}),
                all_codes = in_one_row(codes, {0, levels.across});
  added.push_back(kernel(ops::encode_int8, own, own_codes));
  added.push_back(transfer(Transfer::all_gather, across_, own_codes, all_codes));
  added.push_back(kernel(ops::decode_int8, all_codes, all));
}

void GroupTransfers::gather_within_node(const Store& from, const Store& to, Instructions& added) {
  if (levels.within == 1) return;
  added.push_back(transfer(Transfer::all_gather, within_, from.at(node_part, Access::read),
                           to.at(whole, Access::write)));
}

void GroupTransfers::reduce_scatter(const Store& from, const Store& to, Instructions& added) {
  if (levels.across == 1) return scatter_within_node(from, to, added);
  scatter_within_node(from, from, added);
  scatter_across_nodes(from, to, added);
}

void GroupTransfers::all_reduce(const Store& store,
                                const std::function<Instructions&()>& next_stage) {
  Instructions& first = next_stage();
  const auto sum_in_place = [&](const Channel& channel, Range elements) {
    const Operand operand = store.at(elements, Access::read);
    first.push_back(transfer(Transfer::all_reduce, channel, operand, operand));
  };
  if (levels.across == 1) {
    if (levels.within > 1) sum_in_place(within_, whole);
    return;
  }
  scatter_within_node(store, store, first);
  if (compression_ == Compression::none) {
    sum_in_place(across_, node_part);
  } else {
    scatter_across_nodes(store, store, first);
    gather_across_nodes(store, store, compression_, next_stage());
  }
  if (levels.within > 1) gather_within_node(store, store, next_stage());
}

void GroupTransfers::scatter_within_node(const Store& from, const Store& to, Instructions& added) {
  if (levels.within == 1) return;
  added.push_back(transfer(Transfer::reduce_scatter, within_, from.at(whole, Access::read),
                           to.at(node_part, Access::write)));
}

void GroupTransfers::scatter_across_nodes(const Store& from, const Store& to, Instructions& added) {
  const Operand terms = from.at(node_part, Access::read), sum = to.at(own_part, Access::write);
  if (compression_ == Compression::none) {
    return added.push_back(transfer(Transfer::reduce_scatter, across_, terms, sum));
  }
  const Operand sent = take_codes(places_.outgoing), received = take_codes(places_.incoming);
  added.push_back(kernel(ops::encode_int8, terms, in_one_row(sent, {0, levels.across})));
  added.push_back(transfer(Transfer::all_to_all, across_, sent, received));
  added.push_back(kernel(ops::decode_int8, received, sum));
}

Operand GroupTransfers::take_codes(int& place) {
  const std::int64_t words = own_part.size() / Int8Block::kElements * Int8Block::kWords;
  const View view{{DType::i32, levels.across, words}, words};
  if (place < 0) place = static_cast<int>(program_.buffers.size());
  return {program_.add({.role = Role::staging, .bytes = view.bytes(), .place = place}), view};
}

Instruction GroupTransfers::transfer(Transfer kind, const Channel& channel, const Operand& from,
                                     const Operand& to) {
  return {kind,
          {from.as(Access::read), to.as(Access::write)},
          program_.stream(channel),
          {.group = group_}};
}

Instruction GroupTransfers::kernel(const Op& op, const Operand& from, const Operand& to) {
  Instruction instruction = launch(op, {from.as(Access::read)}, {to.as(Access::write)});
  instruction.stream = program_.stream(side_kernels(Tier::device));
  instruction.origin.group = group_;
  return instruction;
}

}  // namespace sennit::passes
