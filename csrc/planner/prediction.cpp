#include "planner/prediction.h"

#include <algorithm>
#include <deque>
#include <future>

#include "core/arithmetic.h"
#include "planner/advice.h"
#include "planner/pipeline.h"
#include "planner/target.h"
#include "program/spill.h"

namespace sennit::planner {
namespace {

constexpr int kDevice = static_cast<int>(Tier::device), kHost = static_cast<int>(Tier::host);

/// What a run keeps back from the arenas: for Python, the libraries and the kernels' workspaces.
constexpr std::int64_t kProcessBytes = 176 * kMiB;

/// A program grows with its calls and its state, and no machine would hold one beyond these.
void check_size(const Model& model, const Layout& layout) {
  constexpr std::int64_t kMostParameters = 500'000'000'000;
  if (std::ssize(model.blocks) * layout.schedule.micro_batches > kMostCalls) {
    refuse(
        "{} micro-batches a step are too many to plan; raise train.micro_batch or --ranks, or "
        "lower train.global_batch",
        layout.schedule.micro_batches);
  }
  const std::int64_t sharers = std::int64_t{layout.mesh.size()} / layout.replicas();
  if (const std::int64_t own = model.parameter_count() / sharers; own > kMostParameters) {
    refuse("each rank would update {} parameters, which is too many to plan; raise --ranks", own);
  }
}

Arena describe_arena(const Program& program, Tier tier) {
  Arena arena{program.rank, program.arena_bytes[static_cast<int>(tier)]};
  if (tier == Tier::device) arena.by_role[Role::window] = program.window_bytes;
  std::map<int, std::int64_t> places;
  Role passing = Role::fixture;  // of the buffers that share the rest, which is else just alignment
  for (const Buffer& buffer : program.buffers) {
    if (buffer.tier != tier) continue;
    if (buffer.is_state()) {
      arena.by_role[buffer.role] += buffer.bytes;
    } else if (buffer.place >= 0) {
      places[buffer.place] = std::max(places[buffer.place], buffer.bytes);
    } else if (passing != Role::activations) {
      passing = buffer.role;
    }
  }
  for (const auto& [place, bytes] : places) arena.by_role[Role::staging] += bytes;
  std::int64_t rest = arena.bytes;
  for (const auto& [role, bytes] : arena.by_role) rest -= bytes;
  arena.by_role[passing] += rest;
  std::erase_if(arena.by_role, [](const auto& entry) { return entry.second == 0; });
  return arena;
}

double model_flops(const Job& job) {
  double forward = 0;
  for (const auto& block : compile_blocks(
           job.model,
           {.purpose = Purpose::evaluate, .seq_len = job.config.data.seq_len, .micro_batch = 1})) {
    forward += block->routines[index_of(Phase::forward)].flops;
  }
  return 3 * forward * job.config.train.global_batch;
}

/// The programs of the first data and tensor rank, whose parts are the largest, on each stage.
class Outlines {
 public:
  Outlines(const Job& job, const Target& target, const Fits& fits)
      : may_spill_(job.config.offload.optimizer != Offload::none &&
                   !job.config.offload.dir.empty()),
        fits_(fits) {
    const Layout layout = resolve_layout(job.model, job.config, job.ranks, target, job.table);
    check_size(job.model, layout);
    compilers_.emplace_back(job.model, layout, job.config.optimizer, Purpose::train, 0, 0);
  }

  const Compiler& compiler() const { return compilers_.front(); }

  /// As in a run, the gradients that the host has no room for go to NVMe.
  Program at(int rank) {
    const Compiler& first = compiler();
    Program outline = first.outline(rank);
    if (!may_spill_ || fits_(outline.arena_bytes)) return outline;
    const Layout layout = spill_gradients(
        first, rank, [&](const Program& program) { return fits_(program.arena_bytes); });
    return compilers_.emplace_back(first.model, layout, first.optimizer, Purpose::train, 0, 0)
        .outline(rank);
  }

