#include <algorithm>
#include <array>

#include "program/verifier/checks.h"
#include "program/verifier/interval_map.h"

namespace sennit::verifier {
namespace {

/// Whose some rows are, and which of their columns hold values.
struct Contents {
  int buffer = -1, alias_id = 0;
  int writer = -1;
  bool full = false;           // every byte has been written, so any view may read them
  std::int64_t stride = 0;     // in bytes, as the columns are
  std::vector<Range> columns;  // none touches another

  bool belongs_to(const Operand& operand) const {
    return buffer == operand.buffer && alias_id == operand.alias_id;
  }
};

std::int64_t stride_of(const View& view) { return view.stride * size_of(view.shape.dtype); }

Range columns_of(const View& view) {
  const std::int64_t element = size_of(view.shape.dtype);
  return {view.column * element, (view.column + view.shape.cols) * element};
}

bool has_values(const Contents& contents, const View& view) {
  return contents.full ||
         (contents.stride == stride_of(view) &&
          std::any_of(contents.columns.begin(), contents.columns.end(),
                      [&](Range written) { return contains(written, columns_of(view)); }));
}

void add_columns(Contents& contents, Range added) {
  std::erase_if(contents.columns, [&](Range other) {
    if (other.end < added.begin || added.end < other.begin) return false;
    added = {std::min(added.begin, other.begin), std::max(added.end, other.end)};
    return true;
  });
  contents.full = contents.full || added.size() == contents.stride;
  if (!contents.full) contents.columns.push_back(added);
}

class MemoryCheck {
 public:
  explicit MemoryCheck(const Subject& subject) : subject_(subject), program_(subject.program) {}

  void run() {
    for (index_ = 0; index_ < subject_.length(); ++index_) {
      const Instruction& instruction = program_.instructions[index_];
      if (subject_.is_move(instruction) && subject_.group_of(instruction.operands[0]) < 0) {
        relay(instruction.operands[0], instruction.operands[1]);
        continue;
      }
      for (const Operand& operand : instruction.operands) {
        if (is_tracked(operand) && operand.access != Access::write) read(operand);
      }
      for (const Operand& operand : instruction.operands) {
        if (is_tracked(operand) && operand.access != Access::read) write(instruction, operand);
      }
    }
  }

 private:
  /// The device's batch and totals are state, but last step's values in them are of no use.
  bool is_tracked(const Operand& operand) const {
    return operand.buffer >= 0 &&
           (!subject_.buffer_of(operand).is_state() || operand.buffer == subject_.state.batch ||
            operand.buffer == subject_.state.totals);
  }

  IntervalMap<Contents>& arena_of(const Operand& operand) {
    return arenas_[static_cast<int>(subject_.buffer_of(operand).tier)];
  }

  void read(const Operand& operand) {
    arena_of(operand).visit(program_.addresses(operand), [&](Range, const Contents& contents) {
      if (contents.writer >= 0 && !contents.belongs_to(operand)) {
        subject_.reject(index_, "reads buffer {}, whose bytes hold what {} wrote for another",
                        operand.buffer, program_.describe(contents.writer));
      }
      if (!has_values(contents, operand.view)) {
        subject_.reject(index_, "reads buffer {} before it is written", operand.buffer);
      }
    });
  }

  /// Activations move with their padding, so what has no value is a fault only where it is used.
  void relay(const Operand& from, const Operand& to) {
    const Range source = program_.addresses(from);
    const std::int64_t shift = program_.addresses(to).begin - source.begin;
    std::vector<std::pair<Range, Contents>> runs;
    arena_of(from).visit(source, [&](Range run, const Contents& contents) {
      runs.emplace_back(Range{run.begin + shift, run.end + shift},
                        contents.buffer == from.buffer ? contents : Contents{});
    });
    for (auto& [run, contents] : runs) {
      contents.buffer = to.buffer;
      arena_of(to).assign(run, std::move(contents));
    }
  }

  void write(const Instruction& instruction, const Operand& operand) {
    const Range bytes = program_.addresses(operand);
    for (const Operand& other : instruction.operands) {
      if (other.buffer < 0 ||
          (other.buffer == operand.buffer && other.alias_id == operand.alias_id)) {
        continue;
      }
      if (subject_.buffer_of(other).tier == subject_.buffer_of(operand).tier &&
          !intersect(program_.addresses(other), bytes).empty()) {
        subject_.reject(index_, "writes buffer {} over another of its operands", operand.buffer);
      }
    }

    if (is_poison(instruction)) {
      return arena_of(operand).assign(bytes, {.writer = index_});
    }
    // Only a kernel spares the other columns of its rows.
    const bool spares = std::holds_alternative<Launch>(instruction.action);
    Contents fresh{operand.buffer, operand.alias_id, index_, false, stride_of(operand.view)};
    bool joins = false;
    arena_of(operand).visit(bytes, [&](Range, Contents& contents) {
      if (spares && contents.belongs_to(operand) &&
          (contents.full || contents.stride == fresh.stride)) {
        joins = true;
        contents.writer = index_;
      } else {
        contents = fresh;
      }
      add_columns(contents, columns_of(operand.view));
    });
    if (joins) return;
    add_columns(fresh, columns_of(operand.view));
    arena_of(operand).assign(bytes, std::move(fresh));  // as one run, which keeps the runs few
  }

  const Subject& subject_;
  const Program& program_;
  std::array<IntervalMap<Contents>, kTiers> arenas_;
  int index_ = 0;
};

}  // namespace

void check_memory(const Subject& subject) { MemoryCheck(subject).run(); }

}  // namespace sennit::verifier
