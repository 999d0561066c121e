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
// piece is all-reduced beside the next one's matmul. In FP8 each piece is quantised by itself. With
// two ranks, half of a matmul would hide too little, so each one's rows are two pieces. In the
// backward pass, a weight's gradient that hides nothing else runs beside the collective too.

#include "graph/tensor_overlap.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/fp8.h"

namespace sennit {
namespace {

enum Fp8Input : std::uint8_t { kCodes, kWeightCodes, kScales, kWeightScales, kBias };

class CollectiveCutter {
 public:
  CollectiveCutter(Differentiated& block, const Phases& phases, std::vector<int>& phase,
                   const AxisPlace& tensor, std::int64_t least_rows)
      : graph_(block.graph),
        input_gradients_(block.input_gradients),
        phases_(phases),
        phase_(phase),
        tensor_(tensor),
        least_rows_(least_rows) {}

  void run() {
    const std::vector<int> exposed = find_exposed();
    for (const int collective : exposed) lend_weight_gradient(collective);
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

  Place first_reader(ValueId value) const {
    return std::ranges::find_if(
        phase_, [&](int index) { return std::ranges::count(node(index).inputs, value) > 0; });
  }

  std::int64_t count_readers(ValueId value) const {
    std::int64_t count =
        std::ranges::count(graph_.outputs, value) + std::ranges::count(input_gradients_, value);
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

  std::vector<int> find_exposed() const {
    std::vector<int> exposed;
    std::ranges::copy_if(phase_, std::back_inserter(exposed),
                         [&](int index) { return is_exposed(index); });
    return exposed;
  }

  /// Nothing waits for a weight's gradient. So the latest one that hides no other collective moves
  /// down, with the node that adds it up, to run beside this one.
  void lend_weight_gradient(int collective) {
    const std::vector<int> before = phase_;
    const std::size_t exposed = find_exposed().size();
    for (auto at = std::ranges::find(before, collective); at != before.begin(); phase_ = before) {
      const Node& matmul = node(*--at);
      const bool is_free = matmul.op->is_matmul && matmul.op->may_set &&
                           matmul.provenance.chunk < 0 && !matmul.provenance.in_two_passes &&
                           node(at[1]).op == &ops::accumulate &&
                           count_readers(matmul.outputs[0]) == 1;
      if (!is_free) continue;
      const auto first = place_of(*at);
      std::rotate(first, first + 2, place_of(collective) + 1);
      if (find_exposed().size() < exposed) return;
    }
  }

  /// Into how many pieces a node may be cut. None unless it is a matmul of this phase, whose pieces
  /// would give the whole's numbers.
  int count_pieces(int index) const {
    if (place_of(index) == phase_.end() || !node(index).op->is_matmul) return 0;
    const Node& matmul = node(index);
    const bool is_fp8 = matmul.op == &ops::fp8_linear;
    if (!(is_fp8 ? may_quantize_pieces(matmul) : matmul.op->row_wise)) return 0;
    const std::int64_t rows = graph_.shape(matmul.inputs[0]).rows, grain = is_fp8 ? kFp8Tile : 1;
    for (const int pieces : {tensor_.size == 2 ? 4 : tensor_.size, tensor_.size}) {
      if (rows % (pieces * grain) == 0 && rows / pieces >= least_rows_) return pieces;
    }
    return 0;
  }

  bool may_quantize_pieces(const Node& matmul) const {
    const int quantizer = maker_of(matmul.inputs[kCodes]);
    return place_of(quantizer) != phase_.end() && node(quantizer).op != &ops::quantize_norm &&
           matmul.attributes.get<Fp8Block>("a_block") != Fp8Block::tensor &&
           count_readers(matmul.inputs[kCodes]) == 1;
  }

  /// The pieces of the rows of the rank that lies so far after this one.
  std::vector<int> pieces_at(int distance, int pieces) const {
    std::vector<int> found(pieces / tensor_.size);
    const int rank = (tensor_.rank + distance + tensor_.size) % tensor_.size;
    std::iota(found.begin(), found.end(), rank * pieces / tensor_.size);
    return found;
  }

  void cut_gather(int index) {
    const Node gather = node(index);
    const ValueId own = gather.inputs[0], whole = gather.outputs[0];
    auto reader = first_reader(whole);
    if (reader == phase_.end() || node(*reader).inputs[0] != whole) return;
    if (node(*reader).op == &ops::quantize && node(*reader).outputs[0] != kNone) {
      reader = first_reader(node(*reader).outputs[0]);
    }
    const int matmul = reader == phase_.end() ? -1 : *reader, pieces = count_pieces(matmul);
    if (pieces == 0) return;

    std::vector<ValueId> gathered(pieces), products(pieces);
    const int each = pieces / tensor_.size;
    replace(index, [&] {
      for (int distance = 0; distance < tensor_.size; ++distance) {
        for (const int piece : pieces_at(-distance, pieces)) {
          const ValueId rows = rows_of(own, piece % each, each);
          gathered[piece] = distance == 0 ? rows : shift(rows, gather, distance);
        }
      }
    });
    const auto after = replace_matmul(matmul, [&](const Node& uncut) {
      for (int distance = 0; distance < tensor_.size; ++distance) {
        for (const int piece : pieces_at(-distance, pieces)) {
          products[piece] = multiply(uncut, [&](ValueId value) {
            return value == whole ? gathered[piece] : rows_of(value, piece, pieces);
          });
        }
      }
      take_over(uncut.outputs[0], join(products));
    });
    if (count_readers(whole) == 0) return;
    insert(after, [&] {
      // The rank's own rows may be kept for the backward pass, which the whole must not be.
      for (const int piece : pieces_at(0, pieces)) {
        gathered[piece] =
            graph_.apply(ops::copy, {gathered[piece]}, {{"dtype", graph_.shape(own).dtype}});
      }
      take_over(whole, join(gathered));
    });
  }

  void cut_sum(int index) {
    const Node sum = node(index);
    const ValueId terms = sum.inputs[0];
    const int pieces = count_pieces(maker_of(terms));
    if (pieces == 0 || count_readers(terms) > 1) return;

    std::vector<ValueId> arriving, own;
    replace_matmul(maker_of(terms), [&](const Node& uncut) {
      const auto term = [&](int piece) {
        return multiply(uncut, [&](ValueId value) { return rows_of(value, piece, pieces); });
      };
      if (sum.op == &ops::all_reduce) {
        for (int piece = 0; piece < pieces; ++piece) {
          arriving.push_back(graph_.apply(ops::all_reduce, {term(piece)}, sum.attributes));
        }
        return;
      }
      for (int distance = 1; distance < tensor_.size; ++distance) {
        for (const int piece : pieces_at(distance, pieces))
          arriving.push_back(shift(term(piece), sum, distance));
      }
      for (const int piece : pieces_at(0, pieces)) own.push_back(term(piece));
    });
    replace(index, [&] {
      const ValueId all = join(arriving);
      take_over(sum.outputs[0],
                own.empty() ? all : graph_.apply(ops::sum_segments, {join(own), all}));
    });
  }

  ValueId shift(ValueId x, const Node& collective, int distance) {
    return graph_.apply(ops::shift, {x}, collective.attributes.with("distance", distance));
  }

  ValueId rows_of(ValueId value, int piece, int pieces) {
    const std::int64_t rows = graph_.shape(value).rows / pieces;
    return slice(graph_, value, Dim::rows, piece * rows, rows);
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
  const std::vector<ValueId>& input_gradients_;
  const Phases& phases_;
  std::vector<int>& phase_;
  const AxisPlace tensor_;
  const std::int64_t least_rows_;
};

}  // namespace

bool overlap_tensor_collectives(Differentiated& block, Phases& phases, const AxisPlace& tensor,
                                std::int64_t least_rows) {
  const std::size_t nodes = block.graph.nodes.size();
  for (std::vector<int>& phase : phases) {
    CollectiveCutter(block, phases, phase, tensor, least_rows).run();
  }
  return block.graph.nodes.size() > nodes;
}

}  // namespace sennit
