#include "planner/search.h"

#include <algorithm>
#include <limits>
#include <map>

#include "planner/alternatives.h"
#include "planner/choice.h"
#include "planner/nearest_fit.h"

namespace sennit::planner {
namespace {

constexpr std::int64_t kFamilyEffort = 100'000, kLeaderEffort = 400'000;
constexpr std::int64_t kExploringEffort = 3'000'000, kSimplifyingEffort = 1'500'000;
constexpr int kLeastTrials = 3;
constexpr double kNever = std::numeric_limits<double>::infinity();

/// The layouts that share a row of the result.
struct Family {
  std::vector<TimedLayout> layouts;
  double seconds = kNever;  ///< the least of their mean times
  std::int64_t effort = 0;
};

struct FamilyKey {
  int tensor = 1, pipeline = 1, context = 1, expert = 1;
  std::string_view schedule;  ///< only that of a pipeline
  bool offloads = false;

  auto operator<=>(const FamilyKey&) const = default;
};

FamilyKey family_key(const Settings& settings) {
  const Residency& in = settings.residency;
  return {settings.tensor,
          settings.pipeline,
          settings.context,
          settings.expert,
          settings.pipeline > 1 ? settings.schedule : "",
          std::max({in.optimizer, in.parameters, in.activations}) != Offload::none};
}

/// No layout's mean time is less than this.
double least_seconds(const Candidate& it) { return (it.seconds.least + it.seconds.slow) / 2; }

/// Estimates leave out the sends between stages, and would otherwise put the most stages first.
double likely_seconds(const Candidate& it) {
  constexpr double kAStage = 0.002;
  return (it.likely_seconds() + it.seconds.slow) / 2 * (1 + kAStage * it.settings.virtual_stages);
}

class LayoutSearch {
 public:
  LayoutSearch(const Job& job, const Cluster& cluster, int count, const KeyNames& fixed)
      : job_(job),
        cluster_(cluster),
        count_(count),
        fixed_(fixed),
        target_(target_on(cluster, job.config.run)),
        budget_(budget_on(cluster, job)) {}

  std::vector<Found> run() && {
    std::vector<Candidate> candidates = list_candidates(job_, cluster_, target_, budget_, fixed_);
    std::ranges::stable_sort(candidates, {}, likely_seconds);
    put_own_layout_first(job_, target_, budget_, candidates);
    std::vector<Candidate> untried = explore(candidates);
    if (layouts_.empty()) {
      // A tight fit is better than none, and its plan warns of it.
      needs_headroom_ = false;
      families_.clear();
      untried = explore(candidates);
    }
    if (layouts_.empty()) return {};
    simplify(std::move(untried));
    return rows();
  }

 private:
  Trial simulate(const Job& job) const {
    return try_layout(job, cluster_, target_, budget_,
                      {.needs_headroom = needs_headroom_, .times_slow_links = true});
  }

  /// Keeps the layout if it fits, and returns the effort that this took.
  std::int64_t add(const Settings& settings) {
    const Trial trial = simulate(with(job_, settings));
    const std::int64_t effort = effort_to_compile(job_) + trial.instructions;
    Family& family = families_[family_key(settings)];
    family.effort += effort;
    if (!trial.step_seconds) return effort;
    if (family.layouts.empty()) ranking_.push_back(&family);
    layouts_.push_back({settings, *trial.step_seconds, trial.slow_seconds});
    family.layouts.push_back(layouts_.back());
    family.seconds = std::min(family.seconds, layouts_.back().mean_seconds());
    std::ranges::stable_sort(ranking_, {}, &Family::seconds);
    return effort;
  }

  bool ties(double seconds) const { return seconds <= kTie * ranking_[0]->seconds; }

  /// Offload is worth a row only where it beats this family.
  const Family& without_offload(const Settings& settings) {
    FamilyKey key = family_key(settings);
    key.offloads = false;
    return families_[key];
  }

