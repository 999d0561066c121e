#include "planner/work.h"

#include <algorithm>

namespace sennit::planner {
namespace {

/// What is updated is both read and written.
void count_operand(Work& work, const Shape& shape, Access access) {
  work.bytes += footprint(shape) * (access == Access::update ? 2 : 1);
  work.sides[0] = std::max(work.sides[0], static_cast<double>(shape.cols));
}

}  // namespace

Work work_of(const Step& step) {
  Work work{std::string(step.op->name)};
  Shapes in, out;
  for (const auto& [references, shapes] : {std::pair(&step.inputs, &in), {&step.outputs, &out}}) {
    for (const Reference& reference : *references) {
      shapes->push_back(reference.view.shape);
      count_operand(work, reference.view.shape, reference.access);
    }
  }
  if (step.op->bytes != nullptr) work.bytes = step.op->bytes(in, out);
  if (step.op->flops == nullptr) return work;

  const Attributes& attributes = step.attributes;
  work.flops = step.op->flops(in, attributes);
  if (attributes.has("head_dim")) {
    work.sides = {attributes.get<double>("seq_len"), attributes.get<double>("head_dim")};
    if (attributes.get<double>("rate") > 0) work.kernel += "_dropout";
  } else if (work.flops > 0) {
    const auto rows = static_cast<double>(in[0].rows), cols = static_cast<double>(in[0].cols);
    work.sides = {rows, cols, work.flops / (2 * rows * cols)};
  }
  return work;
}

Work work_of(const Instruction& launch) {
  Work work{std::string(std::get<Launch>(launch.action).kernel)};
  for (const Operand& operand : launch.operands) {
    count_operand(work, operand.view.shape, operand.access);
  }
  return work;
}

}  // namespace sennit::planner
