#include "runtime/backend/calibration.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "comm/alone.h"
#include "comm/exchange.h"
#include "core/arithmetic.h"
#include "core/random.h"
#include "core/seconds.h"
#include "program/compiler.h"

namespace sennit {
namespace {

using Clock = std::chrono::steady_clock;

/// Transfers take turns in this much memory, as a step's do in its arena.
constexpr std::int64_t kRotatedBytes = 64 * kMiB;

/// What each launch of the linked program does.
std::vector<planner::Workload> list_work(const Program& outline, const Target& target) {
  std::vector<planner::Workload> all;
  for (const Instruction& instruction : outline.instructions) {
    if (const auto* call = std::get_if<Call>(&instruction.action)) {
      for (const RoutineStep& step : call->routine->steps)
        all.push_back(planner::work_of(step, target));
    } else if (std::holds_alternative<Launch>(instruction.action)) {
      all.push_back(planner::work_of(instruction));
    }
  }
  return all;
}

/// Matmuls of zeros draw less power, and so run at a higher clock than a run would see.
std::vector<std::byte> noise(std::int64_t bytes, DType dtype) {
  std::vector<std::byte> values(bytes);
  for (std::int64_t i = 0; i < bytes / size_of(dtype); ++i) {
    const float value = static_cast<float>(random::fold(1, i) % 2001) * 2e-5F - 0.02F;
    const BFloat16 half = narrow(value);
    const void* bits = dtype == DType::f32 ? static_cast<const void*>(&value) : &half;
    std::memcpy(&values[i * size_of(dtype)], bits, size_of(dtype));
  }
  return values;
}

/// Random weights and tokens, and a learning rate of 0, so that every step is the same.
void fill_state(const Compiler& compiler, const Program& program, std::byte* arena,
                Stream& stream) {
  const State state = compiler.state(0);
  const std::vector<std::byte> weights = noise(kMiB, compiler.layout.target.dtype);
  for (const Buffer& buffer : program.buffers) {
    for (std::int64_t at = 0; buffer.role == Role::weights && at < buffer.bytes; at += kMiB) {
      stream.copy(arena + buffer.offset + at, weights.data(), std::min(kMiB, buffer.bytes - at));
    }
  }
  const std::int64_t tokens = compiler.layout.tokens();
  std::vector<std::int32_t> ids(tokens);
  for (std::int64_t i = 0; i < tokens; ++i) {
    ids[i] = static_cast<std::int32_t>(random::fold(2, i) % compiler.model.vocabulary());
  }
  const std::vector<float> loss_weights(tokens, 1.0F / static_cast<float>(tokens));
  BatchHeader header;
  write_scalars(compiler.groups, compiler.optimizer, 0, 0, header);
  std::byte* batch = arena + program.buffers[state.batch].offset;
  stream.copy(batch, &header, sizeof header);
  stream.copy(batch + batch_offset(compiler.model, columns::tokens.index, tokens), ids.data(),
              4 * tokens);
  stream.copy(batch + batch_offset(compiler.model, columns::targets.index, tokens), ids.data(),
              4 * tokens);
  stream.copy(batch + batch_offset(compiler.model, columns::loss_weights.index, tokens),
              loss_weights.data(), 4 * tokens);
  stream.synchronize();
}

std::unique_ptr<Operation> bind_launch(Device& device, const Program& program,
                                       const Instruction& instruction, std::byte* arena) {
  const auto& launch = std::get<Launch>(instruction.action);
  KernelCall call{.name = launch.op->name, .attributes = launch.attributes};
  for (const Operand& operand : instruction.operands) {
    Tensor& tensor =
        (call.inputs.size() < launch.inputs ? call.inputs : call.outputs).emplace_back();
    if (operand.buffer < 0) continue;
    const View& view = operand.view;
    tensor = {view.shape, view.stride,
              arena + program.addresses(operand).begin + view.column * size_of(view.shape.dtype)};
  }
  return device.bind(call);
}

}  // namespace

Calibrator::Calibrator(World& world, const Config& config)
    : world_(world),
      backend_(open_backend(config, world)),
      compute_(backend_.device->make_stream()) {}

void Calibrator::line_up() {
  std::int64_t nothing = 0;
  world_.sum({&nothing, 1});
}

std::vector<std::pair<planner::Workload, std::vector<double>>> Calibrator::time_kernels(
    const Model& model, const Config& config, int rounds) {
  Device& device = *backend_.device;
  const Compiler compiler(model, resolve_layout(model, config, 1, backend_.target),
                          config.optimizer, Purpose::train, 0);
  const Program program = compiler.link(0);
  Memory arena;
  std::vector<std::unique_ptr<Operation>> kernels;
  together(world_, [&] {
    const std::int64_t bytes = program.arena_bytes[static_cast<int>(Tier::device)];
    if (bytes > device.available(Tier::device)) {
      refuse("there is too little free memory here to measure in; name a cluster with --cluster");
    }
    arena = device.allocate(Tier::device, bytes);
    fill_state(compiler, program, arena.get(), *compute_);
    for (const Instruction& instruction : program.instructions) {
      if (!std::holds_alternative<Launch>(instruction.action)) continue;
      kernels.push_back(bind_launch(device, program, instruction, arena.get()));
    }
  });

  std::vector<std::pair<planner::Workload, std::vector<double>>> times;
  for (planner::Workload& work : list_work(compiler.outline(0), backend_.target)) {
    times.emplace_back().first = std::move(work);
  }
  expect(times.size() == kernels.size(), "linking keeps the launches");
  // The first round touches the memory, and lets the libraries settle.
  for (int round = -1; round < rounds; ++round) {
    line_up();
    const Clock::time_point begin = Clock::now();
    const std::vector<double> seconds = device.time(kernels, *compute_);
    // A job goes at the pace of its slowest rank.
    const std::int64_t own = (Clock::now() - begin).count();
    const std::vector<std::int64_t> all = all_gather_values(world_, own);
    const double lag = static_cast<double>(std::ranges::max(all)) / static_cast<double>(own);
    for (std::size_t i = 0; round >= 0 && i < kernels.size(); ++i) {
      times[i].second.push_back(std::max(1e-7, seconds[i] * lag));
    }
  }
  return times;
}

double Calibrator::time_rounds(int rounds, const std::function<void(int)>& enqueue) {
  const auto run = [&] {
    line_up();
    const Clock::time_point begin = Clock::now();
    for (int round = 0; round < rounds; ++round) enqueue(round);
    compute_->synchronize();
    return to_seconds(Clock::now() - begin) / rounds;
  };
  run();
  std::array seconds{run(), run(), run()};
  std::ranges::sort(seconds);
  return seconds[1];
}

double Calibrator::time_collective(Transfer transfer, const std::vector<int>& ranks,
                                   std::int64_t bytes, int rounds) {
  Device& device = *backend_.device;
  std::unique_ptr<Communicator>& group = groups_[ranks];
  if (!group) group = backend_.connect(ranks);
  const std::int64_t part = ceil_div(bytes / 4, std::ssize(ranks)),
                     whole = 4 * part * std::ssize(ranks);
  const std::int64_t places = std::clamp<std::int64_t>(kRotatedBytes / whole, 1, rounds);
  const Memory memory = device.allocate(Tier::device, places * whole);
  const auto self = std::ranges::find(ranks, world_.rank()) - ranks.begin();
  std::vector<Communicator::BoundTransfer> transfers;
  for (std::int64_t place = 0; place < places; ++place) {
    std::byte* all = memory.get() + place * whole;
    std::byte* own = all + self * 4 * part;
    transfers.push_back(transfer == Transfer::all_gather
                            ? group->all_gather(own, all, part, DType::f32)
                            : group->reduce_scatter(all, own, part, DType::f32));
  }
  const std::unique_ptr<Stream> stream = backend_.make_transfer_stream();
  const std::unique_ptr<Event> ready = device.make_event(), done = device.make_event();
  double seconds = 0;
  or_end_job(world_, [&] {
    seconds = time_rounds(rounds, [&](int round) {
      compute_->record(*ready);
      stream->wait(*ready);
      transfers[round % places]->enqueue(*stream);
      stream->record(*done);
      compute_->wait(*done);
    });
  });
  return seconds;
}

double Calibrator::time_upload(std::int64_t bytes, int rounds) {
  const Memory from = backend_.device->allocate(Tier::host, bytes);
  const Memory to = backend_.device->allocate(Tier::device, bytes);
  std::memset(from.get(), 1, bytes);  // pages that were never written are all one page
  return time_rounds(rounds, [&](int) { compute_->copy(to.get(), from.get(), bytes); });
}

}  // namespace sennit
