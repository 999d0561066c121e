#include "graph/ops.h"

namespace sennit {

const Op& find_op(std::string_view name) {
  for (const Op* op : {&ops::add, &ops::multiply, &ops::affine, &ops::activation, &ops::dropout,
                       &ops::linear, &ops::embedding, &ops::norm, &ops::rotary, &ops::attention}) {
    if (op->name == name) return *op;
  }
  refuse("there is no op named '{}'", name);
}

}  // namespace sennit
