// Hides tensor collectives behind their own matmuls, as Megatron's `--tp-comm-overlap` and
// torchtitan's async TP do. A piece is one rank's rows, and a rank's own piece needs no transfer.
// So that is multiplied first after a gather, and last before a sum. On rank 0 of three:
//
//     all = all_gather(x)           x2 = shift(x, 1), x1 = shift(x, 2)
//     h = linear(all, up)     ->    h0 = linear(x, up), h2 = linear(x2, up), h1 = linear(x1, up)
//
//     terms = linear(h, down)       a = shift(linear(h1, down), 1), b = shift(linear(h2, down), 2)
//     y = reduce_scatter(terms) ->  y = sum_segments(linear(h0, down), a and b)
//
// Each term goes straight to the rank that sums it, in fp32. Without sequence parallelism, each
// piece is all-reduced beside the next one's matmul. In FP8 each piece is quantised by itself.

#include "graph/tensor_overlap.h"

#include <algorithm>
#include <functional>

#include "core/fp8.h"

namespace sennit {
namespace {

enum Fp8Input : std::uint8_t { kCodes, kWeightCodes, kScales, kWeightScales, kBias };

class CollectiveCutter {
 public:
  CollectiveCutter(Graph& graph, const Phases& phases, std::vector<int>& phase,
                   const AxisPlace& tensor, std::int64_t least_rows)
      : graph_(graph), phases_(phases), phase_(phase), tensor_(tensor), least_rows_(least_rows) {}

  void run() {
    std::vector<int> exposed;
    std::ranges::copy_if(phase_, std::back_inserter(exposed),
                         [&](int node) { return is_exposed(node); });
    for (const int collective : exposed) {
      if (node(collective).op == &ops::all_gather) {
        cut_gather(collective);
      } else {
        cut_sum(collective);
      }
    }
  }

 private:
  using Place = std::vector<int>::iterator;
  /// Gives one piece's rows of a value.
  using RowsOf = std::function<ValueId(ValueId)>;

  const Node& node(int index) const { return graph_.nodes[index]; }
  Place place_of(int index) const { return std::ranges::find(phase_, index); }
  int maker_of(ValueId value) const { return graph_.values[value].producer; }
  int rank_after(int distance) const {
    return (tensor_.rank + distance + tensor_.size) % tensor_.size;
  }

  Place first_reader(ValueId value) const {
    return std::ranges::find_if(
        phase_, [&](int index) { return std::ranges::count(node(index).inputs, value) > 0; });
  }

  std::int64_t count_readers(ValueId value) const {
    std::int64_t count = std::ranges::count(graph_.outputs, value);
    for (const std::vector<int>& phase : phases_) {
      for (const int index : phase) count += std::ranges::count(node(index).inputs, value);
    }
    return count;
  }

  bool is_exposed(int index) const {
    const Node& it = node(index);
    const bool is_tensor_collective =
        (it.op == &ops::all_gather || it.op == &ops::reduce_scatter || it.op == &ops::all_reduce) &&
        it.attributes.get<MeshAxis>("axis") == MeshAxis::tensor;
    return is_tensor_collective &&
           std::none_of(place_of(index), first_reader(it.outputs[0]),
                        [&](int other) { return node(other).op->flops != nullptr; });
  }

  /// Whether the node is a matmul of this phase, whose pieces would give the whole's numbers.
  bool may_cut(int index) const {
    if (place_of(index) == phase_.end() || !node(index).op->is_matmul) return false;
    const Node& matmul = node(index);
    const std::int64_t rows = graph_.shape(matmul.inputs[0]).rows;
    if (rows % tensor_.size != 0 || rows / tensor_.size < least_rows_) return false;
    if (matmul.op != &ops::fp8_linear) return matmul.op->row_wise;
    const int quantizer = maker_of(matmul.inputs[kCodes]);
    return rows / tensor_.size % kFp8Tile == 0 && place_of(quantizer) != phase_.end() &&
           node(quantizer).op != &ops::quantize_norm &&
           matmul.attributes.get<Fp8Block>("a_block") != Fp8Block::tensor &&
           count_readers(matmul.inputs[kCodes]) == 1;
  }

  void cut_gather(int index) {
    const Node gather = node(index);
    const ValueId own = gather.inputs[0], whole = gather.outputs[0];
    auto reader = first_reader(whole);
    if (reader == phase_.end() || node(*reader).inputs[0] != whole) return;
    if (node(*reader).op == &ops::quantize && node(*reader).outputs[0] != kNone) {
      reader = first_reader(node(*reader).outputs[0]);
    }
    if (reader == phase_.end() || !may_cut(*reader)) return;
    const int matmul = *reader;

    std::vector<ValueId> pieces(tensor_.size, own), products(tensor_.size);
    replace(index, [&] {
      for (int distance = 1; distance < tensor_.size; ++distance) {
        pieces[rank_after(-distance)] = shift(own, gather, distance);
      }
    });
    auto after = replace_matmul(matmul, [&](const Node& uncut) {
      for (int distance = 0; distance < tensor_.size; ++distance) {
        const int rank = rank_after(-distance);
        products[rank] = multiply(uncut, [&](ValueId value) {
          return value == whole ? pieces[rank] : rows_of(value, rank);
        });
      }
      take_over(uncut.outputs[0], join(products));
    });
    if (count_readers(whole) == 0) return;
    insert(after, [&] {
      // The rank's own rows may be kept for the backward pass, which the whole must not be.
      pieces[tensor_.rank] = graph_.apply(ops::copy, {own}, {{"dtype", graph_.shape(own).dtype}});
      take_over(whole, join(pieces));
    });
  }

