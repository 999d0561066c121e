#include "program/compiler.h"

#include <algorithm>
#include <utility>

#include "program/passes/passes.h"
#include "schedule/partition.h"

namespace sennit {
namespace {

CompiledBlocks compile_for(const Compiler& compiler, Purpose purpose, int rank) {
  const Layout& layout = compiler.layout;
  std::vector<std::string_view> rule_names;
  rule_names.reserve(compiler.rules.size());
  for (const UpdateRule* rule : compiler.rules) {
    rule_names.push_back(rule != nullptr ? rule->kernel.name : "");
  }
  return compile_blocks(compiler.model,
                        {.purpose = purpose,
                         .place = layout.place_of(rank),
                         .dtype = layout.target.dtype,
                         .seq_len = layout.seq_len,
                         .micro_batch = layout.micro_batch,
                         .document_mask = layout.document_mask,
                         .experts_by_all_to_all = layout.experts_by_all_to_all,
                         .keep = layout.keep,
                         .split_backward = layout.schedule.splits_backward,
                         .row_padding = layout.target.row_padding,
                         .loss_rows = layout.target.loss_rows,
                         .loss_row_multiple = layout.target.loss_row_multiple,
                         .update_rules = std::move(rule_names),
                         .fp8 = layout.fp8,
                         .fuses_quantization = layout.target.gpu.has_value(),
                         .qk_clip = layout.qk_clip,
                         .overlapped = layout.overlapped,
                         .least_piece_rows = layout.least_piece_rows,
                         .separates_copies = layout.compression != Compression::none});
}

/// In thousands of operations, at a rate of exchange between those of CPUs and GPUs.
std::int64_t nominal_cost(const CompiledBlock& block, Phase phase) {
  constexpr double kFlopsPerByte = 16;
  const Routine& routine = block.routines[index_of(phase)];
  return static_cast<std::int64_t>((routine.flops + kFlopsPerByte * routine.bytes_moved) / 1000);
}

std::vector<Range> place_blocks(const Layout& layout, const CompiledBlocks& blocks) {
  std::vector<int> counts = layout.stage_layers;
  if (counts.empty()) {
    std::vector<std::int64_t> costs;
    for (const auto& block : blocks) {
      costs.push_back(1);
      for (const Phase phase : kPhases) costs.back() += nominal_cost(*block, phase);
    }
    counts = balance_stages(costs, layout.schedule.owners);
  } else {
    ++counts.front();  // the embedding
    ++counts.back();   // the head
  }
  std::vector<Range> stages;
  std::int64_t end = 0;
  for (const int count : counts) {
    stages.push_back({end, end + count});
    end += count;
  }
  return stages;
}

std::vector<StageCost> stage_costs(const std::vector<Range>& stages, const CompiledBlocks& blocks) {
  std::vector<StageCost> costs;
  for (const Range stage : stages) {
    StageCost& cost = costs.emplace_back();
    for (std::int64_t block = stage.begin; block < stage.end; ++block) {
      cost.forward += nominal_cost(*blocks[block], Phase::forward);
      cost.backward += nominal_cost(*blocks[block], Phase::backward);
      cost.weight += nominal_cost(*blocks[block], Phase::weight);
    }
  }
  return costs;
}

/// A matmul's SMs decide its algorithm, and so its bits, and each rank reserves by a timeline of
/// its own. That will not do where tensor ranks repeat a computation, or where a run has to repeat.
bool may_reserve_sms(const Layout& layout) {
  const Target& target = layout.target;
  const bool replicates = layout.mesh.size(MeshAxis::tensor) > 1 && !layout.sequence;
  return target.uses_nccl && !replicates && !(target.gpu && target.gpu->deterministic);
}

}  // namespace

Compiler::Compiler(const Model& model, Layout layout_, OptimizerConfig optimizer, Purpose purpose,
                   int rank)
    : model(model),
      layout(std::move(layout_)),
      optimizer(std::move(optimizer)),
      purpose(purpose),
      place(layout.place_of(rank)),
      rules(choose_rules(model, this->optimizer)),
      blocks(compile_for(*this, purpose, rank)),
      groups(group_parameters(model, rules, blocks, layout, this->optimizer, place)),
      rank_(rank) {
  // Training decides where blocks lie, so that evaluation finds the same state on the same ranks.
  const bool training = purpose == Purpose::train;
  const bool is_like_first = layout.mesh.index(rank, {MeshAxis::context, MeshAxis::tensor}) == 0;
  const CompiledBlocks nominal =
      training && is_like_first ? blocks : compile_for(*this, Purpose::train, 0);
  stages = place_blocks(layout, nominal);
  schedule =
      training ? layout.schedule : forward_schedule(layout.schedule, layout.schedule.micro_batches);
  timeline = simulate(schedule, stage_costs(stages, nominal));
}

State Compiler::state(int pipeline_rank) const {
  std::vector<int> block_ranks;
  for (int stage = 0; stage < stages.size(); ++stage) {
    block_ranks.resize(stages[stage].end, schedule.owners[stage]);
  }
  return plan_state(model, layout, groups, blocks, block_ranks, rank_at(pipeline_rank));
}

Program Compiler::outline(int pipeline_rank, bool poison) const {
  const State own = state(pipeline_rank);
  const passes::PassContext context{*this, pipeline_rank, own};
  Program program{.rank = rank_at(pipeline_rank), .buffers = own.buffers};
  passes::follow_schedule(context, program);
  passes::plan_residency(context, program);
  passes::offload_activations(context, program);
  passes::route_copies(context, program);
  passes::close_step(context, program);
  passes::update_parameters(context, program);
  passes::take_snapshot(context, program);
  if (poison) passes::poison_dead_buffers(program);
  passes::plan_memory(program);
  return program;
}

Program Compiler::link(int pipeline_rank, bool poison) const {
  Program program = outline(pipeline_rank, poison);
  passes::cut_routines(program, layout.mesh);
  passes::derive_waits(program);
  if (may_reserve_sms(layout)) passes::reserve_sms(program);
  return program;
}

}  // namespace sennit
