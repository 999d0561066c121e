// Starts each collective early and waits for it late, so that the nodes in between overlap it. The
// collectives of one axis share a stream, on which the more urgent one usually goes first:
//
//     a = all_gather(x), f = linear(a, w)          a = all_gather(x), b = all_gather(y)
//     s = reduce_scatter(f), u = combine(s)   ->   f = linear(a, w), s = reduce_scatter(f)
//     b = all_gather(y), g = linear(b, w)          g = linear(b, w), u = combine(s)
//
// All ranks have to choose the same order. Their graphs differ in sizes, and in slices and copies,
// but they have the same large kernels. So time is counted in those alone.

#include "graph/transfer_order.h"

#include <algorithm>
#include <map>

#include "graph/ops.h"

namespace sennit {
namespace {

bool is_transfer(const Node& node) { return node.op->kind == Op::Kind::transfer; }
bool is_layout(const Node& node) { return node.op->kind == Op::Kind::layout; }

class TransferOrder {
 public:
  TransferOrder(const Graph& graph, std::vector<int>& phase) : graph_(graph), phase_(phase) {}

  void run() {
    delay_unpacking();
    std::vector<int> placed;
    for (const int transfer : transfers_by_deadline()) {
      start_early(transfer, placed);
      placed.push_back(transfer);
    }
  }

 private:
  using Place = std::vector<int>::iterator;

  Place place_of(int node) const { return std::ranges::find(phase_, node); }
  int maker_of(ValueId value) const { return value == kNone ? -1 : graph_.values[value].producer; }
  bool has_floats(ValueId value) const {
    return value != kNone && is_float(graph_.shape(value).dtype);
  }
  bool reads(int node, int maker) const {
    return std::ranges::any_of(graph_.nodes[node].inputs,
                               [&](ValueId input) { return maker_of(input) == maker; });
  }

  /// Moves what only rearranges a transfer's result down to its first reader. It reads no other
  /// floats, so none lives longer for that.
  void delay_unpacking() {
    std::vector<bool> arrives(graph_.nodes.size());
    const auto has_arrived = [&](ValueId value) {
      return maker_of(value) >= 0 && arrives[maker_of(value)];
    };
    std::vector<int> delayed;
    for (const int index : phase_) {
      const Node& node = graph_.nodes[index];
      const bool unpacks = !is_transfer(node) && node.op->flops == nullptr &&
                           std::ranges::any_of(node.inputs, has_arrived) &&
                           std::ranges::none_of(node.inputs, [&](ValueId input) {
                             return has_floats(input) && !has_arrived(input);
                           });
      arrives[index] = is_transfer(node) || (unpacks && is_layout(node));
      if (unpacks) delayed.push_back(index);
    }
    for (auto node = delayed.rbegin(); node != delayed.rend(); ++node) {
      const auto at = place_of(*node);
      std::rotate(at, at + 1,
                  std::find_if(at + 1, phase_.end(), [&](int next) { return reads(next, *node); }));
    }
  }

  /// Where a kernel or another transfer first needs a node's result.
  Place deadline_of(int node) const {
    std::vector<int> carriers{node};
    for (auto at = place_of(node); at != phase_.end(); ++at) {
      if (std::ranges::none_of(carriers, [&](int maker) { return reads(*at, maker); })) continue;
      if (!is_layout(graph_.nodes[*at])) return at;
      carriers.push_back(*at);
    }
    return phase_.end();
  }

  std::vector<int> transfers_by_deadline() const {
    std::multimap<std::int64_t, int> by_deadline;
    for (const int node : phase_) {
      if (is_transfer(graph_.nodes[node]))
        by_deadline.emplace(work_within(phase_.begin(), deadline_of(node)), node);
    }
    std::vector<int> transfers;
    transfers.reserve(by_deadline.size());
    for (const auto& [deadline, transfer] : by_deadline) transfers.push_back(transfer);
    return transfers;
  }

  /// The large kernels in a stretch. A matmul with a column of ones is only a sum.
  std::int64_t work_within(Place begin, Place end) const {
    return std::count_if(begin, end, [&](int index) {
      const Node& node = graph_.nodes[index];
      const bool sums = node.op->is_matmul && graph_.made_by(ops::fill, node.inputs[1]) != nullptr;
      return node.op->flops != nullptr && !sums && !node.provenance.round.overflows();
    });
  }

  /// Whether the node only picks or packs what a transfer sends, or makes it again from what an
  /// earlier phase has kept.
  bool packs(const Node& node) const {
    if (is_transfer(node) || node.op->flops != nullptr || node.inputs.empty()) return false;
    const auto is_new = [&](ValueId input) {
      return has_floats(input) && place_of(maker_of(input)) != phase_.end();
    };
    return node.op == &ops::slice || node.op->recomputed == Op::Recomputed::always ||
           std::ranges::none_of(node.inputs, is_new);
  }

  /// Moves up what packs a node's inputs, and returns the first place that the node could take.
  Place make_ready(int node) {
    for (const ValueId input : graph_.nodes[node].inputs) {
      const int maker = maker_of(input);
      if (maker < 0 || !packs(graph_.nodes[maker]) || place_of(maker) == phase_.end()) continue;
      const auto to = make_ready(maker), from = place_of(maker);
      std::rotate(to, from, from + 1);
    }
    auto ready = place_of(node);
    while (ready != phase_.begin() && !reads(node, ready[-1])) --ready;
    return ready;
  }

  /// It passes a more urgent transfer of its axis only if that is not ready until most of the work
  /// that could hide this one is done.
  void start_early(int transfer, const std::vector<int>& urgent) {
    const auto ready = make_ready(transfer), from = place_of(transfer);
    const std::int64_t slack = work_within(ready, deadline_of(transfer));
    const auto axis_of = [&](int node) { return graph_.nodes[node].attributes.get("axis"); };
    const auto goes_before = [&](Place other) {
      return std::ranges::count(urgent, *other) > 0 && axis_of(*other) == axis_of(transfer) &&
             2 * work_within(ready, other) <= slack;
    };
    auto to = from;
    while (to != ready && !goes_before(to - 1)) --to;
    std::rotate(to, from, from + 1);
  }

  const Graph& graph_;
  std::vector<int>& phase_;
};

}  // namespace

void order_transfers(Graph& graph, std::vector<int>& phase) {
  int serial = 0;
  for (const int index : phase) {
    Node& node = graph.nodes[index];
    if (is_transfer(node)) node.attributes = node.attributes.with("serial", serial++);
  }
  TransferOrder(graph, phase).run();
}

}  // namespace sennit