  void cut_sum(int index) {
    const Node sum = node(index);
    const ValueId terms = sum.inputs[0];
    if (!may_cut(maker_of(terms)) || count_readers(terms) > 1) return;

    std::vector<ValueId> arriving;
    ValueId own = kNone;
    replace_matmul(maker_of(terms), [&](const Node& uncut) {
      const auto term_for = [&](int rank) {
        return multiply(uncut, [&](ValueId value) { return rows_of(value, rank); });
      };
      if (sum.op == &ops::all_reduce) {
        for (int rank = 0; rank < tensor_.size; ++rank) {
          arriving.push_back(graph_.apply(ops::all_reduce, {term_for(rank)}, sum.attributes));
        }
        return;
      }
      for (int distance = 1; distance < tensor_.size; ++distance) {
        arriving.push_back(shift(term_for(rank_after(distance)), sum, distance));
      }
      own = term_for(tensor_.rank);
    });
    replace(index, [&] {
      const ValueId all = join(arriving);
      take_over(sum.outputs[0], own == kNone ? all : graph_.apply(ops::sum_segments, {own, all}));
    });
  }

  ValueId shift(ValueId x, const Node& collective, int distance) {
    return graph_.apply(ops::shift, {x}, collective.attributes.with("distance", distance));
  }

  ValueId rows_of(ValueId value, int rank) {
    const std::int64_t rows = graph_.shape(value).rows / tensor_.size;
    return slice(graph_, value, Dim::rows, rank * rows, rows);
  }

  ValueId join(const std::vector<ValueId>& pieces) {
    return graph_.apply(ops::concat, pieces, {{"dim", Dim::rows}});
  }

  ValueId multiply(const Node& matmul, const RowsOf& rows_of) {
    const auto cut = [&](ValueId& input) { input = input == kNone ? kNone : rows_of(input); };
    std::vector<ValueId> inputs = matmul.inputs;
    const bool is_fp8 = matmul.op == &ops::fp8_linear;
    if (is_fp8) {
      Node quantizer = node(maker_of(inputs[kCodes]));
      std::ranges::for_each(quantizer.inputs, cut);
      const std::vector<ValueId> made = graph_.add(*quantizer.op, quantizer.inputs,
                                                   quantizer.attributes.with("transposed", false));
      inputs[kCodes] = made[0];
      inputs[kScales] = made[1];
    }
    for (int input = 0; input < inputs.size(); ++input) {
      if (is_fp8 ? input > kBias : !matmul.op->read_whole.contains(input)) cut(inputs[input]);
    }
    return graph_.apply(*matmul.op, std::move(inputs), matmul.attributes);
  }

  /// Has the node that was added last, which makes `made`, give a value that others read already.
  void take_over(ValueId value, ValueId made) {
    graph_.values[value].producer = maker_of(made);
    graph_.nodes[maker_of(made)].outputs[0] = value;
  }

  /// Puts the nodes that `emit` adds to the graph into the phase, and returns the place after them.
  Place insert(Place at, const std::function<void()>& emit) {
    const auto first = static_cast<int>(graph_.nodes.size());
    emit();
    for (int added = first; added < graph_.nodes.size(); ++added) at = phase_.insert(at, added) + 1;
    return at;
  }

  Place replace(int index, const std::function<void()>& emit) {
    graph_.provenance = node(index).provenance;
    return insert(phase_.erase(place_of(index)), emit);
  }

  /// In FP8, all that is left to the whole's quantiser is the transpose, which then comes last.
  Place replace_matmul(int index, const std::function<void(const Node&)>& emit) {
    const Node uncut = node(index);
    if (uncut.op != &ops::fp8_linear) return replace(index, [&] { emit(uncut); });
    const int whole = maker_of(uncut.inputs[kCodes]);
    phase_.erase(place_of(whole));
    const auto after = replace(index, [&] { emit(uncut); });
    Node& quantizer = graph_.nodes[whole];
    if (!quantizer.attributes.get<bool>("transposed")) return after;
    quantizer.attributes = quantizer.attributes.with("plain", false);
    quantizer.outputs[0] = quantizer.outputs[1] = kNone;
    return phase_.insert(after, whole);
  }

  Graph& graph_;
  const Phases& phases_;
  std::vector<int>& phase_;
  const AxisPlace tensor_;
  const std::int64_t least_rows_;
};

}  // namespace

bool overlap_tensor_collectives(Graph& graph, Phases& phases, const AxisPlace& tensor,
                                std::int64_t least_rows) {
  const std::size_t nodes = graph.nodes.size();
  for (std::vector<int>& phase : phases) {
    CollectiveCutter(graph, phases, phase, tensor, least_rows).run();
  }
  return graph.nodes.size() > nodes;
}

}  // namespace sennit
