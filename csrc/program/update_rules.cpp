#include "program/update_rules.h"

#include <algorithm>
#include <cmath>

#include "core/newton_schulz.h"
#include "core/text.h"
#include "graph/layer_matrices.h"
#include "program/state_slots.h"

namespace sennit {
namespace {

/// State in bf16 is rounded by the number of the update, which then is a rule's last scalar.
int count_scalars(int own, DType state) { return state == DType::f32 ? own : own + 1; }

void write_update_count(std::int64_t updates, std::span<float> rest) {
  constexpr std::int64_t kExactInFp32 = 1 << 24;
  if (!rest.empty()) rest[0] = static_cast<float>(updates % kExactInFp32);
}

UpdateRule adamw(DType state) {
  return {
      .kernel = {.name = "adamw", .kind = Op::Kind::update},
      .state = {{"adam_mean", state}, {"adam_variance", state}},
      .attributes = [](const OptimizerConfig& optimizer) -> Attributes {
        return {
            {"beta1", optimizer.betas[0]}, {"beta2", optimizer.betas[1]}, {"eps", optimizer.eps}};
      },
      // The learning rate, and the bias correction of each moment.
      .scalar_count = count_scalars(3, state),
      .write_scalars =
          [](const OptimizerConfig&, const Betas& betas, double learning_rate, std::int64_t updates,
             std::span<float> scalars) {
            scalars[0] = static_cast<float>(learning_rate);
            scalars[1] = static_cast<float>(1 - std::pow(betas[0], updates + 1));
            scalars[2] = static_cast<float>(1 - std::pow(betas[1], updates + 1));
            write_update_count(updates, scalars.subspan(3));
          },
  };
}

UpdateRule muon(DType state) {
  const Op orthogonalize{.name = "orthogonalize", .flops = [](const Shapes&, const Attributes& a) {
                           return newton_schulz::flops(a.get("rows"), a.get("columns"));
                         }};
  return {
      .kernel = {.name = "muon", .kind = Op::Kind::update},
      .state = {{"muon_momentum", state}},
      .attributes = [](const OptimizerConfig& optimizer) -> Attributes {
        return {{"momentum", optimizer.momentum}};
      },
      .scalar_count = count_scalars(1, state),
      .write_scalars =
          [](const OptimizerConfig&, const Betas&, double learning_rate, std::int64_t updates,
             std::span<float> scalars) {
            scalars[0] = static_cast<float>(learning_rate);
            write_update_count(updates, scalars.subspan(1));
          },
      .matrix_step =
          UpdateRule::MatrixStep{
              .direction = {.name = "muon_direction", .kind = Op::Kind::update},
              .on_matrix = orthogonalize,
              .scratch_bytes =
                  [](const Shape& matrix) {
                    return newton_schulz::ScratchSizes{matrix.rows, matrix.cols}.bytes(
                        matrix.dtype);
                  },
              .otherwise = "adamw"},
  };
}

const UpdateRule& find_rule(std::string_view name, StateDtype state) {
  for (const UpdateRule& rule : update_rules()) {
    if (rule.kernel.name == name && rule.has_narrow_state() == (state == StateDtype::bf16)) {
      return rule;
    }
  }
  if (state == StateDtype::bf16)
    refuse("optimizer.state is bf16, but {} keeps its state only in fp32", name);
  fail("internal error: there is no update rule for optimizer.name={}", name);
}

OptimizerGroup group_of(const Parameter& parameter, const OptimizerConfig& optimizer) {
  for (const OptimizerGroup& group : optimizer.groups) {
    if (matches(group.match, parameter.name)) return group;
  }
  return {};
}

/// `others` is the rule that has betas and eps.
void check_groups_apply(const Model& model, const OptimizerConfig& optimizer,
                        const std::vector<const UpdateRule*>& rules, const UpdateRule& others) {
  for (const OptimizerGroup& group : optimizer.groups) {
    if (!group.betas && !group.eps) continue;
    bool matches_any = false, applies = false;
    for (std::size_t id = 0; id < rules.size(); ++id) {
      if (rules[id] == nullptr || !matches(group.match, model.parameters[id].name)) continue;
      matches_any = true;
      applies = applies || rules[id] == &others;
    }
    if (applies || !matches_any) continue;
    refuse(
        "optimizer.groups gives '{}' betas or an eps, but {} updates all that it matches, and has "
        "neither",
        group.match, optimizer.name);
  }
}

}  // namespace

std::deque<UpdateRule>& update_rules() {
  static std::deque<UpdateRule> table = {adamw(DType::f32), adamw(DType::bf16), muon(DType::f32),
                                         muon(DType::bf16)};
  return table;
}

const UpdateRule& averaging_rule() {
  static const UpdateRule kRule{
      .kernel = {.name = "average", .kind = Op::Kind::update},
      .state = {{slot_names::average}},
      // The share of the new weights. The first update copies them, as PyTorch's does.
      .write_scalars = [](const OptimizerConfig& optimizer, const Betas&, double /*learning_rate*/,
                          std::int64_t updates, std::span<float> scalars) {
        scalars[0] = updates == 0 ? 1 : static_cast<float>(1 - optimizer.ema.value_or(0));
      }};
  return kRule;
}

const UpdateRule& named_rule(const OptimizerConfig& optimizer) {
  return find_rule(optimizer.name, optimizer.state);
}

std::vector<const UpdateRule*> choose_rules(const Model& model, const OptimizerConfig& optimizer) {
  const UpdateRule& named = named_rule(optimizer);
  std::vector<const UpdateRule*> rules;
  rules.reserve(model.parameters.size());
  for (const Parameter& it : model.parameters) rules.push_back(it.frozen ? nullptr : &named);
  if (!named.matrix_step || std::ranges::count(rules, &named) == 0) return rules;

  const UpdateRule& others = find_rule(named.matrix_step->otherwise, optimizer.state);
  const std::vector<int> matrices = count_layer_matrices(model);
  for (std::size_t id = 0; id < rules.size(); ++id) {
    if (rules[id] != nullptr && matrices[id] == 0) rules[id] = &others;
  }
  if (std::ranges::count(rules, &named) == 0) {
    refuse(
        "optimizer.name is {}, which updates the matrices of a model's layers, but none of those "
        "is trained; use {}",
        optimizer.name, others.kernel.name);
  }
  check_groups_apply(model, optimizer, rules, others);
  return rules;
}

OptimizerConfig settings_for(const Parameter& parameter, const OptimizerConfig& optimizer) {
  const OptimizerGroup group = group_of(parameter, optimizer);
  const bool decays = parameter.dims.size() > 1 && !parameter.is_stacked_bias;
  OptimizerConfig own = optimizer;
  own.weight_decay = group.weight_decay.value_or(decays ? optimizer.weight_decay : 0);
  own.betas = group.betas.value_or(optimizer.betas);
  own.eps = group.eps.value_or(optimizer.eps);
  return own;
}

Attributes update_attributes(const UpdateRule& rule, const Parameter& parameter,
                             const OptimizerConfig& optimizer) {
  const OptimizerConfig own = settings_for(parameter, optimizer);
  return rule.attributes(own)
      .with("clip", own.clip_grad_norm)
      .with("weight_decay", own.weight_decay)
      .with("lr_scale", group_of(parameter, optimizer).lr_scale * parameter.lr_scale);
}

}  // namespace sennit
