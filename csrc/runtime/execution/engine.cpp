#include "runtime/execution/engine.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "comm/alone.h"
#include "core/clipping.h"
#include "core/progress.h"
#include "program/verifier/verifier.h"
#include "runtime/execution/matching.h"
#include "runtime/execution/node_fault.h"
#include "storage/file.h"

namespace sennit {
namespace {

std::string read_table(const std::string& schedule) {
  if (!is_table_file(schedule)) return {};
  const File file = File::open_input(schedule, "check parallel.schedule");
  return file.read_text(0, std::min(file.size(), kMostTableBytes + 1));  // enough to be refused
}

void verify(const Compiler& compiler, const Program& program) {
  verify_rank(compiler, program);
  // Ranks along the other axes run the same transfers, so this rank's pipeline stands for them all.
  std::vector<Program> column;
  column.reserve(compiler.layout.mesh.size(MeshAxis::pipeline));
  for (int rank = 0; rank < compiler.layout.mesh.size(MeshAxis::pipeline); ++rank) {
    column.push_back(compiler.outline(rank));
  }
  verify_transfers(column);
}

std::vector<BatchColumn> named_columns_in(const Compiler& compiler) {
  std::vector<BatchColumn> columns = compiler.model.named_columns;
  std::erase_if(columns, [&](const BatchColumn& column) {
    bool is_read = false;
    for_each_routine(compiler.blocks, [&](const Routine& routine) {
      const Slot slot{Slot::Kind::batch, column.index};
      is_read = is_read || std::ranges::count(routine.frame, slot, &Routine::Need::slot) > 0;
    });
    return !is_read;
  });
  return columns;
}

}  // namespace

Engine::Engine(World& world, const Config& config, Model model,
               const std::vector<Purpose>& purposes)
    : world(world),
      model_(std::move(model)),
      backend_(blaming_the_nodes([&] { return open_backend(config, world); })) {
  const MemoryLimits limits(world, config, model_, backend_);
  const Layout resolved = settle_layout(limits, config, purposes.front());
  together(world, [&] { compile(config, resolved, purposes); });
  require_matching_transfers(world, programs_);
  // The other programs, and the means of debugging, may have added to the arenas.
  Demand exact = demand_of(state_, compiler().groups, config);
  exact.arenas = footprint_of(programs_);
  ProcessGroups groups;
  for (std::size_t i = 0; i < programs_.size(); ++i) {
    add_process_groups(compilers_[i], programs_[i], groups);
    exact.workspaces = std::max(exact.workspaces, workspace_bytes(compilers_[i]));
  }
  if (backend_.target.uses_nccl) exact.nccl = nccl_bytes(groups);
  blaming_the_nodes([&] {
    limits.require(exact, Known::all);
    machine_.emplace(world, backend_, limits.connect(exact, groups), config.offload.dir, programs_);
  });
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
}

void Engine::freeze_for(const Config& config, Purpose purpose) {
  freeze(model_, config.model.freeze);
  if (purpose == Purpose::train) return check_trainable(model_);
  for (Parameter& parameter : model_.parameters) parameter.frozen = true;
}

Layout Engine::settle_layout(const MemoryLimits& limits, const Config& config, Purpose purpose) {
  std::optional<Compiler> trial;
  const auto compile_for = [&](const Layout& layout) {
    trial.emplace(model_, layout, config.optimizer, purpose, world.rank());
  };
  Layout resolved;
  int pipeline_rank = 0;
  Demand demand;
  // A program grows with its state and its calls, so one that is far too large would not compile.
  together(world, [&] {
    freeze_for(config, purpose);
    resolved = resolve_layout(model_, config, world.size(), backend_.target,
                              read_table(config.parallel.schedule));
    pipeline_rank = resolved.mesh.index(world.rank(), MeshAxis::pipeline);
    compile_for(resolved);
    State least = trial->state(pipeline_rank);
    for (const GroupState& group : least.groups) {
      // Gradients that may lie on the host or on NVMe count for neither yet.
      if (may_spill(config.offload) && group.gradients)
        least.buffers[group.gradients.buffer].bytes = 0;
    }
    demand = demand_of(least, trial->groups, config);
    demand.program = least_program_bytes(*trial, pipeline_rank);
  });
  blaming_the_nodes([&] { limits.require(demand, Known::state); });

  const auto try_layout = [&](const Layout& layout) {
    const auto outline_demand = [&] {
      return demand_of(*trial, trial->outline(pipeline_rank), config);
    };
    together(world, [&] {
      compile_for(layout);
      demand = outline_demand();
      if (!may_spill(config.offload)) return;
      if (const auto spilled =
              spill_gradients(*trial, pipeline_rank, demand, config, limits.equal_share())) {
        compile_for(*spilled);
        demand = outline_demand();
      }
    });
  };
  bool fits = false;
  const Layout chosen = fit_micro_batch(model_, resolved, config, [&](const Layout& layout) {
    try_layout(layout);
    return fits = limits.admit(demand);
  });
  if (!fits) try_layout(chosen);
  blaming_the_nodes([&] { limits.require(demand, Known::all); });
  return trial->layout;
}

void Engine::compile(const Config& config, const Layout& resolved,
                     const std::vector<Purpose>& purposes) {
  const int pipeline_rank = resolved.mesh.index(world.rank(), MeshAxis::pipeline);
  const auto add = [&](const Layout& layout, Purpose purpose) {
    const Compiler& made =
        compilers_.emplace_back(model_, layout, config.optimizer, purpose, world.rank());
    programs_.push_back(made.link(pipeline_rank, config.debug.shuffle_order.has_value()));
    verify(made, programs_.back());
    columns_read_.push_back(named_columns_in(made));
    const bool is_probed = purpose == Purpose::train && config.debug.check_finite;
    probes_.push_back(is_probed ? passes::probe_outputs(programs_.back()) : passes::Probes{});
  };
  for (const Purpose purpose : purposes) add(resolved, purpose);
  if (purposes.front() == Purpose::train) {
    for (const Layout& smaller : smaller_batches(resolved, config)) add(smaller, Purpose::train);
  }
  state_ = compiler().state(pipeline_rank);
}

void Engine::use_batch(int samples) {
  const std::int64_t share = samples / layout().mesh.size(kDataAxes);
  const auto found = std::find_if(compilers_.begin(), compilers_.end(), [&](const Compiler& made) {
    return made.purpose == Purpose::train && made.layout.sequences() == share;
  });
  expect(found != compilers_.end(), "the engine has a program for the batch");
  in_use_ = found - compilers_.begin();
}

std::byte* Engine::column_start(const BatchColumn& which) const {
  return machine_->address(program().buffers[state_.host_batch]) +
         batch_offset(model_, which.index, layout().tokens());
}

Batch Engine::batch() const {
  return {*reinterpret_cast<BatchHeader*>(machine_->address(program().buffers[state_.host_batch])),
          column<std::int32_t>(columns::tokens),
          column<std::int32_t>(columns::targets),
          column<std::int32_t>(columns::positions),
          column<float>(columns::loss_weights),
          column<float>(columns::token_weights)};
}

RouterValues Engine::router_values(int router) const {
  const auto experts = static_cast<std::size_t>(model_.routers[router].experts);
  std::byte* batch = machine_->address(program().buffers[state_.host_batch]);
  const std::byte* totals = machine_->address(program().buffers[state_.host_totals]);
  const std::int64_t tokens = layout().tokens();
  return {{reinterpret_cast<float*>(batch + shares_offset(model_, router, tokens)), experts},
          {reinterpret_cast<float*>(batch + bias_offset(model_, router, tokens)), experts},
          {reinterpret_cast<const double*>(totals + counts_offset(model_, router)), experts}};
}

std::span<const double> Engine::metric_sums() const {
  const std::byte* totals = machine_->address(program().buffers[state_.host_totals]);
  return {reinterpret_cast<const double*>(totals + metric_offset(0)), model_.metrics.size()};
}

std::span<const double> Engine::peak_sums(int block) const {
  const std::byte* totals = machine_->address(program().buffers[state_.host_totals]);
  return {reinterpret_cast<const double*>(totals + state_.peak_offsets[block]),
          reinterpret_cast<const double*>(totals + state_.peak_offsets[block + 1])};
}

std::span<const double> Engine::probe_sums() const {
  const std::byte* start = machine_->address(program().buffers[probes().host_sums]);
  return {reinterpret_cast<const double*>(start), probes().kernels.size()};
}

RankProgress Engine::progress() const {
  RankProgress all;
  for (const std::unique_ptr<Executor>& executor : executors_) {
    RankProgress own = executor->progress();
    own.counter += all.counter;
    if (all.place.empty()) all = own;  // one program at a time runs
    all.counter = own.counter;
  }
  return all;
}

std::size_t Engine::index_for(Purpose purpose) const {
  const auto found = std::find_if(compilers_.begin(), compilers_.end(),
                                  [&](const Compiler& made) { return made.purpose == purpose; });
  expect(found != compilers_.end(), "the engine has a program for the purpose");
  return purpose == Purpose::train ? in_use_ : found - compilers_.begin();
}

std::vector<float> Engine::read_output(Purpose purpose) {
  const Compiler& made = compilers_[index_for(purpose)];
  const int buffer = made.state(layout().mesh.index(world.rank(), MeshAxis::pipeline)).output;
  if (buffer < 0) return {};
  const Buffer& output = programs_[index_for(purpose)].buffers[buffer];
  std::vector<float> values(output.bytes / size_of(DType::f32));
  drain();
  machine_->download(output, 0, std::as_writable_bytes(std::span(values)));

  const View& view = made.blocks.back()->outputs[0];
  const std::int64_t rows = std::ssize(values) / view.stride, width = view.shape.cols;
  for (std::int64_t row = 1; row < rows && width < view.stride; ++row) {
    std::copy_n(&values[row * view.stride], width, &values[row * width]);
  }
  values.resize(rows * width);
  return values;
}

Totals Engine::run(Purpose purpose) {
  Executor* executor = executors_[index_for(purpose)].get();
  // A program's waits reach back into its own last iteration, but not into another program's.
  Totals totals;
  or_end_job(world, [&] {
    if (executor != running_) drain();
    running_ = executor;
    const bool guesses = was_unclipped_ && layout().tiers.early_share > 0;
    executor->run(guesses);
    std::memcpy(&totals, machine_->address(program().buffers[state_.host_totals]), sizeof totals);
    if (purpose == Purpose::train) {
      was_unclipped_ = std::isfinite(totals.sum_squares) &&
                       clip_factor(compiler().optimizer.clip_grad_norm, totals.sum_squares) == 1;
      guess_ = !guesses ? Guess::none : was_unclipped_ ? Guess::held : Guess::failed;
    }
    executor->settle(guess_);
  });
  ++host_progress;
  return totals;
}

void Engine::snapshot(TileSink sink) {
  expect(compiler().purpose == Purpose::train, "only training is saved");
  if (running_ != &executor()) drain();
  running_ = &executor();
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