  /// Whether the candidate may improve its family's row.
  bool is_promising(const Candidate& candidate) {
    const Family& family = families_[family_key(candidate.settings)];
    const bool contends = !ranking_.empty() && ties(family.seconds);
    if (family.layouts.size() >= kLeastTrials &&
        family.effort > (contends ? kLeaderEffort : kFamilyEffort)) {
      return false;
    }
    const double last_row = ranking_.size() < count_ ? kNever : ranking_[count_ - 1]->seconds;
    const Family& plain = without_offload(candidate.settings);
    return least_seconds(candidate) < std::min({family.seconds, plain.seconds, last_row});
  }

  /// Looks for the fastest layouts, and returns the candidates that it did not try.
  std::vector<Candidate> explore(const std::vector<Candidate>& candidates) {
    std::vector<Candidate> untried;
    std::int64_t effort = 0;
    for (const Candidate& candidate : candidates) {
      if (effort <= kExploringEffort * (layouts_.empty() ? 4 : 1) && is_promising(candidate)) {
        effort += add(candidate.settings);
      } else {
        untried.push_back(candidate);
      }
    }
    return untried;
  }

  /// Looks for a layout that is as good as the chosen one, and no more complex.
  void simplify(std::vector<Candidate> candidates) {
    std::ranges::stable_sort(candidates, {},
                             [&](const Candidate& it) { return complexity(job_, it.settings); });
    TimedLayout chosen = choose(job_, layouts_);
    std::int64_t effort = 0;
    for (const Candidate& candidate : candidates) {
      const auto order = complexity(job_, candidate.settings) <=> complexity(job_, chosen.settings);
      if (std::is_gt(order) || effort > kSimplifyingEffort) break;
      const double least = least_seconds(candidate);
      if (!ties(least) || (std::is_eq(order) && least >= chosen.mean_seconds())) continue;
      effort += add(candidate.settings);
      chosen = choose(job_, layouts_);
    }
  }

  Found plan(const TimedLayout& layout) const {
    Job job = with(job_, layout.settings);
    double slow_seconds = layout.slow_seconds;
    if (!fixed_.contains("offload.early_share")) {
      const EarlyShare early = best_early_share(job, cluster_, layout.seconds, needs_headroom_);
      job.config.offload.early_share = early.share;
      if (early.step_seconds < layout.seconds) slow_seconds = simulate(job).slow_seconds;
    }
    const Config defaults;
    return {overrides_from({&job_.config, &defaults}, job.config, fixed_), predict(job, cluster_),
            slow_seconds};
  }

  std::vector<Found> rows() {
    const TimedLayout chosen = choose(job_, layouts_);
    std::vector<Found> found = {plan(chosen)};
    for (const Family* family : ranking_) {
      if (found.size() >= count_) break;
      const TimedLayout best = choose(job_, family->layouts);
      const Family& plain = without_offload(best.settings);
      const bool is_beaten = family != &plain && plain.seconds <= best.mean_seconds();
      if (!is_beaten && family_key(best.settings) != family_key(chosen.settings))
        found.push_back(plan(best));
    }
    std::stable_sort(found.begin() + 1, found.end(), [](const Found& a, const Found& b) {
      return a.prediction.step_seconds < b.prediction.step_seconds;
    });
    return found;
  }

  const Job& job_;
  const Cluster& cluster_;
  std::size_t count_;
  const KeyNames& fixed_;
  Target target_;
  MemoryBudget budget_;
  bool needs_headroom_ = true;

  std::vector<TimedLayout> layouts_;  ///< all that were simulated and fit
  std::map<FamilyKey, Family> families_;
  std::vector<const Family*> ranking_;  ///< those that have layouts, from the fastest
};

}  // namespace

std::vector<Found> search(const Job& job, const Cluster& cluster, int count,
                          const KeyNames& fixed) {
  return LayoutSearch(job, cluster, count, fixed).run();
}

}  // namespace sennit::planner
