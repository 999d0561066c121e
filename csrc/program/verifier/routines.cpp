#include <array>
#include <map>
#include <optional>
#include <tuple>

#include "program/verifier/checks.h"

namespace sennit::verifier {
namespace {

/// What a buffer of activations is for. A block's output counts as the next block's input.
struct Meaning {
  Slot slot;
  int block = 0, micro_batch = 0;

  friend bool operator==(const Meaning&, const Meaning&) = default;
};

class RoutineCheck {
 public:
  explicit RoutineCheck(const Subject& subject)
      : subject_(subject),
        compiler_(subject.compiler),
        micro_batches_(compiler_.schedule.micro_batches),
        steps_run_(compiler_.blocks.size() * micro_batches_),
        meanings_(subject.program.buffers.size()) {}

  void run() {
    for (index_ = 0; index_ < subject_.length(); ++index_) {
      const Instruction& instruction = subject_.program.instructions[index_];
      const Origin& origin = instruction.origin;
      if (subject_.is_move(instruction)) pass_meaning(instruction);
      if (!is_step(instruction) && is(instruction, ops::quantize)) note_codes(instruction);
      if (!is_step(instruction) && !is_link(instruction)) continue;
      if (origin.block < 0 || origin.block >= compiler_.blocks.size() || origin.micro_batch < 0 ||
          origin.micro_batch >= micro_batches_) {
        subject_.reject(index_, "serves a block or a micro-batch that does not exist");
      }
      if (is_link(instruction)) {
        check_link(instruction);
      } else {
        check_step(instruction);
      }
    }
    for (int block = 0; block < compiler_.blocks.size(); ++block) {
      if (subject_.runs_block(block)) check_finished(block);
    }
  }

 private:
  std::size_t& steps_run(const Origin& origin) {
    return steps_run_[origin.block * micro_batches_ + origin.micro_batch][index_of(origin.phase)];
  }

  void pass_meaning(const Instruction& move) {
    const std::optional<Meaning>& meaning = meanings_[move.operands[0].buffer];
    std::optional<Meaning>& known = meanings_[move.operands[1].buffer];
    if (known && known != meaning) subject_.reject(index_, "mixes up different activations");
    known = meaning;
  }

  void note_codes(const Instruction& quantize) {
    using enum Slot::Kind;
    constexpr std::array kOutputs{weight_codes, weight_scales, transposed_codes, transposed_scales};
    const Operand& source = quantize.operands[0];
    for (std::size_t i = 0; i < kOutputs.size() && i + 1 < quantize.operands.size(); ++i) {
      codes_[quantize.operands[i + 1].buffer] = {kOutputs[i], subject_.group_of(source),
                                                 subject_.elements_of(source).begin};
    }
  }

  void check_finished(int block) {
    for (int micro_batch = 0; micro_batch < micro_batches_; ++micro_batch) {
      for (const Phase phase : kPhases) {
        const std::size_t steps = compiler_.blocks[block]->routines[index_of(phase)].steps.size();
        const std::size_t run = steps_run({block, micro_batch, phase});
        if (run == steps) continue;
        subject_.reject(-1, "block {} runs {} of the {} steps of its {} for micro-batch {}", block,
                        run, steps, letter_of(phase), micro_batch);
      }
    }
  }

  /// The values between two blocks cross a link in the order of their slots.
  void check_link(const Instruction& link) {
    const auto& [block, micro_batch, phase, group, line] = link.origin;
    const std::vector<View>& views = compiler_.blocks[block]->inputs;
    const int slot = links_run_[{link.stream, block, micro_batch, phase}]++;
    const Operand& operand = link.operands[0];
    if (views.empty() || operand.view.shape != views[slot % views.size()].shape) {
      subject_.reject(index_, "does not carry the input of its block");
    }
    const Slot::Kind kind =
        phase == Phase::forward ? Slot::Kind::input : Slot::Kind::input_gradient;
    check_meaning(operand, {{kind, static_cast<int>(slot % views.size())}, block, micro_batch});
  }

  void check_step(const Instruction& instruction) {
    const Origin& origin = instruction.origin;
    const Routine& routine = compiler_.blocks[origin.block]->routines[index_of(origin.phase)];
    const std::size_t position = steps_run(origin)++;
    if (!subject_.runs_block(origin.block) || position >= routine.steps.size()) {
      subject_.reject(index_, "is a step too many");
    }
    const RoutineStep& step = routine.steps[position];
    if (!performs(instruction, step) ||
        instruction.operands.size() != step.inputs.size() + step.outputs.size()) {
      subject_.reject(index_, "stands where its routine has {}", step.op->name);
    }
    // Only the first term of a weight's gradient may be set, as the check of gradients sees to.
    const bool sets_output =
        step.op->may_set && !attributes_of(instruction).get<bool>("accumulate");
    const Operand* operand = instruction.operands.data();
    for (const auto* references : {&step.inputs, &step.outputs}) {
      for (const Reference& reference : *references) {
        const View &view = operand->view, &wanted = reference.view;
        const Access access =
            sets_output && reference.access == Access::update ? Access::write : reference.access;
        const bool right =
            reference.slot < 0
                ? operand->buffer < 0
                : operand->buffer >= 0 && operand->access == access &&
                      std::tie(view.shape, view.stride, view.column, operand->alias_id) ==
                          std::tie(wanted.shape, wanted.stride, wanted.column,
                                   reference.alias_id) &&
                      supplies(*operand, routine.frame[reference.slot].slot, wanted, origin);
        if (!right) {
          subject_.reject(index_, "has the wrong values as its operand {}",
                          operand - instruction.operands.data());
        }
        ++operand;
      }
    }
  }

