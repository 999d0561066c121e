#include "planner/alternatives.h"

namespace sennit::planner {
namespace {

/// Less than these is within the model's own error, and not worth a second copy or coarser numbers.
constexpr double kEarlyGain = 1.03, kFp8Gain = 1.1;

std::optional<double> seconds_of(const Job& job, const Cluster& cluster,
                                 bool needs_headroom = false) {
  return try_layout(job, cluster, target_on(cluster, job.config.run), budget_on(cluster, job),
                    {.needs_headroom = needs_headroom})
      .step_seconds;
}

std::optional<std::string> doubt_fp8(const Job& job, const Cluster& cluster, double seconds) {
  if (cluster.is_cpu())
    return "on a CPU, FP8 only shows what a recipe does to the numbers, and is slower than bf16";
  Job wide = job;
  wide.config.run.precision = Precision::bf16;
  const std::optional<double> other = seconds_of(wide, cluster);
  if (!other || *other >= kFp8Gain * seconds) return std::nullopt;
  return fmt::format(
      "FP8 is only {:.2f} times as fast as bf16 here, because the layers' matmuls are small or "
      "take little of the step; use run.precision=bf16",
      *other / seconds);
}

}  // namespace

EarlyShare best_early_share(const Job& job, const Cluster& cluster, double seconds,
                            bool needs_headroom) {
  const OffloadConfig& offload = job.config.offload;
  EarlyShare best{offload.early_share, seconds};
  if (offload.optimizer == Offload::none || offload.device_share == 1) return best;
  Job changed = job;
  for (const double share : {0.125, 0.25, 0.5, 1.0}) {
    changed.config.offload.early_share = share;
    const std::optional<double> tried = seconds_of(changed, cluster, needs_headroom);
    if (!tried) break;  // a larger second copy would not fit either
    if (*tried * kEarlyGain < best.step_seconds) best = {share, *tried};
  }
  return best;
}

void compare_alternatives(const Job& job, const Cluster& cluster, Prediction& prediction) {
  if (!prediction.fits) return;
  const double seconds = prediction.step_seconds;
  if (const EarlyShare best = best_early_share(job, cluster, seconds);
      best.step_seconds < seconds) {
    prediction.advice.push_back(
        fmt::format("the host could update weights while the backward pass runs; "
                    "offload.early_share={} shortens each unclipped step by {:.0f}%",
                    best.share, 100 * (1 - best.step_seconds / seconds)));
  }
  if (!prediction.layout.fp8) return;
  if (const std::optional<std::string> doubt = doubt_fp8(job, cluster, seconds))
    prediction.advice.push_back(*doubt);
}

}  // namespace sennit::planner
