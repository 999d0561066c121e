#include "planner/prediction.h"

#include <algorithm>
#include <deque>
#include <future>

#include "core/arithmetic.h"
#include "planner/advice.h"
#include "planner/pipeline.h"
#include "planner/target.h"
#include "program/gpu_workspace.h"
#include "program/usage.h"

namespace sennit::planner {
namespace {

constexpr int kDevice = static_cast<int>(Tier::device), kHost = static_cast<int>(Tier::host);

/// What a rank has taken of the host before it compiles: Python and the libraries.
constexpr std::int64_t kProcessBytes = 72 * kMiB;

/// The share of the memory that should stay free, since drivers and libraries differ in their
/// needs.
constexpr double kHeadroom = 0.05;

/// The host's memory needs none under a cap, which the user chose, nor if gradients can spill.
MemoryBudget less_headroom(MemoryBudget budget, const OffloadConfig& offload) {
  const auto shrink = [](std::int64_t& bytes) {
    bytes -= static_cast<std::int64_t>(kHeadroom * static_cast<double>(bytes));
  };
  shrink(budget.bytes[kDevice]);
  if (!offload.host_memory && !may_spill(offload)) shrink(budget.bytes[kHost]);
  return budget;
}

/// A checkpoint stores every slot in fp32, however narrow it is in memory.
std::int64_t checkpoint_bytes(const Job& job, const Layout& layout) {
  const std::vector<const UpdateRule*> rules = choose_rules(job.model, job.config.optimizer);
  std::int64_t bytes = 0;
  for (std::size_t id = 0; id < rules.size(); ++id) {
    const Parameter& parameter = job.model.parameters[id];
    if (parameter.saved != Saved::whole) continue;
    for (const StateSlot& slot :
         declare_slots(rules[id], {.keeps_average = layout.keeps_average})) {
      if (slot.is_saved) bytes += parameter.shape().size() * size_of(DType::f32);
    }
  }
  return bytes;
}

std::set<std::string> describe_attention(const CompiledBlocks& blocks, const GpuTraits& gpu) {
  std::set<std::string> routes;
  for (const auto& block : blocks) {
    for (const Routine& routine : block->routines) {
      for (const RoutineStep& step : routine.steps) {
        if (const std::optional<AttentionShape> shape = attention_shape(step)) {
          routes.insert(describe(route_attention(*shape, gpu)));
        }
      }
    }
  }
  return routes;
}

std::map<std::string_view, double> time_collectives(const Compiler& compiler,
                                                    const Prices& prices) {
  const double calls =
      1.0 * compiler.schedule.micro_batches / compiler.layout.mesh.size(MeshAxis::pipeline);
  std::map<std::string_view, double> seconds;
  for (const auto& block : compiler.blocks) {
    for (const Routine& routine : block->routines) {
      for (const RoutineStep& step : routine.steps) {
        if (!step.is_collective()) continue;
        seconds[name_of(step.axis())] +=
            calls * prices.collective(step, step.op->transfer, step.load).seconds;
      }
    }
  }
  return seconds;
}

/// The programs of the first data and tensor rank, whose parts are the largest, on each stage.
class Outlines {
 public:
  struct Outline {
    Program program;
    Demand demand;
  };

  Outlines(const Job& job, const Layout& layout, const MemoryBudget& budget)
      : config_(job.config), budget_(budget) {
    check_size(job.model, layout);
    compilers_.emplace_back(job.model, layout, job.config.optimizer, Purpose::train, 0);
  }

  const Compiler& compiler() const { return compilers_.front(); }

  Outline at(int rank) {
    const Compiler& first = compiler();
    Outline kept = outline(first, rank);
    const std::optional<Layout> spilled =
        spill_gradients(first, rank, kept.demand, config_, budget_);
    if (!spilled) return kept;
    return outline(
        compilers_.emplace_back(first.model, *spilled, first.optimizer, Purpose::train, 0), rank);
  }