  bool performs(const Instruction& instruction, const RoutineStep& step) const {
    if (!step.is_collective()) return is(instruction, *step.op);
    return is(instruction, step.op->transfer) && subject_.runs_along(instruction, step.axis()) &&
           (step.op != &ops::shift || shifts_by(instruction, step.attributes.get<int>("distance")));
  }

  bool shifts_by(const Instruction& exchange, int distance) const {
    const Channel& channel = subject_.program.streams[exchange.stream];
    const int self = channel.index_of(subject_.program.rank);
    const auto follows = [&](int later, int earlier) {
      return later == (earlier + distance) % std::ssize(channel.ranks);
    };
    const std::vector<Route>& routes = exchange.routes;
    return routes.size() == 2 && follows(routes[0].peer, self) && follows(self, routes[1].peer);
  }

  /// Whether the operand is the view `within` of the slot.
  bool supplies(const Operand& operand, Slot slot, const View& within, const Origin& origin) {
    const State& state = subject_.state;
    const std::int64_t start = operand.view.offset - within.offset;
    const auto lies_at = [&](int buffer, std::int64_t offset = 0) {
      return operand.buffer == buffer && start == offset;
    };
    const Model& model = compiler_.model;
    const std::int64_t tokens = compiler_.layout.tokens();
    const auto router = [&] { return model.blocks[origin.block].routers[slot.index]; };
    Meaning meaning{slot, origin.block, origin.micro_batch};
    switch (slot.kind) {
      using enum Slot::Kind;
      case weight:
      case weight_gradient: {
        const int parameter = compiler_.model.blocks[origin.block].parameters[slot.index];
        const auto [group, element] = compiler_.groups.positions[parameter];
        const Buffer& buffer = subject_.buffer_of(operand);
        const Role role = slot.kind == weight ? Role::weights : Role::gradients;
        return buffer.group == group && (buffer.role == role || buffer.role == Role::window) &&
               start == (element - buffer.first_element) * size_of(within.shape.dtype);
      }
      case weight_codes:
      case weight_scales:
      case transposed_codes:
      case transposed_scales: {
        const int parameter = compiler_.model.blocks[origin.block].parameters[slot.index];
        const auto [group, element] = compiler_.groups.positions[parameter];
        return start == 0 && codes_[operand.buffer] == std::tuple(slot.kind, group, element);
      }
      case constant: return lies_at(state.constants[slot.index]);
      case loss: return lies_at(state.totals, offsetof(Totals, loss));
      case spare_loss: return lies_at(state.totals, offsetof(Totals, spare_loss));
      case metric: return lies_at(state.totals, metric_offset(slot.index));
      case dropout_key: return lies_at(state.batch, offsetof(BatchHeader, dropout_key));
      case batch: {
        const std::int64_t row = origin.micro_batch * compiler_.layout.micro_batch_tokens();
        return lies_at(state.batch,
                       batch_offset(model, slot.index, tokens) + row * size_of(within.shape.dtype));
      }
      case router_shares: return lies_at(state.batch, shares_offset(model, router(), tokens));
      case router_bias: return lies_at(state.batch, bias_offset(model, router(), tokens));
      case expert_counts: return lies_at(state.totals, counts_offset(model, router()));
      case logit_peaks:
        return lies_at(state.totals,
                       state.peak_offsets[origin.block] + slot.index * size_of(DType::f64));
      case cache: return lies_at(state.caches[origin.block][slot.index].kept);
      case output: {
        const std::vector<View>& passed = compiler_.blocks[origin.block]->outputs;
        if (slot.index >= passed.size()) {
          return lies_at(state.caches[origin.block][slot.index - passed.size()].update);
        }
        if (origin.block + 1 == compiler_.blocks.size()) {
          return lies_at(state.output, origin.micro_batch * passed[0].bytes());
        }
        meaning = {{input, slot.index}, origin.block + 1, origin.micro_batch};
        break;
      }
      case output_gradient:
        meaning = {{input_gradient, slot.index}, origin.block + 1, origin.micro_batch};
        break;
      default: break;
    }
    check_meaning(operand, meaning);
    return start == 0;
  }

  void check_meaning(const Operand& operand, const Meaning& meaning) {
    std::optional<Meaning>& known = meanings_[operand.buffer];
    if (subject_.buffer_of(operand).role != Role::activations || (known && *known != meaning)) {
      subject_.reject(index_, "takes buffer {} for something that it does not hold",
                      operand.buffer);
    }
    known = meaning;
  }

  const Subject& subject_;
  const Compiler& compiler_;
  const int micro_batches_;
  std::vector<std::array<std::size_t, kPhases.size()>> steps_run_;  // by block and micro-batch
  std::map<std::tuple<int, int, int, Phase>, int> links_run_;       // by stream and origin
  std::vector<std::optional<Meaning>> meanings_;                    // by buffer
  /// By buffer: what it has in FP8, and of the weight at which element of which group.
  std::map<int, std::tuple<Slot::Kind, int, std::int64_t>> codes_;
  int index_ = 0;
};

}  // namespace

void check_routines(const Subject& subject) { RoutineCheck(subject).run(); }

}  // namespace sennit::verifier
