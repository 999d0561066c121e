#include "planner/work.h"

#include <algorithm>

#include "core/newton_schulz.h"
#include "graph/ops.h"
#include "program/gpu_workspace.h"

namespace sennit::planner {
namespace {

/// What is updated is both read and written.
void count_operand(Workload& work, const Shape& shape, Access access) {
  work.bytes += footprint(shape) * (access == Access::update ? 2 : 1);
  work.sides[0] = std::max(work.sides[0], static_cast<double>(shape.cols));
}

/// Makes the work of attention that of the kernel which takes it on this GPU.
void follow_route(Workload& work, const AttentionShape& shape, const GpuTraits& gpu) {
  const AttentionKernel kernel = route_attention(shape, gpu).kernel;
  // Our backward pass has a kernel for the rows' sums, one for dq, and one for dk and dv.
  const int own_launches = shape.is_backward ? 3 : 1;
  if (kernel != AttentionKernel::cudnn) {
    work.variant = kernel == AttentionKernel::fp32 ? "_fp32" : "_tensor_core";
    work.other_launches = own_launches - 1;
    if (shape.is_backward) work.flops *= 7.0 / 5;  // the last two each compute the scores again
    return;
  }
  // The statistics are staged. Documents are listed first, and our kernel follows for any left
  // over.
  const CudnnBatch batch(shape, gpu);
  work.other_launches = 1 + (shape.has_documents ? 1 + own_launches : 0);
  work.other_bytes = 2 * static_cast<double>(batch.staging_bytes);
}

}  // namespace

Workload work_of(const RoutineStep& step, const Target& target) {
  Workload work{std::string(step.op->name)};
  Shapes in, out;
  for (const auto& [references, shapes] : {std::pair(&step.inputs, &in), {&step.outputs, &out}}) {
    for (const Reference& reference : *references) {
      shapes->push_back(reference.view.shape);
      count_operand(work, reference.view.shape, reference.access);
    }
  }
  if (step.op->bytes != nullptr) work.bytes = step.op->bytes(in, out, step.attributes);
  work.bytes *= step.load;
  if (step.op->flops == nullptr) return work;

  const double flops = step.op->flops(in, step.attributes);
  work.flops = step.load * flops;
  if (const std::optional<AttentionShape> attention = attention_shape(step)) {
    work.sides = {static_cast<double>(attention->length), static_cast<double>(attention->dim)};
    if (attention->drops) work.kernel += "_dropout";
    if (target.gpu) follow_route(work, *attention, *target.gpu);
  } else if (step.op->is_matmul || step.op->for_each_group != nullptr) {
    const auto rows = static_cast<double>(in[0].rows), cols = static_cast<double>(in[0].cols);
    work.sides = {rows, cols, flops / (2 * rows * cols)};
  }
  // Without figures for FP8, a cluster's matmuls are no faster than in bf16.
  if (step.op == &ops::fp8_linear || step.op == &ops::fp8_weight_gradient)
    work.like = ops::linear.name;
  if (step.op->for_each_group != nullptr) {
    work.like = step.op->for_each_group->name;
    work.sides[0] *= step.load / static_cast<double>(in.back().cols - 1);
  }
  return work;
}

Workload work_of(const Instruction& launch) {
  Workload work{std::string(name_of(launch))};
  for (const Operand& operand : launch.operands) {
    count_operand(work, operand.view.shape, operand.access);
  }
  const auto& [op, inputs, attributes, has_dead_rows] = std::get<Launch>(launch.action);
  if (op->flops == nullptr) return work;
  // The step of a rule on one whole matrix, which is matmuls with the shorter of its sides.
  const auto rows = attributes.get<double>("rows"), cols = attributes.get<double>("columns");
  work.flops = op->flops({}, attributes);
  work.sides = {std::min(rows, cols), std::max(rows, cols), std::min(rows, cols)};
  work.like = ops::linear.name;
  work.other_launches = 3 * newton_schulz::kIterations + 2;
  return work;
}

}  // namespace sennit::planner
