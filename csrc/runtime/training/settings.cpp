#include "runtime/training/settings.h"

#include <algorithm>

#include "core/text.h"

namespace sennit {
namespace {

void check_optimizer_groups(const OptimizerConfig& optimizer, const Model& model) {
  for (const OptimizerGroup& group : optimizer.groups) {
    const auto fits = [&](const Parameter& parameter) {
      return matches(group.match, parameter.name);
    };
    if (std::none_of(model.parameters.begin(), model.parameters.end(), fits)) {
      refuse("optimizer.groups: '{}' matches no parameter; names are like '{}'", group.match,
             model.parameters.back().name);
    }
  }
}

void check_router_settings(const RouterConfig& router, const Model& model) {
  if (router.bias_rate > 0 && std::ranges::none_of(model.routers, &Router::has_bias)) {
    refuse("router.bias_rate is set, but no router of the model has a bias; remove it");
  }
  const bool is_set = router.balance_loss > 0 || router.z_loss > 0 ||
                      router.balance_over != RouterConfig{}.balance_over;
  if (is_set && model.routers.empty()) {
    refuse("the section router is set, but the model has no router; remove it");
  }
}

}  // namespace

void check_island_settings(const Config& config) {
  if (config.islands.count == 1) return;
  if (!config.islands.index) {
    refuse("this job is one of {} islands; set islands.index to say which", config.islands.count);
  }
  if (config.checkpoint.load && !config.checkpoint.load_only) {
    refuse("islands begin at step 1, from weights alone; set checkpoint.load_only to weights");
  }
}

void check_settings_apply(const Config& config, const Model& model) {
  check_optimizer_groups(config.optimizer, model);
  check_router_settings(config.router, model);
}

}  // namespace sennit
