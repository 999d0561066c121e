#include "graph/ops.h"

namespace sennit {

const Op& find_op(std::string_view name) {
  for (const Op* op :
       {&ops::add,         &ops::multiply,        &ops::affine,          &ops::exp,
        &ops::log,         &ops::power,           &ops::activation,      &ops::dropout,
        &ops::linear,      &ops::matmul,          &ops::row_sum,         &ops::embedding,
        &ops::norm,        &ops::rotary,          &ops::attention,       &ops::logsumexp,
        &ops::token_loss,  &ops::slice,           &ops::concat,          &ops::detach,
        &ops::linear_fp32, &ops::to_fp32,         &ops::compare,         &ops::select,
        &ops::clamp,       &ops::join_heads,      &ops::split_heads,     &ops::causal_conv,
        &ops::delta_rule,  &ops::top_k,           &ops::keep_top_groups, &ops::take,
        &ops::dispatch,    &ops::grouped_linear,  &ops::grouped_bias,    &ops::combine,
        &ops::record_load, &ops::sequence_shares, &ops::document_sum}) {
    if (op->name == name) return *op;
  }
  refuse("there is no op named '{}'", name);
}

}  // namespace sennit