 private:
  bool may_spill_;
  const Fits& fits_;
  std::deque<Compiler> compilers_;
};

}  // namespace

Target target_on(const Cluster& cluster, const RunConfig& run) {
  return cluster.is_cpu() ? cpu_target(run) : cuda_target(run);
}

TierBytes room_on(const Cluster& cluster, const Job& job) {
  const int sharers = cluster.ranks_a_node(job.ranks);
  const std::int64_t cap = job.config.offload.host_memory.value_or(cluster.node.memory);
  const std::int64_t host =
      std::max<std::int64_t>(0, std::min(cluster.node.memory / sharers, cap) - kProcessBytes);
  return {cluster.is_cpu() ? host : cluster.device.memory, host,
          cluster.nvme ? cluster.nvme->capacity / sharers : 0};
}

Fits fits_on(const Cluster& cluster, const Job& job) {
  return [room = room_on(cluster, job), is_cpu = cluster.is_cpu()](TierBytes bytes) {
    if (is_cpu) bytes[kHost] += bytes[kDevice];
    return std::ranges::equal(bytes, room, std::less_equal<>());
  };
}

Prediction predict(const Job& job, const Cluster& cluster, bool with_trace) {
  const Fits fits = fits_on(cluster, job);
  Outlines outlines(job, target_on(cluster, job.config.run), fits);
  const Compiler& compiler = outlines.compiler();
  Prices prices(cluster, job.config.run, compiler.layout);
  Pipeline pipeline(compiler, prices, with_trace);

  Prediction prediction{compiler.layout};
  const auto begin_outline = [&](int at) {
    return std::async(std::launch::async, [&outlines, at] { return outlines.at(at); });
  };
  std::future<Program> next = begin_outline(0);
  for (int at = 0; at < compiler.layout.mesh.pipeline; ++at) {
    Program outline = next.get();
    if (at + 1 < compiler.layout.mesh.pipeline) next = begin_outline(at + 1);
    prediction.fits = prediction.fits && fits(outline.arena_bytes);
    for (int tier = 0; tier < kTiers; ++tier) {
      if (outline.arena_bytes[tier] <= prediction.arenas[tier].bytes) continue;
      prediction.arenas[tier] = describe_arena(outline, static_cast<Tier>(tier));
    }
    pipeline.add(std::move(outline));
  }

  std::future real = std::async(std::launch::async, [&] { return pipeline.step_seconds(); });
  const Pipeline::Ideal ideal = pipeline.ideal();
  const double step = prediction.step_seconds = real.get();
  if (compiler.layout.mesh.pipeline > 1) {
    prediction.bubble_seconds = std::max(0.0, ideal.step_seconds - ideal.busy_seconds);
  }
  prediction.exposed_seconds = std::max(0.0, step - ideal.step_seconds);
  prediction.utilization = model_flops(job) / (step * prices.peak_flops() * job.ranks);
  prediction.advice = advise(compiler, prices, prediction.bubble_seconds / step);
  if (with_trace) prediction.trace = pipeline.trace();
  return prediction;
}

Trial try_layout(const Job& job, const Cluster& cluster, const Target& target, const Fits& fits) {
  Trial trial;
  try {
    Outlines outlines(job, target, fits);
    const Compiler& compiler = outlines.compiler();
    Prices prices(cluster, job.config.run, compiler.layout);
    Pipeline pipeline(compiler, prices);
    for (int at = 0; at < compiler.layout.mesh.pipeline; ++at) {
      Program outline = outlines.at(at);
      trial.instructions += std::ssize(outline.instructions);
      if (!fits(outline.arena_bytes)) return trial;
      pipeline.add(std::move(outline));
    }
    trial.step_seconds = pipeline.step_seconds();
  } catch (const Refusal&) {
    // Not a layout that this job can take.
  }
  return trial;
}

}  // namespace sennit::planner
