#include "planner/prices.h"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"
#include "core/packing.h"
#include "core/text.h"
#include "program/passes/passes.h"

namespace sennit::planner {

/// The first three are a node's, and the others a rank's.
enum class Prices::Shared : std::uint8_t {
  cores,
  host_memory,
  drives,
  device,
  upload,
  download,
  node_link,
  network,
  count,
};

namespace {

constexpr double kMicrosecond = 1e-6, kTera = 1e12;

const KernelSpeed& speed_of(const Speed& speed, const Workload& work) {
  static const KernelSpeed kPlain;
  for (const std::string& name :
       {work.kernel + std::string(work.variant), work.kernel, std::string(work.like)}) {
    if (name.empty()) continue;
    const auto found = std::ranges::find_if(speed.kernels, [&](const KernelSpeed& known) {
      return (!known.up_to || work.bytes <= static_cast<double>(*known.up_to)) &&
             matches(known.match, name);
    });
    if (found != speed.kernels.end()) return *found;
  }
  return kPlain;
}

double seconds_at(const Speed& speed, const Workload& work) {
  const KernelSpeed& kernel = speed_of(speed, work);
  double padding = 1, shortness = 1;
  for (std::size_t i = 0; i < work.sides.size(); ++i) {
    if (work.sides[i] == 0) continue;
    const double side = std::ceil(work.sides[i] / kernel.tile) * kernel.tile;
    padding *= side / work.sides[i];
    shortness += kernel.half[i] / side;
  }
  const double tflops = kernel.tflops > 0 ? kernel.tflops : speed.peak_tflops;
  const double moving =
      work.bytes / static_cast<double>(kernel.bandwidth > 0 ? kernel.bandwidth : speed.bandwidth);
  const double busy = work.flops > 0 ? work.flops / (tflops * kTera) : moving;
  return (1 + work.other_launches) * speed.launch_us * kMicrosecond +
         work.other_bytes / static_cast<double>(speed.bandwidth) +
         std::max(busy * padding * shortness, moving);
}

/// A collective moves all but the member's own part, and an all-reduce is a scatter and a gather.
/// An exchange's bytes are only those that move.
double seconds_over(const Link& link, Transfer transfer, double bytes, int ranks, double share) {
  const double moving = 1 / static_cast<double>(link.bandwidth);
  const double summing = 1 / static_cast<double>(link.sum_bandwidth.value_or(link.bandwidth));
  const TransferTraits& traits = traits_of(transfer);
  double per_byte = moving;
  if (traits.is_collective && transfer != Transfer::exchange) {
    if (traits.sums) per_byte = summing + (traits.gathers ? moving : 0);
    per_byte *= (ranks - 1.0) / ranks;
  }
  return link.latency_us * kMicrosecond * std::ceil(std::log2(ranks)) + bytes * per_byte / share;
}

/// A program that calls the routine once, with each slot in memory of its own.
Program link_alone(const Routine& routine, const Mesh& mesh) {
  Program program;
  Instruction call{.action = Call{&routine}};
  std::int64_t end = 0;
  for (const Routine::Need& need : routine.frame) {
    call.operands.push_back({program.add({.bytes = need.bytes, .offset = end})});
    end = checked_add(end, round_up(need.bytes, kAlignment));
  }
  program.instructions.push_back(std::move(call));
  passes::cut_routines(program, mesh);
  passes::derive_waits(program);
  return program;
}

}  // namespace

Prices::Prices(const Cluster& cluster, const RunConfig& run, const Layout& layout)
    : cluster_(cluster),
      mesh_(layout.mesh),
      target_(layout.target),
      widened_sums_(layout.widened_sums),
      ranks_a_node_(cluster.ranks_a_node(mesh_.size())),
      twins_(std::min(ranks_a_node_, mesh_.size(kStageAxes))),
      threads_(run.threads.value_or(std::max(1, cluster.node.cores / ranks_a_node_))),
      // A job goes at its slowest device's pace, which is about this for a normal distribution.
      straggling_(1 + cluster.device.spread * std::sqrt(2 * std::log(mesh_.size()))) {
  const Precision precision = layout.target.dtype == DType::f32 ? Precision::fp32 : Precision::bf16;
  for (const Speed& speed : cluster.device.speeds) {
    if (speed.precision == precision || speed.precision == Precision::automatic) {
      speeds_.push_back(&speed);
    }
  }
  if (speeds_.empty()) {
    refuse("{} has no device.speeds for {}; add them, or change run.precision", cluster.source,
           name_of(layout.target.dtype));
  }
  std::ranges::stable_sort(speeds_, {}, &Speed::threads);
  threads_ = std::min(threads_, speeds_.back()->threads);  // more are taken to add nothing
}

/// Amdahl's law, through the two nearest thread counts.
template <class Of>
double Prices::at_threads(const Of& seconds) const {
  if (!cluster_.is_cpu()) return seconds(*speeds_.front());
  const auto above = std::ranges::lower_bound(speeds_, threads_, {}, &Speed::threads);
  const Speed& more = **above;
  if (above == speeds_.begin()) return seconds(more) * more.threads / threads_;
  const Speed& fewer = *above[-1];
  const double way =
      (1.0 / fewer.threads - 1.0 / threads_) / (1.0 / fewer.threads - 1.0 / more.threads);
  return std::lerp(seconds(fewer), seconds(more), way);
}

double Prices::peak_flops() const {
  const double crowding =
      cluster_.is_cpu() ? 1.0 * threads_ * ranks_a_node_ / cluster_.node.cores : 1;
  return kTera / at_threads([](const Speed& speed) { return 1 / speed.peak_tflops; }) /
         std::max(1.0, crowding);
}

Topology Prices::topology(const std::vector<int>& ranks) const {
  Topology topology{static_cast<int>(ranks.size())};
  for (std::size_t i = 1; i < ranks.size(); ++i) {
    if (ranks[i] / ranks_a_node_ != ranks[i - 1] / ranks_a_node_) ++topology.nodes;
  }
  return topology;
}

Cost Prices::use(Shared resource, double seconds, int at, double units) const {
  const bool of_node = resource < Shared::device;
  // Named by the first pipeline rank that has it.
  const int apart = mesh_.size(kStageAxes);
  const auto owner =
      of_node ? static_cast<int>(ceil_div(at * apart / ranks_a_node_ * ranks_a_node_, apart)) : at;
  double load = of_node ? units * twins_ : units;
  if (resource == Shared::cores) load /= cluster_.node.cores;
  return {seconds, owner * static_cast<int>(Shared::count) + static_cast<int>(resource), load};
}

Cost Prices::compute(double seconds, int at) const {
  if (!cluster_.is_cpu()) return use(Shared::device, seconds, at);
  return use(Shared::cores, seconds, at, std::min(threads_, cluster_.node.cores));
}

Cost Prices::kernel(const Workload& work, int at) const {
  const double seconds = at_threads([&](const Speed& speed) { return seconds_at(speed, work); });
  return compute(seconds * straggling_, at);
}

Cost Prices::host_kernel(const Workload& work, int at) const {
  if (cluster_.is_cpu()) return kernel(work, at);
  return use(Shared::host_memory, work.bytes / static_cast<double>(cluster_.node.bandwidth), at);
}

Cost Prices::transfer(Transfer transfer, double bytes, Topology topology, int at) const {
  if (transfer == Transfer::receive || topology.ranks == 1) return {};  // the sender pays
  const auto over = [&](const std::optional<Link>& link, std::string_view name, double share) {
    if (!link) {
      refuse("{} has no links.{}, which a job of {} ranks needs; add it, or name another cluster",
             cluster_.source, name, mesh_.size());
    }
    return seconds_over(*link, transfer, bytes, topology.ranks, share);
  };
  const double inside = topology.ranks > topology.nodes ? over(cluster_.links.node, "node", 1) : 0;
  if (topology.nodes == 1) {
    return use(cluster_.is_cpu() ? Shared::cores : Shared::node_link, inside, at);
  }
  // NCCL's rings leave a node through the adapters of all the members that it holds. Where each
  // part goes straight to its member, as all do under MPI, a member has only its own adapter, but
  // its neighbours' parts stay within the node.
  const double members = 1.0 * topology.ranks / topology.nodes;
  const bool is_ring =
      target_.uses_nccl && (traits_of(transfer).sums || traits_of(transfer).gathers);
  const double adapters = is_ring ? members : (topology.ranks - 1) / (topology.ranks - members);
  const double share = adapters / cluster_.node.ranks.value_or(1);
  return use(Shared::network, std::max(inside, over(cluster_.links.network, "network", share)), at);
}

Cost Prices::widened_sum(Transfer transfer, double bytes, Topology topology, int at) const {
  const double kept = traits_of(transfer).gathers ? bytes : bytes / topology.ranks;
  Cost cost = this->transfer(transfer, 2 * bytes, topology, at);
  for (const double narrow : {bytes, kept}) {
    cost.seconds +=
        kernel({.kernel = std::string(ops::copy.name), .bytes = 3 * narrow}, at).seconds;
  }
  return cost;
}

Cost Prices::copy(double bytes, Tier from, Tier to, int at) const {
  if (from == Tier::nvme || to == Tier::nvme) {
    if (!cluster_.nvme) {
      refuse("{} has no nvme, which this layout needs; add it, or calibrate with --nvme DIR",
             cluster_.source);
    }
    const std::int64_t rate = to == Tier::nvme ? cluster_.nvme->write : cluster_.nvme->read;
    return use(Shared::drives, bytes / static_cast<double>(rate), at);
  }
  if (from == to) {
    const Workload work{.kernel = std::string(ops::copy.name), .bytes = 2 * bytes};
    return to == Tier::host ? host_kernel(work, at) : kernel(work, at);
  }
  const Link& link = cluster_.links.host;
  const Shared way = to == Tier::device ? Shared::upload : Shared::download;
  return use(cluster_.is_cpu() ? Shared::cores : way,
             link.latency_us * kMicrosecond + bytes / static_cast<double>(link.bandwidth), at);
}

Cost Prices::instruction(const Program& program, const Instruction& instruction, Topology topology,
                         int at) {
  const std::vector<Operand>& operands = instruction.operands;
  const auto tier_of = [&](const Operand& operand) { return program.buffers[operand.buffer].tier; };
  if (const auto* call = std::get_if<Call>(&instruction.action)) {
    // The routine's own simulation has counted the crowding among a rank and its twins.
    const Cost cost = compute(routine(*call->routine).seconds, at);
    return {cost.seconds, cost.resource, std::min(1.0, cost.load)};
  }
  if (const auto* kind = std::get_if<Transfer>(&instruction.action)) {
    const int self = program.streams[instruction.stream].index_of(program.rank);
    const auto bytes = static_cast<double>(moved_bytes(instruction, self));
    return transfer(*kind, bytes, topology, at);
  }
  if (std::holds_alternative<Copy>(instruction.action)) {
    const auto bytes = static_cast<double>(operands[0].view.bytes());
    return copy(bytes, tier_of(operands[0]), tier_of(operands[1]), at);
  }
  const Workload work = work_of(instruction);
  return tier_of(operands[0]) == Tier::host ? host_kernel(work, at) : kernel(work, at);
}

Cost Prices::collective(const RoutineStep& step, Transfer kind, double load) const {
  const View &from = step.inputs[0].view, &to = step.outputs[0].view;
  const double bytes = load * static_cast<double>(std::max(from.bytes(), to.bytes()));
  const Topology ranks = topology(mesh_.group(0, step.axis()));
  const bool widens = widened_sums_.contains(step.axis()) && traits_of(kind).sums &&
                      from.shape.dtype == DType::bf16;
  return widens ? widened_sum(kind, bytes, ranks, 0) : transfer(kind, bytes, ranks);
}

Launches Prices::launches(const Instruction& instruction) {
  if (!target_.uses_nccl) return Launches::nothing;
  if (std::holds_alternative<Transfer>(instruction.action)) return Launches::at_start;
  const auto* call = std::get_if<Call>(&instruction.action);
  return call != nullptr && routine(*call->routine).has_collectives ? Launches::until_end
                                                                    : Launches::nothing;
}

const RoutinePrice& Prices::routine(const Routine& routine) {
  const auto [entry, is_new] = routines_.try_emplace(&routine);
  RoutinePrice& price = entry->second;
  if (!is_new) return price;

  const Program program = link_alone(routine, mesh_);
  price.has_collectives = program.streams.size() > 1;
  Loop loop{.channels = std::vector(program.streams.size(), Loop::kAlone)};
  price.writes.resize(routine.frame.size());
  for (std::size_t i = 0; i < routine.steps.size(); ++i) {
    const Instruction& linked = program.instructions[i];
    const RoutineStep& step = routine.steps[i];
    const bool computes = !step.is_collective();
    const Cost cost =
        computes ? kernel(work_of(step, target_)) : collective(step, step.op->transfer, step.load);
    if (computes) price.kernel_seconds += cost.seconds * std::max(1.0, cost.load);
    loop.tasks.push_back({cost, linked.stream, linked.waits});
    for (const Reference& output : step.outputs) {
      if (output.slot >= 0) price.writes[output.slot] = true;
    }
  }
  price.steps = std::move(run_loops({&loop, 1}, 1).front());
  for (const Timing& step : price.steps) price.seconds = std::max(price.seconds, step.end);
  return price;
}

}  // namespace sennit::planner