 private:
  Outline outline(const Compiler& compiler, int rank) const {
    Program program = compiler.outline(rank);
    const Demand demand = demand_of(compiler, program, config_);
    return {std::move(program), demand};
  }

  const Config& config_;
  const MemoryBudget& budget_;
  std::deque<Compiler> compilers_;
};

}  // namespace

void check_size(const Model& model, const Layout& layout) {
  constexpr std::int64_t kMostParameters = 500'000'000'000;
  const std::int64_t sharers =
      layout.mesh.size(kDenseAxes.without(MeshAxis::replica)) * layout.mesh.size(MeshAxis::expert);
  if (const std::int64_t own = model.parameter_count() / sharers; own > kMostParameters) {
    refuse("each rank would update {} parameters, which is too many to plan; raise --ranks", own);
  }
}

Target target_on(const Cluster& cluster, const RunConfig& run) {
  Target target =
      cluster.is_cpu() ? cpu_target(run) : cuda_target(run, cluster.device.architecture);
  target.node_ranks = cluster.node.ranks.value_or(0);
  return target;
}

MemoryBudget budget_on(const Cluster& cluster, const Job& job) {
  const int sharers = cluster.ranks_a_node(job.ranks);
  const std::int64_t cap = job.config.offload.host_memory.value_or(cluster.node.memory);
  const std::int64_t share = std::min(cluster.node.memory / sharers, cap);
  return {
      {cluster.device.memory, std::max<std::int64_t>(0, share - kProcessBytes - kHostSlackBytes),
       cluster.nvme ? cluster.nvme->capacity / sharers : 0},
      cluster.is_cpu()};
}

Layout layout_of(const Job& job, const Target& target, const MemoryBudget& budget) {
  const auto fits_every_rank = [&](const Layout& layout) {
    Outlines outlines(job, layout, budget);
    const Compiler& compiler = outlines.compiler();
    for (int at = 0; at < layout.mesh.size(MeshAxis::pipeline); ++at) {
      // What is known without an outline comes first, since that may be too large to make.
      const std::int64_t state = demand_of(compiler.state(at), compiler.groups, {}).arenas[kDevice];
      if (!budget.fits({state, least_program_bytes(compiler, at), 0})) return false;
      if (!budget.fits(outlines.at(at).demand.total())) return false;
    }
    return true;
  };
  return fit_micro_batch(job.model,
                         resolve_layout(job.model, job.config, job.ranks, target, job.table),
                         job.config, fits_every_rank);
}

Prediction predict(const Job& job, const Cluster& cluster, bool with_trace) {
  check_trainable(job.model);
  const MemoryBudget budget = budget_on(cluster, job);
  Outlines outlines(job, layout_of(job, target_on(cluster, job.config.run), budget), budget);
  const Compiler& compiler = outlines.compiler();
  Prices prices(cluster, job.config.run, compiler.layout);
  Pipeline pipeline(compiler, prices, with_trace);

  Prediction prediction{.layout = compiler.layout, .available = budget.bytes};
  TierBytes beside_arenas{};
  std::int64_t host_bytes = 0;
  bool has_headroom = true;
  const auto begin_outline = [&](int at) {
    return std::async(std::launch::async, [&outlines, at] { return outlines.at(at); });
  };
  std::future next = begin_outline(0);
  for (int at = 0; at < compiler.layout.mesh.size(MeshAxis::pipeline); ++at) {
    auto [outline, demand] = next.get();
    if (at + 1 < compiler.layout.mesh.size(MeshAxis::pipeline)) next = begin_outline(at + 1);
    prediction.fits = prediction.fits && budget.fits(demand.total());
    has_headroom = has_headroom && less_headroom(budget, job.config.offload).fits(demand.total());
    host_bytes = std::max(host_bytes, budget.host_bytes_of(demand.total()));
    for (int tier = 0; tier < kTiers; ++tier) {
      beside_arenas[tier] = std::max(beside_arenas[tier], demand.beside_arenas()[tier]);
      if (outline.arena_bytes[tier] <= prediction.arenas[tier].bytes) continue;
      prediction.arenas[tier] = {outline.arena_bytes[tier],
                                 usage_of(outline, static_cast<Tier>(tier))};
    }
    pipeline.add(std::move(outline));
  }

  for (int tier = 0; tier < kTiers; ++tier) {
    prediction.available[tier] =
        std::max<std::int64_t>(0, prediction.available[tier] - beside_arenas[tier]);
  }
  if (cluster.is_cpu()) prediction.available[kDevice] = prediction.available[kHost];
  prediction.node_bytes =
      cluster.ranks_a_node(job.ranks) * (host_bytes + kProcessBytes + kHostSlackBytes);
  prediction.checkpoint_bytes = checkpoint_bytes(job, compiler.layout);

  std::future real = std::async(std::launch::async, [&] { return pipeline.step_seconds(); });
  const Pipeline::Ideal ideal = pipeline.ideal();
  const double step = prediction.step_seconds = real.get();
  if (compiler.layout.mesh.size(MeshAxis::pipeline) > 1) {
    prediction.bubble_seconds = std::max(0.0, ideal.step_seconds - ideal.busy_seconds);
  }
  prediction.exposed_seconds = std::max(0.0, step - ideal.step_seconds);
  prediction.transfer_seconds = time_collectives(compiler, prices);
  prediction.utilization = model_flops(job.model, job.config.data.seq_len) *
                           job.config.train.global_batch / (step * prices.peak_flops() * job.ranks);
  if (const std::optional<GpuTraits>& gpu = compiler.layout.target.gpu) {
    prediction.attention = describe_attention(compiler.blocks, *gpu);
  }
  prediction.advice = advise(job.config, compiler, prices, prediction.bubble_seconds / step);
  // An automatic micro-batch shrinks by itself where less is free.
  const bool adapts = memory_sets_micro_batch(job.config, compiler.layout.target) &&
                      compiler.layout.micro_batch > 1;
  if (prediction.fits && !has_headroom && !adapts) {
    prediction.advice.push_back(
        fmt::format("this layout leaves less than {:.0f}% of the memory free, so it may not fit "
                    "where drivers and libraries take a little more",
                    100 * kHeadroom));
  }
  if (with_trace) prediction.trace = pipeline.trace();
  return prediction;
}

Trial try_layout(const Job& job, const Cluster& cluster, const Target& target,
                 const MemoryBudget& budget, TrialOptions options) {
  const MemoryBudget usable =
      options.needs_headroom ? less_headroom(budget, job.config.offload) : budget;
  const Cluster slow_cluster = with_slow_links(cluster);
  Trial trial;
  try {
    Outlines outlines(job, layout_of(job, target, budget), budget);
    const Compiler& compiler = outlines.compiler();
    Prices prices(cluster, job.config.run, compiler.layout);
    Prices slow_prices(slow_cluster, job.config.run, compiler.layout);
    Pipeline pipeline(compiler, prices), slow_pipeline(compiler, slow_prices);
    for (int at = 0; at < compiler.layout.mesh.size(MeshAxis::pipeline); ++at) {
      // A run that is being refused searches within its own cap.
      if (!budget.fits({0, least_program_bytes(compiler, at), 0})) return trial;
      auto [outline, demand] = outlines.at(at);
      trial.instructions += std::ssize(outline.instructions);
      if (!usable.fits(demand.total())) return trial;
      if (options.times_slow_links) slow_pipeline.add(outline);
      pipeline.add(std::move(outline));
    }
    if (options.times_slow_links) trial.slow_seconds = slow_pipeline.step_seconds();
    trial.step_seconds = pipeline.step_seconds();
  } catch (const Refusal&) {
    // Not a layout that this job can take.
  }
  return trial;
}

}  // namespace sennit::planner
