#include <algorithm>

#include "program/verifier/checks.h"

namespace sennit::verifier {
namespace {

class SnapshotCheck {
 public:
  explicit SnapshotCheck(const Subject& subject) : subject_(subject), program_(subject.program) {
    if (subject.compiler.purpose != Purpose::train) return;
    for (const GroupState& state : subject.state.groups) list_segments(state);
  }

  void run() {
    bool begun = false;
    for (index_ = 0; index_ < subject_.length(); ++index_) {
      const Instruction& instruction = program_.instructions[index_];
      if (!program_.is_in_snapshot(instruction)) {
        if (begun) subject_.reject(index_, "follows a part of the snapshot");
        continue;
      }
      begun = true;
      if (std::holds_alternative<Copy>(instruction.action)) {
        stage(instruction.operands[0], instruction.operands[1]);
      } else if (subject_.state.staging.empty()) {
        write_in_place(instruction.operands);
      } else {
        write_staged(instruction.operands);
      }
    }
    if (segment_ < segments_.size() || staged_ > 0) {
      subject_.reject(-1, "the snapshot leaves out some of the rank's state");
    }
  }

 private:
  /// A checkpoint has the saved slots of one member after another.
  void list_segments(const GroupState& state) {
    const ParameterGroup& group = subject_.compiler.groups.all[state.group];
    const std::vector<StateSlot>& slots = group.slots;
    for (int member = 0; member < state.owned.size(); ++member) {
      const int id = group.members[member].parameter;
      const bool is_left_out = subject_.compiler.model.parameters[id].saved != Saved::whole;
      if (is_left_out && !group.is_frozen()) subject_.reject(-1, "a trained weight is not saved");
      if (is_left_out || state.owned[member].empty()) continue;
      for (int slot = 0; slot < slots.size(); ++slot) {
        if (slots[slot].is_saved) segments_.push_back({&state, member, slot});
      }
    }
  }

  /// Returns how many elements it is.
  std::int64_t take(const Operand& from) {
    if (segment_ == segments_.size()) subject_.reject(index_, "saves more than the rank owns");
    const Store& store = segments_[segment_].store();
    const Range owned = segments_[segment_].elements(), elements = subject_.elements_of(from);
    if (from.buffer != store.buffer || from.view.shape.dtype != store.dtype ||
        elements.begin != owned.begin + taken_ || elements.end > owned.end) {
      subject_.reject(index_, "does not take what comes next in the rank's checkpoint");
    }
    taken_ += elements.size();
    if (taken_ == owned.size()) {
      taken_ = 0;
      ++segment_;
    }
    return elements.size();
  }

  void write_in_place(const std::vector<Operand>& operands) {
    if (operands.size() != 1 || operands[0].view.shape.dtype != DType::f32 ||
        !subject_.compiler.layout.target.host_reaches(subject_.buffer_of(operands[0]).tier)) {
      subject_.reject(index_, "writes values that have to be staged");
    }
    take(operands[0]);
  }

  /// The staging buffer whose turn it is, or -1 if there is none.
  int tile() const {
    const std::vector<int>& ring = subject_.state.staging;
    return ring.empty() ? -1 : ring[tiles_written_ % ring.size()];
  }

  void stage(const Operand& from, const Operand& to) {
    staged_ += take(from) * size_of(DType::f32);
    if (to.buffer != tile() || to.view.offset + to.view.bytes() != staged_) {
      subject_.reject(index_, "does not stage its values behind those before them");
    }
    if (from.view.shape.dtype != DType::f32) narrow_.push_back(program_.addresses(to));
  }

  void write_staged(const std::vector<Operand>& operands) {
    const auto is_at = [&](const Operand& operand, Range bytes) {
      return operand.buffer == tile() && program_.addresses(operand) == bytes;
    };
    const std::int64_t start = program_.buffers[tile()].offset;
    if (operands.empty() || staged_ == 0 || !is_at(operands[0], {start, start + staged_}) ||
        !std::equal(operands.begin() + 1, operands.end(), narrow_.begin(), narrow_.end(), is_at)) {
      subject_.reject(index_, "does not write just what has been staged");
    }
    ++tiles_written_;
    staged_ = 0;
    narrow_.clear();
  }

  const Subject& subject_;
  const Program& program_;
  std::vector<Segment> segments_;
  std::size_t segment_ = 0, tiles_written_ = 0;
  std::int64_t taken_ = 0;   // elements of that segment
  std::int64_t staged_ = 0;  // bytes of the tile, once widened
  std::vector<Range> narrow_;
  int index_ = 0;
};

}  // namespace

void check_snapshot(const Subject& subject) { SnapshotCheck(subject).run(); }

}  // namespace sennit::verifier
