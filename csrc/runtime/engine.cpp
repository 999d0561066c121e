#include "runtime/engine.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/arithmetic.h"
#include "core/progress.h"
#include "core/text.h"
#include "program/verifier/verifier.h"
#include "runtime/alone.h"
#include "storage/file.h"

namespace sennit {
namespace {

std::string read_table(const std::string& schedule) {
  if (!is_table_file(schedule)) return {};
  const File file = File::open_input(schedule, "check parallel.schedule");
  if (file.size() > 256 * kMiB) refuse("{} is too large to be a schedule table", schedule);
  return file.read_text(0, file.size());
}

/// A program grows with its state, so one that is far too large would not even compile.
void check_room(const State& state, const Device& device, int rank) {
  std::int64_t needed = 0;
  for (const Buffer& buffer : state.buffers) {
    if (buffer.tier == Tier::device) needed = checked_add(needed, buffer.bytes);
  }
  if (const std::int64_t room = device.available(Tier::device); needed > room) {
    refuse(
        "rank {} needs {} of device memory for its state alone, and has {}; try more ranks, with a "
        "higher parallel.zero, parallel.tensor or parallel.pipeline",
        rank, format_bytes(needed), format_bytes(room));
  }
}

void verify(const Compiler& compiler, const Program& program) {
  verify_rank(compiler, program);
  // Ranks along the other axes run the same transfers, so this rank's pipeline stands for them all.
  std::vector<Program> column;
  column.reserve(compiler.layout.mesh.pipeline);
  for (int rank = 0; rank < compiler.layout.mesh.pipeline; ++rank) {
    column.push_back(compiler.outline(rank));
  }
  verify_transfers(column);
}

}  // namespace

Engine::Engine(World& world, const Config& config, Model model,
               const std::vector<Purpose>& purposes)
    : world(world), model_(std::move(model)), backend_(open_backend(config, world)) {
  together(world, [&] { compile(config, purposes); });
  machine_.emplace(world, backend_, programs_);
  together(world, [&] {
    for (const Program& program : programs_) {
      const std::optional<std::int64_t> seed = config.debug.shuffle_order;
      executors_.push_back(seed ? make_shuffled_executor(*machine_, program, *seed)
                                : std::make_unique<Executor>(*machine_, program));
    }
    for (std::size_t i = 0; i < model_.constants.size(); ++i) {
      write(state_.constants[i], 0, std::as_bytes(std::span(model_.constants[i].values)));
    }
  });
  const std::span<std::int32_t> positions = column<std::int32_t>(BatchField::positions);
  for (std::size_t i = 0; i < positions.size(); ++i) {
    positions[i] = static_cast<std::int32_t>(i % layout().seq_len);
  }
}

void Engine::compile(const Config& config, const std::vector<Purpose>& purposes) {
  freeze(model_, config.model.freeze);
  const auto is_frozen = [](const Parameter& parameter) { return parameter.frozen; };
  if (purposes.front() != Purpose::train) {
    for (Parameter& parameter : model_.parameters) parameter.frozen = true;
  } else if (std::all_of(model_.parameters.begin(), model_.parameters.end(), is_frozen)) {
    refuse("every parameter is frozen, so there is nothing to train; check model.freeze");
  }
  const Layout resolved = resolve_layout(model_, config, world.size(), backend_.target,
                                         read_table(config.parallel.schedule));
  const Coordinates at = resolved.mesh.locate(world.rank());
  for (const Purpose purpose : purposes) {
    const Compiler& made =
        compilers_.emplace_back(model_, resolved, config.optimizer, purpose, at.data, at.tensor);
    check_room(made.state(at.pipeline), device(), world.rank());
    programs_.push_back(made.link(at.pipeline, config.debug.shuffle_order.has_value()));
    verify(made, programs_.back());
    if (purpose == Purpose::train && config.debug.check_finite) {
      probes_ = passes::probe_outputs(programs_.back());
    }
  }
  state_ = compiler().state(at.pipeline);
}

template <class T>
std::span<T> Engine::column(BatchField field) const {
  std::byte* start = machine_->address(program().buffers[state_.host_batch]);
  return {reinterpret_cast<T*>(start + batch_offset(field, layout().tokens())),
          static_cast<std::size_t>(layout().tokens())};
}

Batch Engine::batch() const {
  return {*reinterpret_cast<BatchHeader*>(machine_->address(program().buffers[state_.host_batch])),
          column<std::int32_t>(BatchField::tokens), column<std::int32_t>(BatchField::targets),
          column<float>(BatchField::loss_weights)};
}

std::span<const double> Engine::probe_sums() const {
  const std::byte* start = machine_->address(program().buffers[probes_.host_sums]);
  return {reinterpret_cast<const double*>(start), probes_.kernels.size()};
}

Standing Engine::standing() const {
  Standing all;
  for (const std::unique_ptr<Executor>& executor : executors_) {
    Standing own = executor->standing();
    own.progress += all.progress;
    if (all.place.empty()) all = own;  // one program at a time runs
    all.progress = own.progress;
  }
  return all;
}

Totals Engine::run(Purpose purpose) {
  const auto found = std::find_if(compilers_.begin(), compilers_.end(),
                                  [&](const Compiler& made) { return made.purpose == purpose; });
  expect(found != compilers_.end(), "the engine has a program for the purpose");
  Executor* executor = executors_[found - compilers_.begin()].get();
  // A program's waits reach back into its own last iteration, but not into another program's.
  or_end_job(world, [&] {
    if (executor != running_) drain();
    running_ = executor;
    executor->run();
  });
  ++host_progress;
  Totals totals;
  std::memcpy(&totals, machine_->address(program().buffers[state_.host_totals]), sizeof totals);
  return totals;
}

void Engine::snapshot(TileSink sink) {
  expect(compiler().purpose == Purpose::train, "only training is saved");
  if (running_ != executors_.front().get()) drain();
  running_ = executors_.front().get();
  running_->snapshot(std::move(sink));
}

void Engine::drain() {
  if (running_ != nullptr) std::exchange(running_, nullptr)->drain();
}

void Engine::read(int buffer, std::int64_t offset, std::span<std::byte> bytes) {
  drain();
  machine_->download(program().buffers[buffer], offset, bytes);
}

void Engine::write(int buffer, std::int64_t offset, std::span<const std::byte> bytes) {
  drain();
  machine_->upload(program().buffers[buffer], offset, bytes);
}

}  // namespace sennit
